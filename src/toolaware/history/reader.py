"""The items of a history as messages, within the limits of its size."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from toolaware._support.json_values import cut, normalise
from toolaware.dto import Attachment, Message, ToolResult
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MEDIA_TYPES
from toolaware.dto.messages import Role
from toolaware.dto.transcript import Item
from toolaware.history.blocks import (
    Content,
    Fields,
    NoText,
    call_in,
    fields_of,
    first,
    folded,
    holds_more,
    names_a_call,
    output_text,
    result_in,
)
from toolaware.history.calls import Call, Output, Part, with_calls
from toolaware.inputs import MAX_MESSAGE_CHARS, Refusal
from toolaware.turn.budget import STUB_CHARS
from toolaware.turn.journal import is_instruction

MAX_HISTORY_MESSAGES = 2_000
MAX_READ_ITEMS = 2 * MAX_HISTORY_MESSAGES  # a call and its output may be two. What is not read is untrusted.
MAX_HISTORY_CHARS = 1_000_000
MAX_HISTORY_RESULT_CHARS = 2_000_000

_Ours = TypeVar("_Ours", Attachment, Item, ToolResult)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "chatbot", "response"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "data", "activity"), "tool"),
}
_PROMPTS: dict[str, Role] = {"userprompt": "user", "systemprompt": "system", "instruction": "system"}
_NOT_MESSAGES = {"reasoning", "remove"}
_BODIES = ("parts", "blocks", "contentblocks", "content", "text")
_FILE_LISTS = ("experimentalattachments", "attachments")
_CALL_LISTS = ("toolcalls", "invalidtoolcalls", "functioncall")
_READ = {*_BODIES, *_FILE_LISTS, "toolinvocations", "refusal", "audio"}
# Stands for another library's picture or recording. No model of ours is sent it, but that library's was.
_MEDIUM = Message("user", "", attachments=[Attachment(data=b"", media_type="application/octet-stream")])
# Stands before a prompt that is marked only because the tools before it may have written it, and not the user.
UNSIGNED = Message("user", "")


def read_history(history: Iterable[Any] | None) -> list[Message]:
    """`Message`s from ours or the SDKs'. Past the limits the oldest are dropped, and that is stated."""
    given_items = _as_list(history or ())
    unread = max(len(given_items) - MAX_READ_ITEMS, 0)
    items = [
        [each for each in item if each is not _MEDIUM and each is not UNSIGNED]
        for item in _by_item(given_items, unread)
    ]
    kept: list[Message] = []
    room, position = MAX_HISTORY_CHARS, len(items)
    for_results = MAX_HISTORY_RESULT_CHARS
    while position and room > 0 and len(kept) < MAX_HISTORY_MESSAGES:
        position -= 1
        for given in reversed(items[position]):
            message, room = _bounded(given, room)
            if message.results:
                message, for_results = _with_plain_results(message, for_results)
            kept.append(message)
    if position or unread:
        # What is kept may have been made from a tool message that is dropped.
        dropped = [message for messages in items[:position] for message in messages]
        marked = unread > 0 or any(message.untrusted or message.attachments for message in dropped)
        kept.append(Message("system", f"[cut: {unread + position:,} earlier messages]", marked))
        opening = chain(_one_by_one(given_items[:unread]), dropped)
        if prompt := [message.content for message in takewhile(is_instruction, opening)]:  # the host's
            kept.append(Message("system", cut("\n\n".join(prompt), MAX_MESSAGE_CHARS)))
    return kept[::-1]


def read_whole(history: Iterable[Any]) -> list[Message]:
    """The same with nothing dropped or cut, where no prompt is made of it. Media are empty attachments."""
    return [message for messages in _by_item(_as_list(history)) for message in messages]


def _as_list(history: Iterable[Any]) -> list[Any]:
    if isinstance(history, str | bytes | Mapping):
        raise Refusal("invalid_history", detail="The history must be a list of messages.")
    return list(history)


def _by_item(items: list[Any], start: int = 0) -> list[list[Message]]:
    return with_calls([_parts(item, position) for position, item in enumerate(items[start:], start)])


def _one_by_one(items: list[Any]) -> Iterator[Message]:
    for position, item in enumerate(items):
        yield from with_calls([_parts(item, position)])[0]


def latest_results(of_each: Iterable[list[ToolResult]]) -> list[ToolResult]:
    """Of each message's results, those that `{{prev.s1}}` reaches."""
    return next((each for each in reversed(list(of_each)) if any(result.success for result in each)), [])


