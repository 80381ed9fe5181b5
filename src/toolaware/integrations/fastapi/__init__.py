"""Chat routes for a FastAPI app: JSON, server-sent events, a WebSocket, AG-UI and `useChat`.

### Routes

| route | the client sends | and gets |
|---|---|---|
| `POST /` | `{message, conversation_id?, attachments?, agent_id?, model_id?, background?}` | a turn |
| `POST /stream/` | the same | events |
| `GET /poll/{conversation_id}/` | `?after=SEQ`, optional | the latest turn, with the last 100 stored `messages` |
| `GET /events/{correlation_id}/` | | a background turn's events, from its start |
| `POST /approve/`, `/approve/stream/` | `{correlation_id, approve, edit?, remember?, answers?}` | a turn, or events |
| `GET /approvals/` | | a list of `Approval`s |
| `GET /sign-in/{issuer}` | the browser's return from an `OAuth` sign-in | a sentence, as 200 or 400 |
| `POST /sign-in/` | `{url}`, if the browser returned to your own page | `{state, source, correlation_id, turn}` |
| `POST /cancel/` | `{correlation_id}` | a turn |
| `POST /feedback/` | `{correlation_id, rating, comment?}`, with a rating from -1 to 5 | 204 |
| `GET /tools/` | `?agent_id=`, optional | `[{id, description, read_only, title?}]` |
| `GET /agents/`, `/models/` | | `[{id}]` |
| `/ws/` | frames | events |
| `POST /ai-sdk/` | what `useChat` sends | a UI message stream |
| `GET /ai-sdk/{chat_id}/` | | the chat's last 100 stored messages, as `UIMessage`s |
| `POST /ag-ui/` | `RunAgentInput` | AG-UI events |

- A turn is `TurnResult.public()`: `conversation_id`, `correlation_id`, `status`, `reply`, `messages`,
  `tool_results`, `pending`, `inputs_needed`, `citations`, `error` and any `output`.
- Events are `data:` lines that hold `Event.public()`. The last has the type `done`, with the turn as `result`,
  or `error`. Close an `EventSource` there, or it starts over. A comment every 15 s keeps proxies from hanging
  up.
- `agent_id` holds for one turn. `model_id` stays with the conversation, and is checked on each turn.
- `background: true` answers 202 with the status `pending`. On `/stream/` it follows the turn.
- With several workers, stop a foreground turn by disconnecting. Until it writes or pauses, `/cancel/` finds it
  only on its own worker.

### Idempotency keys

A retry gets the first request's turn, on any worker, and waits if it is still running. The key is the header
`Idempotency-Key`, or `idempotency_key` in the body or frame. It has up to 255 characters and belongs to its
user. It holds for `result_ttl`, and then while the turn's audit is kept.

- Without the header, AG-UI is keyed by `runId`, thread and message, and `useChat` by the message's id and text.
  An edit or `regenerate()` then runs anew.
- A request that was refused or blocked did nothing, so after a 429 send the same key.
- The retry of a foreground turn that lost its connection gets that `cancelled` turn. Use `background` to
  survive that.
- `/approve/` needs no key, since it names its steps. But an empty `approve` that is repeated declines the
  turn's next request too.

### Answers to a pause

- `"edit": {"s2": {"street": "14 Oak Street"}}` changes an approved step's arguments. After a bad edit the turn
  still waits.
- `"remember": ["s2"]` stops the asking about that tool in this conversation, unless it is under `confirm`.
- `"answers": {"s1.1": {"seats": 4}}` answers a step's `request` by its id. `{}` says that a link was visited,
  and `null` declines.
- A role's holder sees others' turns with `requested_by` and no `conversation_id`, and gets only the steps that
  the role was asked about. An empty `approve` declines, and an edit is a 422. If they disconnect, the turn goes
  on.
- The user withdraws such a step with an empty `approve` or `/cancel/`. No new message, edit or `regenerate()`
  ends it. AG-UI shows it as a result with the `error_code` `awaiting_approval`. In `useChat` its part stays
  `input-available`, with `callProviderMetadata.toolaware.by`.

### Files

A message may have 20 images or PDFs, of 20 MB together. The server never fetches a URL that a client names.

- A file is `{data, media_type, name?}` in `attachments`, with `data` in base64. In `useChat` it is a `file`
  part with a data URL. In AG-UI it is an `image` or `document` part, named by `metadata.filename`.
- Files stay in the conversation, so pass `after` to `/poll/` to get each only once.
- A body is read past `max_body_bytes` only after `user` has named someone, and only if the rest is files. A
  dependency of yours that reads such a body finds `{}`.
- Raise your servers' limits too: nginx's `client_max_body_size`, and uvicorn's `--ws-max-size 32000000`.

### Refusals

A refusal is `{"detail": message, "error": {"code", "message"}}`, and comes before any stream starts. Only
`invalid_edit` and `invalid_answer` may repeat what was sent.

| status | `error.code` |
|---|---|
| 400 | `invalid_json`, `body_too_deep` (over 64 levels) |
| 401 | `unauthenticated` |
| 404 | `unknown_conversation`, `unknown_turn`, `unknown_agent`, `unknown_model`: missing, or not this user's |
| 409 | `duplicate_id`: the key was used for another request |
| 410 | `unreadable_turn`: no key of this process decrypts it |
| 413 | `body_too_large`, `message_too_long`, `attachments_too_large` |
| 415 | `not_json`: another site's page could send that content type with the user's cookies |
| 422 | `invalid_request`, `empty_message`, `invalid_id`, `invalid_attachment`, `attachments_unsupported` |
| 422 | `invalid_edit`, `invalid_answer` |
| 429 | `rate_limited`, with `Retry-After` |
| 503 | `store_unavailable`, `engine_unavailable`: safe to try again |

### WebSocket frames

A frame is `{"type": "message"}` with the fields of `POST /`, `{"type": "approve"}` with those of `/approve/`,
or `{"type": "cancel", "correlation_id"}`. The first two get events, and the last
`{"type": "result", "result": turn}`. A socket runs up to 8 turns at once, and closing it is a disconnect for
all.

- Each frame goes to your app as an HTTP request with the handshake's headers, cookies and query, so a login
  that ends is noticed at the next one. Middleware that wants a CSRF token in a header refuses them.
- A refusal is `{"type": "error", "http_status", "detail", ...}`, and the socket stays open.
- The handshake gets a 403 if nobody is signed in, or if its `Origin` is neither the `Host` nor in `origins`.
- FastAPI runs `include_router(dependencies=...)` on the handshake itself, so those must take an
  `HTTPConnection`.

### useChat parts

- A call is a part of the type `tool-NAME`, less secrets. A pending one is `approval-requested`, and its
  `callProviderMetadata.toolaware` has the `preview`, the `reason` and any `request`.
- With the last answer, pass `options: {body: {edit: {[id]: values}, remember: [id], answers: {[id]:
  values}}}` as needed, where `id` is the approval's. `agentId` and `modelId` go in `body` too.
- An approval runs the stored call once. It is a 422 if its `input` differs, or if some of the message's
  requests have no answer.
- A citation is `source-url` or `source-document`, and a tool's image a `file` part. `data-phase` and
  `data-progress` reach `onData`. The message's `metadata` has `correlation_id`, `status`, `error`,
  `inputs_needed` and `output`.
- `regenerate()` and editing delete that message and all later ones from the store, and end a pause, unless the
  new turn is refused. The last turn that ran a write is kept, with all before it, so the model still knows what
  was done.
- A failed call has `errorText`, and a citation's `providerMetadata.toolaware` has all of it.
- The conversation's id is a hash of the user and the chat's `id`. To send less, have
  `prepareSendMessagesRequest` keep only the last message.
- `stop()` is a disconnect, so `resume: true` finds no stream.

### AG-UI events

- A phase is `STEP_STARTED` and `STEP_FINISHED`. A call is `TOOL_CALL_START`, `_ARGS`, `_END` and `_RESULT`, and
  its progress `CUSTOM` named `tool_progress`. The reply is `TEXT_MESSAGE_START`, `_CONTENT` and `_END`.
  `RUN_FINISHED` has the turn as `result`, and a failure is `RUN_ERROR`.
- A pending step is an interrupt, with the step as `metadata`. Only `resolved` with `{"approved": true}`
  approves. That payload may add `editedArgs` (all arguments), `edit` (those that change) and
  `"remember": true`.
- A step's `request` is an interrupt whose reason is `input_required` and whose `responseSchema` is the form.
  Resolve it with the values, or cancel it.
- A typed yes is a new message with no `resume`, or with every interrupt `cancelled`.
- `forwardedProps` takes `agentId` and `modelId`. The client's `tools`, `context`, `state` and earlier messages
  are ignored. The conversation's id is a hash of the user and `threadId`.

### Under load

Large results and files are handled in pieces, on threads. Call `gc.freeze()` once your app has started, since a
full garbage collection stops all threads. Send files over the WebSocket in a binary frame, and run uvicorn with
`--ws-per-message-deflate false`, since it decodes and compresses frames on the event loop.
"""

from toolaware.errors import needs_extra

with needs_extra("server", "The HTTP router"):
    from toolaware.integrations.ai_sdk.own_history import ChatHistory
    from toolaware.integrations.fastapi.router import chat_router

__all__ = ["ChatHistory", "chat_router"]
