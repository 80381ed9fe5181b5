"""The Responses API, at OpenAI or on Azure."""

import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from toolaware._support.json_schema import Json
from toolaware._support.json_values import as_json
from toolaware.dto import Item
from toolaware.errors import ConfigError
from toolaware.llm import attachments
from toolaware.llm.dialogue import Dialogue, Step
from toolaware.llm.drafts import Draft, DraftCall, count
from toolaware.llm.failures import Reported
from toolaware.llm.hosted import HostedLLM
from toolaware.llm.options import merged
from toolaware.llm.port import LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.schema_calls import Grammar
from toolaware.llm.schemas import strict_schema, with_shape

# As the SDK's own methods do, name the API key: by default `post` may also use an admin key.
OPTIONS: Json = {"max_retries": 0, "security": {"bearer_auth": True}}

_BREAKPOINT = "prompt_cache_breakpoint"
# The first GPT that labels its messages, that takes breakpoints, and that reads `instructions` last, uncached.
_PHASES, _BREAKPOINTS, _LATE_INSTRUCTIONS = (5, 3), (5, 6), (6, 2)


class OpenAILLM(HostedLLM):
    """A model behind the Responses API, with `store=False`. The key defaults to `OPENAI_API_KEY`.

    All that follows holds for `AnthropicLLM` and `OpenAICompatibleLLM` too.

    Args:
        model: The provider's id for it.
        base_url: In place of the environment's.
        api_key: In place of the environment's.
        client: Your own async SDK client, as for a proxy. Use it on one event loop only. Its retries are not
            used, and it is never closed. Without it, one is made for each loop, and sends through aiohttp
            unless the environment names a proxy.
        price: US dollars per million tokens, as `(input, output)`, with cached input charged in full. The
            default is from the installed `genai-prices`, so upgrade that for newer models. A cost is `None` if
            the price is unknown or the server reports no usage.
        params: Fields for the body of every request, in the API's own names. An object is merged with the
            adapter's own. The model, the prompt, `tools` and `stream` cannot be set. `tool_choice`,
            `parallel_tool_calls` and `max_tool_calls` go only with tools. No temperature is sent unless it is
            here.
        max_tokens: The output limit of every call, reasoning included. Without it, each call gets
            `thinking_tokens` (25,000) more for reasoning, or less if the server or the window allows less. Set
            it where a provider counts the whole limit against a quota.
        context_window: Tokens for prompt and answer together; by default the price table's. If a server's
            refusal names a smaller one, that replaces it.
        prompt_set: `"small"` for the templates that are meant for small models.
        tool_calling: `"native"`, or `"schema"` to list the tools in the prompt and hold the answer to a JSON
            Schema. By default calls are native until a server refuses or drops the tools. By schema, a plan has
            at most 20 calls, and null means "not given", so it cannot clear a field. The Messages API gets no
            such schema.

    **What is sent.** Tools are not strict and never forced. `calendar.listEvents` goes as
    `calendar_listEvents`, and is mapped back. Tool output stands only in results, and a file's own name only in
    the prompt, where it can be masked. A structured answer's schema is strict where the API takes it, and
    otherwise goes into the prompt; the turn validates the answer either way. If a server refuses the output
    format, `stream_options` or a parameter's older name, the call is sent again to suit it. The object
    remembers, and logs `parameter_refused`.

    **Reasoning** goes back as it came, to the model that made it, while the instructions, the tools and all
    before it are unchanged. If the provider refuses it, the call is sent once more with none.

    **Caching.** Each request starts with the one before it, so a provider's cache can serve all but the newest
    part. Claude, and OpenAI's models from `gpt-5.6`, get marks for that.

    **Schemas and ids.** A tool's schema of an older draft becomes 2020-12. An `anyOf`, `oneOf` or `allOf` at its
    top is merged, and restated in the description. A tool's name gets a checksum if it is taken, over 64 characters
    or not ASCII. A call's id that the API would refuse becomes nine characters of its hash.

    **Attachments** go before the text of their message. A tool's go in its result, but Chat Completions takes only
    text there, so they follow in a user message. Only an image, through llama.cpp, has reached a real model.
    """

    provider = _seller = "openai"
    _sdk_name = "openai"
    _path = "/responses"
    _if_not_found = (
        "the server has no Responses API at this address. "
        'If it speaks only Chat Completions, use "compatible:ID" with TOOL_AWARE_BASE_URL.'
    )
    _options = OPTIONS
    _optional: ClassVar[Mapping[str, str]] = {"reasoning_effort": "reasoning.effort"}
    _format = "text"
    _limits = ("max_output_tokens",)
    _call_id = r"[!-~]{1,64}"

    @property
    def _version(self) -> tuple[int, int]:
        """Which GPT the model is named after. It is (0, 0) for any other, as on most other servers."""
        found = re.match(r"(?:ft:)?gpt-(\d)(?:\.(\d+))?(?!\d)", self.model)
        return (int(found[1]), int(found[2] or 0)) if found else (0, 0)

    def _connect(self) -> Any:
        if not (key := self._key("OPENAI_API_KEY")):
            raise self._no_key("OPENAI_API_KEY")
        return self._new_client(self._sdk.AsyncOpenAI, api_key=key)

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **function, "strict": False}  # this API's default is strict

    def _body(self, request: LLMRequest, dialogue: Dialogue, refused: frozenset[str], limit: int) -> Json:
        marks = self._version >= _BREAKPOINTS and _BREAKPOINT not in refused
        body: Json = {
            "model": self.model,
            "input": self._input(dialogue.steps, marks),
            "max_output_tokens": limit,
            "store": False,
        }
        system = request.system
        if dialogue.tools:
            body["tools"] = dialogue.tools
        elif isinstance(request.schema, Grammar):
            if "text" not in refused:
                shape = {"name": "calls", "schema": request.schema, "strict": False}
                body["text"] = {"format": {"type": "json_schema", **shape}}
        elif request.schema is not None:
            if "text" not in refused and (strict := strict_schema(request.schema)):
                body["text"] = {
                    "format": {"type": "json_schema", "name": "answer", "schema": strict, "strict": True}
                }
            else:
                system = with_shape(system, request.schema)
        if system and self._version >= _LATE_INSTRUCTIONS:
            content = _parts(Item(kind="note", text=system), marks)
            body["input"].insert(0, {"role": "developer", "content": content})
        elif system:
            body["instructions"] = system
        return body

    def _input(self, steps: list[Step], marks: bool) -> list[Json]:
        """With `marks`, the cache is also written after the user's words: a history may drop the note."""
        items: list[Json] = []
        for step in steps:
            for item in step.reasoning or self._answer(step):
                # OpenAI needs no id, but vLLM does.
                items.append({"id": f"msg_{len(items)}", **item} if item["type"] == "message" else item)
            for call, result in step.outcomes:
                output = _parts(result) if result.attachments else result.text
                items.append({"type": "function_call_output", "call_id": call.id, "output": output})
            if step.said:
                content = [part for said in step.said for part in _parts(said, marks and said.kind == "user")]
                items.append({"role": "user", "content": content})
        return items

    def _answer(self, step: Step) -> list[Json]:
        calls = [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": as_json(arguments)}
            for call_id, name, arguments in step.calls
        ]
        if not step.text:
            return calls
        # OpenAI takes the short form too, but llama.cpp needs both types, and vLLM the status.
        content = [{"type": "output_text", "text": step.text, "annotations": []}]
        message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        if self._version >= _PHASES:
            message["phase"] = "commentary" if calls else "final_answer"
        return [message, *calls]

    def _reasoning(self, draft: Draft) -> Any:
        thoughts = [item for item in draft.blocks if item["type"] == "reasoning"]
        if thoughts and all(item.get("encrypted_content") or item.get("content") for item in thoughts):
            return draft.blocks
        if not any(item.get("phase") for item in draft.blocks):
            return None
        rest = (item for item in draft.blocks if item["type"] != "reasoning")
        # An id is refused without the reasoning that it came with.
        return [{key: value for key, value in item.items() if key != "id"} for item in rest]

    def _replay(self, data: Any, step: Step) -> Any:
        items = step.replayed(data, ("reasoning", "message", "function_call"), "function_call", "call_id")
        return [item for item in items or () if item["type"] != "message" or item.get("role") == "assistant"]

    def _objections(self, message: str, body: Json) -> set[str]:
        return super()._objections(message, body) | ({_BREAKPOINT} if _BREAKPOINT in message else set())

    def _extras(self, refused: frozenset[str]) -> Json:
        if "reasoning_effort" not in refused:
            return self._params
        params = dict(self._params)  # that is the name in Chat Completions
        return merged({"reasoning": {"effort": params.pop("reasoning_effort")}}, params)

    def _read_whole(self, answer: Json, draft: Draft) -> None:
        if answer.get("status") in ("failed", "cancelled"):
            raise Reported(answer.get("error") or "server_error")
        # A stream's last event repeats what came before it, except through proxies that leave it empty.
        if answer["output"]:
            draft.text, draft.calls, draft.asides = [], [], {}
            if len(draft.blocks) != len(answer["output"]):  # a stream's own items have the whole reasoning
                draft.blocks = answer["output"]
        for position, item in enumerate(answer["output"] or ()):
            if item["type"] == "function_call":
                draft.calls.append(_call(item))
            elif item["type"] == "message":
                text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
                if _is_aside(item):
                    draft.asides[position] = text
                else:
                    draft.text.append(text)
                if any(part["type"] == "refusal" for part in item["content"]):
                    draft.finish = "refusal"
        if draft.asides and not (draft.calls or any(draft.text)):  # then it is all that the model has to say
            draft.text = ["\n\n".join(filter(None, draft.asides.values()))]
        if answer.get("status") == "incomplete":
            filtered = (answer.get("incomplete_details") or {}).get("reason") == "content_filter"
            draft.finish = "refusal" if filtered else "length"
        draft.usage = answer.get("usage") or {}
        draft.complete = True

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        match event:
            case {"type": "response.output_item.added", "item": item} if _is_aside(item):
                draft.asides[event.get("output_index")] = ""
            case {"type": "response.output_text.delta", "delta": str(piece)}:
                if (position := event.get("output_index")) not in draft.asides:
                    return piece
                draft.asides[position] += piece
            case {"type": "response.output_item.done", "item": {"type": kind} as item}:
                draft.blocks.append(item)
                if kind == "function_call":
                    draft.calls.append(_call(item))
            case {"type": "response.completed" | "response.incomplete" | "response.failed" as kind}:
                status = kind.removeprefix("response.")
                self._read_whole({"output": [], **event["response"], "status": status}, draft)
            case {"type": "error"}:
                raise Reported(event)
        return None

    def _tokens(self, usage: Json) -> Tokens:
        return Tokens(
            count(usage, "input_tokens"),
            count(usage, "output_tokens"),
            count(usage, "input_tokens_details", "cached_tokens"),
            count(usage, "input_tokens_details", "cache_write_tokens"),
        )

    def _reasoning_tokens(self, usage: Json) -> int:
        return count(usage, "output_tokens_details", "reasoning_tokens")


