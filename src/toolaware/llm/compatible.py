"""Chat Completions, as Gemini, Groq, vLLM, llama.cpp and many others speak it."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from toolaware._support.json_schema import Json
from toolaware.errors import ConfigError
from toolaware.llm import attachments
from toolaware.llm.drafts import Draft, DraftCall, count
from toolaware.llm.failures import unavailable
from toolaware.llm.hosted import HostedLLM
from toolaware.llm.openai import OPTIONS, only_key
from toolaware.llm.port import LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.schema_calls import Grammar
from toolaware.llm.schemas import strict_schema, with_shape

# Gemini passes its own reasons on, bare or as in "content_filter: PROHIBITED_CONTENT".
_BLOCKED = re.compile(r"content_filter|safety|recitation|blocklist|prohibited_content|spii")
_MALFORMED = re.compile(r"function_call_filter|malformed_|unexpected_tool_call|too_many_tool_calls")


class OpenAICompatibleLLM(HostedLLM):
    """A model behind Chat Completions. The server never gets the credentials that are set for OpenAI.

    Without `base_url` it is at `TOOL_AWARE_BASE_URL`, and only then does the key default to
    `TOOL_AWARE_API_KEY`.
    """

    provider = "openai_compatible"
    thinking_tokens = 0  # servers such as vLLM refuse a limit that does not fit the model's context
    _sdk_name = "openai"
    _path = "/chat/completions"
    _options = OPTIONS
    _optional: ClassVar[Mapping[str, str]] = {
        "max_tokens": "max_completion_tokens",  # the older name goes first: many servers ignore the newer
        "stream_options": "stream_options|include_usage",
        "response_format": "response_format|json_schema",
    }
    _limits: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens")
    _part = staticmethod(attachments.for_chat)

    def _configure(self) -> None:
        if self._client is None and self._base_url is None:
            self._base_url = os.environ.get("TOOL_AWARE_BASE_URL", "").strip()
            self._api_key = self._key("TOOL_AWARE_API_KEY")
            if not self._base_url.startswith(("http://", "https://")):
                raise ConfigError(
                    f"{self!r} needs its server's address, such as http://localhost:8000/v1. "
                    "Set TOOL_AWARE_BASE_URL, or pass base_url=."
                )
        self._seller = self._base_url or str(self._client.base_url)

    def _connect(self) -> Any:
        return self._new_client(self._sdk.AsyncOpenAI, **only_key(self._key() or "no-key"))

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        return {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": schema},
        }

    def _body(self, request: LLMRequest, tools: list[Json], refused: frozenset[str]) -> Json:
        newer = "max_tokens" in refused or "max_completion_tokens" in self._params
        body: Json = {"model": self.model, self._limits[newer]: self._limit(request)}
        system = request.system
        if tools:
            body["tools"] = tools
        elif isinstance(request.schema, Grammar):
            if "response_format" not in refused:
                shape = {"name": "calls", "schema": request.schema, "strict": False}
                body["response_format"] = {"type": "json_schema", "json_schema": shape}
        elif request.schema is not None:
            system = with_shape(system, request.schema)  # many servers accept a format and ignore it
            if "response_format" not in refused and (strict := strict_schema(request.schema)):
                shape = {"name": "answer", "schema": strict, "strict": True}
                body["response_format"] = {"type": "json_schema", "json_schema": shape}
        if request.stream and "stream_options" not in refused:
            body["stream_options"] = {"include_usage": True}
        return {**body, "messages": self._messages(system, request)}

    def _messages(self, system: str, request: LLMRequest) -> list[Json]:
        opening = [{"role": "system", "content": system}] if system else []
        return [*opening, *(self._message(request, index) for index in range(len(request.messages)))]

    def _message(self, request: LLMRequest, index: int) -> Json:
        return {
            "role": request.messages[index].role,
            "content": attachments.content(request, index, self._part),
        }

    def _read_whole(self, answer: Json, draft: Draft) -> None:
        choice = answer["choices"][0]
        message = choice.get("message") or {}  # Gemini sends none for an answer that it has blocked
        for call in message.get("tool_calls") or ():
            draft.calls.append(
                DraftCall(call["function"].get("name") or "", call["function"].get("arguments"))
            )
        reason = choice.get("finish_reason") or ("stop" if message else None)
        draft.text.append(_read_message(message, reason, draft))
        draft.usage = answer.get("usage") or {}

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        draft.usage = event.get("usage") or draft.usage
        if not event.get("choices"):
            return None
        choice = event["choices"][0]
        delta = choice.get("delta") or {}
        for fragment in delta.get("tool_calls") or ():
            _add_fragment(fragment, draft.calls)
        return _read_message(delta, choice.get("finish_reason"), draft)

    def _tokens(self, usage: Json) -> Tokens:
        prompt = count(usage, "prompt_tokens")
        # Gemini bills thinking as output but counts it in the total only.
        output = max(
            count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt if prompt else 0
        )
        return Tokens(
            prompt,
            output,
            count(usage, "prompt_tokens_details", "cached_tokens"),
            count(usage, "prompt_tokens_details", "cache_write_tokens"),
        )

    def _reasoning(self, usage: Json) -> int:
        shown = count(usage, "completion_tokens")
        hidden = self._tokens(usage).output - shown if "completion_tokens" in usage else 0
        return count(usage, "completion_tokens_details", "reasoning_tokens") or hidden


class GeminiLLM(OpenAICompatibleLLM):
    """`gemini:ID`, at Google's Chat Completions endpoint."""

    provider = "gcp.gemini"
    thinking_tokens = HostedLLM.thinking_tokens
    _plain_keys = True
    _part = staticmethod(attachments.for_gemini)

    def _configure(self) -> None:
        root = os.environ.get("GOOGLE_GEMINI_BASE_URL") or "https://generativelanguage.googleapis.com"
        self._base_url, self._seller = f"{root.rstrip('/')}/v1beta/openai", "google"

    def _connect(self) -> Any:
        if not (key := self._key("GEMINI_API_KEY", "GOOGLE_API_KEY")):
            raise ConfigError(f"gemini:{self.model} has no API key. Set GEMINI_API_KEY.")
        self._api_key = key
        return super()._connect()