def _bounded(message: Message, room: int) -> tuple[Message, int]:
    """The message with its content cut if it must be, its transcript whole or not at all, and the room left."""
    content = cut(message.content, MAX_MESSAGE_CHARS)
    room -= len(content)
    if content is not message.content:  # a reply that is cut can no longer be known as a trusted one
        untrusted = message.untrusted or message.role == "assistant"
        call = message.transcript if message.role == "tool" else []  # which holds none of the content
        message = Message(message.role, content, untrusted, message.results, message.attachments, call)
    size = _size(message.transcript)
    if size is None or size > max(room, MAX_MESSAGE_CHARS):
        return message.model_copy(update={"transcript": []}), room
    return message, room - size


def _size(transcript: list[Item]) -> int | None:
    """Its characters as JSON, less attachments. None if it holds what no turn could have put there."""
    files = [file for item in transcript for file in item.attachments]
    if any(file.media_type not in MEDIA_TYPES or len(file.data) > MAX_ATTACHMENT_BYTES for file in files):
        return None
    try:
        return sum(len(item.model_dump_json(exclude={"attachments"})) for item in transcript)
    except PydanticSerializationError:
        return None


def _with_plain_results(message: Message, room: int) -> tuple[Message, int]:
    """The message with its results as bounded JSON, each cut stated in place, and the room that is left."""
    results = []
    for result in message.results:
        value, size = normalise(result.result, max(room, STUB_CHARS))
        results.append(result.model_copy(update={"args": normalise(result.args)[0], "result": value}))
        room -= size
    return message.model_copy(update={"results": results}), room


def _parts(item: Any, position: int) -> list[Part]:
    if isinstance(item, Message):
        holds = (item.content.strip(), item.untrusted, item.results, item.attachments, item.transcript)
        return [item] if any(holds) else []
    fields = _unwrapped(item)
    # LangChain's types are class names, such as "AIMessageChunk".
    named = folded(first(fields, "role", "type", "kind")).removesuffix("chunk").removesuffix("message")
    try:
        if named in _NOT_MESSAGES:
            return []
        if named == "functioncall":
            return [*call_in(fields)]
        if named == "request":
            return list(_request(fields))
        if _ROLES.get(named) == "tool" and fields.get("type") != "additional_tools":
            return _tool_message(fields, named)
        if named in _ROLES and fields.get("type") != "additional_tools":
            return list(_said(_ROLES[named], fields))
    except (NoText, RecursionError):
        raise Refusal(
            "invalid_history",
            detail=f"History item {position} has no text that can be found. Put it in `content`.",
        ) from None
    kind = str(fields.get("type") or "")
    is_item = kind and named and (fields.get("role") is None or kind == "additional_tools")
    if is_item and (kind.endswith(("_call", "_output")) or first(fields, *_BODIES) is None):
        return _responses_item(kind, fields)
    raise Refusal(
        "invalid_history", detail=f"History item {position} needs a role (user, assistant, tool or system)."
    )


def _responses_item(kind: str, fields: Fields) -> list[Part]:
    """One of the Responses API's many items that are no message. All can carry text from outside."""
    output = first(fields, "output", "outputs", "results", "error")
    result = fields.get("result") if kind.endswith("_output") else None  # in a call, it is an image
    text = output_text(result if output is None else output) or f"[{cut(kind, 100)}]"
    if not kind.endswith("_call"):
        return [result_in(fields, text) if names_a_call(fields) else Output(text)]
    calls = call_in(fields, kind.removesuffix("_call")[:100])
    if output is None and calls and names_a_call(fields):  # the host runs it, and its output is another item
        calls[0].untrusted = True
        return [*calls]
    return [*calls, result_in(fields, text, "id")]