class AzureLLM(OpenAILLM):
    """`azure:DEPLOYMENT`, at the v1 API of the resource in `AZURE_OPENAI_ENDPOINT`."""

    provider, _seller = "azure.ai.openai", "azure"

    def _connect(self) -> Any:
        root = os.environ.get("AZURE_OPENAI_ENDPOINT", "").strip().rstrip("/")
        if not root.startswith(("http://", "https://")):
            raise ConfigError(
                f"azure:{self.model} needs AZURE_OPENAI_ENDPOINT, such as https://NAME.openai.azure.com."
            )
        if not (key := self._key("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")):
            raise ConfigError(f"azure:{self.model} has no API key. Set AZURE_OPENAI_API_KEY.")
        url = f"{root.removesuffix('/v1').removesuffix('/openai')}/openai/v1"
        return self._new_client(self._sdk.AsyncOpenAI, base_url=url, **only_key(key))


def _parts(item: Item, marked: bool = False) -> list[Json]:
    parts = attachments.parts(item, attachments.for_responses, "input_text")
    if marked and parts:
        parts[-1][_BREAKPOINT] = {"mode": "explicit"}
    return parts or [{"type": "input_text", "text": item.text}]


def _call(item: Json) -> DraftCall:
    return DraftCall(item["name"], item.get("arguments"), id=item.get("call_id"))


def _is_aside(item: Json) -> bool:
    return item.get("phase") == "commentary"


def only_key(key: str) -> Json:
    """Keywords for a client of another server, which the SDK would also send OpenAI's own headers."""
    from openai import omit

    custom = (line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines())
    names = ("OpenAI-Organization", "OpenAI-Project", *(n for n in custom if n.lower() != "authorization"))
    return {
        "api_key": key,
        "default_headers": {**dict.fromkeys(names, omit), "Authorization": f"Bearer {key}"},
    }