def _read_message(message: Json, reason: str | None, draft: Draft) -> str:
    """Note how a message, or a piece of one, ends; return its text without any reasoning."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    reason = (reason or "").lower()
    if reason in ("error", "abort", "insufficient_system_resource"):
        raise unavailable(f"the server gave up on the answer ({reason})")
    if _MALFORMED.search(reason):
        draft.rejected = f"The provider could not read the call ({reason})."
    elif message.get("refusal") or _BLOCKED.search(reason):
        draft.finish = "refusal"
        draft.text.append(message.get("refusal") or "")
    elif reason in ("length", "model_length"):
        draft.finish = "length"
    draft.complete = draft.complete or bool(reason)
    return content


def _add_fragment(fragment: Json, calls: list[DraftCall]) -> None:
    """Some servers give every call the same index or id, and some repeat the name in each piece."""
    function = fragment.get("function") or {}
    name, arguments = function.get("name") or "", function.get("arguments") or ""
    index, call_id = fragment.get("index") or 0, fragment.get("id") or ""
    call = next((call for call in reversed(calls) if call.index == index), None)
    if call is None or (name and call.name and (name != call.name or call_id not in ("", call.id))):
        calls.append(DraftCall(name, arguments, index, call_id))
    elif (not isinstance(arguments, str) or arguments.lstrip().startswith("{")) and _is_whole(call.arguments):
        calls.append(DraftCall(name or call.name, arguments, index, call_id))
    else:
        call.name = call.name or name
        if arguments:
            call.arguments = call.arguments + arguments if call.arguments else arguments


def _is_whole(arguments: Any) -> bool:
    try:
        return not isinstance(arguments, str) or isinstance(json.loads(arguments), dict)
    except ValueError:
        return False
