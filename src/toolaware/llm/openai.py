"""The Responses API, at OpenAI or on Azure."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

from toolaware._support.json_schema import Json
from toolaware.errors import ConfigError
from toolaware.llm import attachments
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


class OpenAILLM(HostedLLM):
    """A model behind the Responses API, with `store=False`. The key defaults to `OPENAI_API_KEY`."""

    provider = _seller = "openai"
    _sdk_name = "openai"
    _path = "/responses"
    _options = OPTIONS
    _optional: ClassVar[Mapping[str, str]] = {"text": r"text\.format", "reasoning_effort": "reasoning.effort"}
    _limits = ("max_output_tokens",)
    _has_phases = False  # whether the model has been seen to label its messages

    def _connect(self) -> Any:
        if not (key := self._key("OPENAI_API_KEY")):
            raise self._no_key("OPENAI_API_KEY")
        return self._new_client(self._sdk.AsyncOpenAI, api_key=key)

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **function, "strict": False}  # this API's default is strict

    def _body(self, request: LLMRequest, tools: list[Json], refused: frozenset[str]) -> Json:
        body: Json = {
            "model": self.model,
            "input": [self._item(request, position) for position in range(len(request.messages))],
            "max_output_tokens": self._limit(request),
            "store": False,
        }
        system = request.system
        if tools:
            body["tools"] = tools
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
        if system:
            body["instructions"] = system
        return body

    def _item(self, request: LLMRequest, position: int) -> Json:
        role, text = request.messages[position]
        if role == "user":
            content = attachments.content(request, position, attachments.for_responses, "input_text")
            return {"role": role, "content": content}
        # OpenAI takes the short form too, but llama.cpp needs both types, and vLLM the id and the status.
        item = {"type": "message", "id": f"msg_{position}", "role": role, "status": "completed"}
        phase = {"phase": "final_answer"} if self._has_phases else {}
        return {**item, **phase, "content": [{"type": "output_text", "text": text, "annotations": []}]}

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
        for position, item in enumerate(answer["output"] or ()):
            if item["type"] == "function_call":
                draft.calls.append(DraftCall(item["name"], item.get("arguments")))
            elif item["type"] == "message":
                text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
                if self._is_aside(item):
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

    def _is_aside(self, item: Json) -> bool:
        self._has_phases = self._has_phases or bool(item.get("phase"))
        return item.get("phase") == "commentary"

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        match event:
            case {"type": "response.output_item.added", "item": item} if self._is_aside(item):
                draft.asides[event.get("output_index")] = ""
            case {"type": "response.output_text.delta", "delta": str(piece)}:
                if (position := event.get("output_index")) not in draft.asides:
                    return piece
                draft.asides[position] += piece
            case {"type": "response.output_item.done", "item": {"type": "function_call"} as item}:
                draft.calls.append(DraftCall(item["name"], item.get("arguments")))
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

    def _reasoning(self, usage: Json) -> int:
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


def only_key(key: str) -> Json:
    """Keywords for a client of another server, which the SDK would also send OpenAI's own headers."""
    from openai import omit

    custom = (line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines())
    names = ("OpenAI-Organization", "OpenAI-Project", *(n for n in custom if n.lower() != "authorization"))
    return {
        "api_key": key,
        "default_headers": {**dict.fromkeys(names, omit), "Authorization": f"Bearer {key}"},
    }
