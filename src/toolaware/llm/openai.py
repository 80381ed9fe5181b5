"""OpenAI's Responses API."""

from collections.abc import Mapping
from typing import Any, ClassVar

from toolaware._support.json_schema import Json
from toolaware.llm.failures import reported
from toolaware.llm.hosted import Draft, DraftCall, HostedLLM, count
from toolaware.llm.port import LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.schemas import strict_schema, with_shape

# As the SDK's own methods do, name the API key: by default `post` may also use an admin key.
OPTIONS: Json = {"max_retries": 0, "security": {"bearer_auth": True}}


class OpenAILLM(HostedLLM):
    """A model behind the Responses API, with `store=False`. The key defaults to `OPENAI_API_KEY`."""

    provider = _seller = "openai"
    _sdk_name = "openai"
    _path = "/responses"
    _options = OPTIONS
    _optional: ClassVar[Mapping[str, str]] = {"text": r"text\.format"}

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
            "input": [message._asdict() for message in request.messages],
            "max_output_tokens": request.max_tokens + self.thinking_tokens,
            "store": False,
        }
        system = request.system
        if tools:
            body["tools"] = tools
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

    def _read_whole(self, answer: Json, draft: Draft) -> None:
        if answer.get("status") in ("failed", "cancelled"):
            raise reported(answer.get("error") or "server_error")
        # A stream's last event repeats what came before it, except through proxies that leave it empty.
        if answer["output"]:
            draft.text, draft.calls = [], []
        for item in answer["output"] or ():
            if item["type"] == "function_call":
                draft.calls.append(DraftCall(item["name"], item.get("arguments")))
            for part in item["content"] if item["type"] == "message" else ():
                draft.text.append(part.get("text") or part.get("refusal") or "")
                if part["type"] == "refusal":
                    draft.finish = "refusal"
        if answer.get("status") == "incomplete":
            filtered = (answer.get("incomplete_details") or {}).get("reason") == "content_filter"
            draft.finish = "refusal" if filtered else "length"
        draft.usage = answer.get("usage") or {}
        draft.complete = True

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        match event:
            case {"type": "response.output_text.delta", "delta": str(piece)}:
                return piece
            case {"type": "response.output_item.done", "item": {"type": "function_call"} as item}:
                draft.calls.append(DraftCall(item["name"], item.get("arguments")))
            case {"type": "response.completed" | "response.incomplete" | "response.failed" as kind}:
                status = kind.removeprefix("response.")
                self._read_whole({"output": [], **event["response"], "status": status}, draft)
            case {"type": "error"}:
                raise reported(event)
        return None

    def _tokens(self, usage: Json) -> Tokens:
        return Tokens(
            count(usage, "input_tokens"),
            count(usage, "output_tokens"),
            count(usage, "input_tokens_details", "cached_tokens"),
            count(usage, "input_tokens_details", "cache_write_tokens"),
        )
