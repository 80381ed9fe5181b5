"""Ollama's own chat API. Its Chat Completions can neither size the context nor forbid cutting a prompt."""

import json
import os
import re
import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import urlsplit

from toolaware._support.json_schema import Json
from toolaware.dto import Item
from toolaware.errors import ConfigError
from toolaware.llm.attachments import is_pdf
from toolaware.llm.compatible import OpenAICompatibleLLM, joined
from toolaware.llm.dialogue import Dialogue, Step, uses_tools
from toolaware.llm.drafts import Draft, DraftCall, count
from toolaware.llm.failures import attachments_unsupported, reported, tools_unsupported
from toolaware.llm.flat_schemas import flat_schema
from toolaware.llm.options import checked_tokens, merged
from toolaware.llm.port import LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.schema_calls import Grammar
from toolaware.llm.schemas import strict_schema, with_shape

DEFAULT_WINDOW = 16_384  # the server reserves memory for all of it

_FIELDS = ("options", "format", "think", "keep_alive", "truncate", "shift", "logprobs", "top_logprobs")
_ABILITIES = ("vision", "tools")  # assumed of a model whose card names none


class OllamaLLM(OpenAICompatibleLLM):
    """`ollama:ID`, at `OLLAMA_HOST` as Ollama's own tools read it. Calls are free."""

    provider = _seller = "ollama"
    _path = "/api/chat"
    _optional: ClassVar[Mapping[str, str]] = {}
    _limits = ()

    @property
    def context_window(self) -> int:
        """What the server is asked for. The first call may lower it to what the model was trained on."""
        window = self._window or self._usual_window
        return min(window, self._servers_window or window)

    def _configure(self) -> None:
        host = os.environ.get("OLLAMA_HOST", "").strip()
        try:
            url = urlsplit(host if "://" in host else f"//{host}")
            port = "" if url.port or url.scheme else ":11434"
        except ValueError:
            raise ConfigError("OLLAMA_HOST is not an address. Set it to HOST, HOST:PORT or a URL.") from None
        address = f"{'' if url.hostname else '127.0.0.1'}{url.netloc}{port}"
        self._base_url = f"{url.scheme or 'http'}://{address}{url.path.rstrip('/').removesuffix('/v1')}"
        self._price, self._shown = (0, 0), False
        self._abilities = _ABILITIES
        usual = os.environ.get("OLLAMA_CONTEXT_LENGTH", "").strip()
        self._usual_window = (int(usual) if usual.isdecimal() else 0) or DEFAULT_WINDOW
        self._params = _placed(self._params)
        asked = checked_tokens(self._params["options"].pop("num_ctx", None), f"{self!r}: num_ctx")
        self._window = asked or self._window

    async def _send(self, client: Any, request: LLMRequest, dialogue: Dialogue) -> Any:
        if any(map(is_pdf, request.attachments)):
            raise attachments_unsupported("Ollama reads no PDFs.")
        if request.attachments or not self._shown:  # the name may stand for another model by now
            with suppress(self._sdk.APIStatusError):  # the call itself will say what is wrong, if anything is
                how = {"cast_to": object, "options": self._options}
                self._read_card(await client.post("/api/show", body={"model": self.model}, **how))
        if request.attachments and "vision" not in self._abilities:
            raise attachments_unsupported("The model has no vision, and Ollama would drop the image.")
        if "tools" not in self._abilities and not request.tools and uses_tools(request):
            raise tools_unsupported("Ollama would drop the earlier calls.")
        answer = await super()._send(client, request, dialogue)
        self._shown = True
        return answer

    def _read_card(self, card: Json) -> None:
        self._abilities = card.get("capabilities") or _ABILITIES
        facts = card.get("model_info") or {}
        self._servers_window = count(facts, f"{facts.get('general.architecture')}.context_length") or None
        if own := re.search(r"(?m)^num_ctx +([1-9]\d*)", card.get("parameters") or ""):
            self._usual_window = int(own[1])

    async def _post(self, client: Any, body: Json, stream: bool, options: Json) -> Any:
        # It is httpx or httpx2, as the SDK has.
        http = sys.modules[type(client.base_url).__module__.partition(".")[0]]
        body = {**body, "stream": stream}
        return await self._post_json(
            client, body, options, cast_to=http.Response if stream else object, stream=stream
        )

    async def _events(self, answer: Any) -> AsyncGenerator[Json, None]:
        # `aiter_lines` would also break at U+2028 and U+0085, which may stand bare in a JSON string.
        rest = b""
        async for chunk in answer.aiter_bytes():
            *lines, rest = (rest + chunk).split(b"\n")
            for line in filter(bytes.strip, lines):
                yield json.loads(line)
        if rest.strip():
            yield json.loads(rest)

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        flat = dict(flat_schema(schema))
        if (rules := flat.pop("description", "")) not in description:  # Ollama drops it at the top level
            description = f"{description}\n{rules}"
        return super()._tool(name, description, flat)

    def _body(self, request: LLMRequest, dialogue: Dialogue, refused: frozenset[str], limit: int) -> Json:
        body: Json = {
            "model": self.model,
            "options": {"num_ctx": self.context_window, "num_predict": limit},
            "truncate": False,
            "shift": False,
        }
        system = request.system
        if dialogue.tools:
            body["tools"] = dialogue.tools
        elif isinstance(request.schema, Grammar):
            body["format"] = request.schema
        elif request.schema is not None:
            system = with_shape(system, request.schema)
            if strict := strict_schema(request.schema):
                body["format"] = strict
        return {**body, "messages": self._messages(system, dialogue.steps, refused)}

    def _answer(self, step: Step, refused: frozenset[str]) -> Json:
        message: Json = {"role": "assistant", "content": step.text}
        if step.reasoning:
            message["thinking"] = str(step.reasoning.get("thinking", ""))
        calls = [
            {"id": id_, "function": {"name": name, "arguments": given}} for id_, name, given in step.calls
        ]
        return message | {"tool_calls": calls} if calls else message

    def _told(self, step: Step) -> list[Json]:
        results = [
            {"role": "tool", "tool_call_id": call.id, "tool_name": call.name, **_content(result)}
            for call, result in step.outcomes
        ]
        return [*results, {"role": "user", **_content(joined(step.said))}] if step.said else results

    def _read_whole(self, answer: Json, draft: Draft) -> None:
        draft.text.append(self._read_event(answer, draft) or "")

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        if event.get("error"):  # once the answer has begun, only the model's runner can fail
            raise reported(event["error"], 500)
        message = event.get("message") or {}
        for call in message.get("tool_calls") or ():
            function = call["function"]
            draft.calls.append(DraftCall(function["name"], function.get("arguments"), id=call.get("id")))
        if thinking := message.get("thinking"):
            draft.thoughts["thinking"] = draft.thoughts.get("thinking", "") + thinking
        if event.get("done"):
            draft.usage, draft.complete = event, True
            draft.finish = "length" if event.get("done_reason") == "length" else "stop"
        return message.get("content")

    def _tokens(self, usage: Json) -> Tokens:
        return Tokens(count(usage, "prompt_eval_count"), count(usage, "eval_count"))


def _content(item: Item) -> Json:
    images = [attachment.base64() for attachment in item.attachments]
    return {"content": item.text, "images": images} if images else {"content": item.text}


def _placed(params: Json) -> Json:
    """`params` where Ollama looks for them. It would ignore a `temperature` at the top level."""
    fields = {key: value for key, value in params.items() if key in _FIELDS}
    options = {key: value for key, value in params.items() if key not in _FIELDS}
    if (effort := options.pop("reasoning_effort", None)) is not None:
        fields.setdefault("think", effort != "none" and effort)
    if not isinstance(fields.get("options", {}), dict):
        raise ConfigError('In the params of an ollama: model, options is an object, such as {"seed": 1}.')
    return merged({"options": options}, fields)