def _unwrapped(item: Any) -> Fields:
    """The item's fields, out of the three forms that LangChain wraps them in."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return {"role": item[0], "content": item[1]}
    fields = fields_of(item) or {}
    if "lc" in fields and isinstance(path := fields.get("id"), list) and path:
        inner, kind = fields_of(fields.get("kwargs")), path[-1]
    elif "type" in fields and "role" not in fields:
        inner, kind = fields_of(fields.get("data")), fields["type"]
    else:
        return fields
    return fields if inner is None else {**fields, "id": None, "data": None, **inner, "type": kind}


def _request(fields: Fields) -> Iterator[Part]:
    """In a request of pydantic-ai's, each part has an author of its own.

    The `content` of a tool's `ToolReturn` follows its result as a user's prompt, and cannot be told from one.
    """
    if not isinstance(parts := fields.get("parts"), list | tuple):
        raise NoText
    follows_a_tool = False
    for part in parts:
        inner = fields_of(part) or {}
        if role := _PROMPTS.get(folded(inner.get("partkind"))):
            said = _said(role, inner)
            yield from _unsigned(said) if follows_a_tool and role == "user" else said
        else:
            follows_a_tool |= _could_add_a_prompt(inner)
            content = Content([part])
            yield from (*content.steps, *map(Output, filter(None, content.words)))


def _could_add_a_prompt(part: Fields) -> bool:
    is_an_answer = str(part.get("toolname")).startswith("final_result")  # which ended a run
    has_run = part.get("outcome") != "denied"
    return folded(part.get("partkind")) == "toolreturn" and has_run and not is_an_answer


def _unsigned(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Message) and part is not _MEDIUM and not part.untrusted:
            yield from (UNSIGNED, part.model_copy(update={"untrusted": True}))
        else:
            yield part


def _tool_message(fields: Fields, named: str) -> list[Part]:
    """One output, or several where the message only wraps its results, as Vercel's and Gemini's do."""
    body = next(filter(None, map(fields.get, _BODIES)), first(fields, *_BODIES, "output", "result"))
    text = output_text(body or fields.get("error") or body)
    if transcript := _ours(Item, fields.get("transcript")):  # ours, which holds its call already
        return [Message("tool", text, transcript=transcript)]
    if named in ("data", "activity"):
        return [Output(text)]
    output = result_in({**(fields_of(fields.get("additionalkwargs")) or {}), **fields, "content": None}, text)
    if output.id or output.name or not isinstance(body, list | tuple):
        return [output]
    with suppress(NoText):  # data that only looks like blocks
        content = Content(body)
        if any(each.answers for each in content.outputs):
            return [*content.outputs, *map(Output, filter(None, content.words))]
    return [Output(text)]


def _said(role: Role, fields: Fields) -> Iterator[Part]:
    """A message's own text, to which nothing is ever added. It follows all tool output that the message carries."""
    if not (_READ | {"toolcalls", "functioncall"}) & fields.keys():
        raise NoText
    attachments = _ours(Attachment, fields.get("attachments"))
    if any(each.media_type not in MEDIA_TYPES for each in attachments):
        attachments = []
    if attachments:
        fields = {**fields, "attachments": None}
    content = _content(fields)
    outputs_end = (at + 1 for at, step in enumerate(content.steps) if isinstance(step, Output))
    split = max([content.said_after, *outputs_end])
    yield from content.steps[:split]
    if content.attached and role != "assistant":
        yield _MEDIUM
    text = "\n".join(filter(None, content.words))
    results, transcript = _ours(ToolResult, fields.get("results")), _ours(Item, fields.get("transcript"))
    ours = {name: None for name, read in (("results", results), ("transcript", transcript)) if read}
    untrusted = content.cites or _is_marked(fields | ours)
    if not text.strip() and content.attached:
        text = " ".join(content.attached)
    if text.strip() or untrusted or results or attachments or transcript:
        yield Message(role, text, untrusted, results, attachments, transcript)
    yield from content.steps[split:]


def _ours(kind: type[_Ours], given: Any) -> list[_Ours]:
    """One of a `Message`'s lists, from JSON. Anything else under its name is another library's field."""
    try:
        return [kind.model_validate(each) for each in _listed(given)]
    except ValidationError:
        return []


def _content(fields: Fields) -> Content:
    """Vercel's and LangChain's messages hold their text, calls or results twice: in blocks, and beside them."""
    audio = fields_of(fields.get("audio")) or {}
    content, beside = Content(), Content([fields.get("refusal"), audio.get("transcript")])
    for call in _listed(fields.get("toolinvocations")):
        beside.add_call(call)
    for file in (file for name in _FILE_LISTS for file in _listed(fields.get(name))):
        beside.add_file(fields_of(file) or {})
    beside.steps += _calls_beside(fields)
    for other in (*(Content(fields.get(name)) for name in _BODIES), beside):
        content.merge(other)
    if not content.steps:  # LlamaIndex, and older LangChain
        content.steps += _calls_beside(fields_of(fields.get("additionalkwargs")) or {})
    return content


def _calls_beside(fields: Fields) -> list[Call]:
    given = [each for name in _CALL_LISTS for each in _listed(fields.get(name))]
    return [call for each in given for call in call_in(fields_of(each) or {})]


def _listed(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value] if value else []


def _is_marked(fields: Fields) -> bool:
    """Where the host keeps no mark of ours, a field that we cannot read may be what the message was made from."""
    places = (fields_of(fields.get(name)) for name in ("metadata", "responsemetadata", "additionalkwargs"))
    if any(place and place.get("untrusted") for place in (fields, *places)):
        return True
    return "untrusted" not in fields and holds_more(fields, _READ)
