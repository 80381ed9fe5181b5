"""Anthropic's Messages API, at Anthropic or on Amazon Bedrock."""

from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

from toolaware._support import event_loop
from toolaware._support.json_schema import Json
from toolaware.errors import ConfigError, needs_extra
from toolaware.llm import attachments
from toolaware.llm.drafts import Draft, DraftCall, count
from toolaware.llm.failures import bad_output
from toolaware.llm.hosted import HostedLLM
from toolaware.llm.port import LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.schema_calls import Grammar
from toolaware.llm.schemas import strict_schema, with_shape

_CACHE_POINT = {"cache_control": {"type": "ephemeral"}}


class AnthropicLLM(HostedLLM):
    """A model behind the Messages API. The key defaults to `ANTHROPIC_API_KEY`.

    For Bedrock use the spec `bedrock:ID`, or pass `client=AsyncAnthropicBedrock(...)`.
    """

    provider = _seller = "anthropic"
    _sdk_name = "anthropic"
    _path = "/v1/messages"
    _plain_keys = True
    _optional: ClassVar[Mapping[str, str]] = {"output_config": r"output.(config|format)|structured output"}

    def _configure(self) -> None:
        kinds = " ".join(base.__name__ for base in type(self._client).__mro__)
        if "Bedrock" in kinds:
            self.provider, self._seller = "aws.bedrock", "aws"
        elif "Vertex" in kinds:
            self.provider, self._seller = "gcp.vertex_ai", "google"

    def _connect(self) -> Any:
        # With no key the SDK still looks for a token, a profile or a federated identity.
        key = self._key("ANTHROPIC_API_KEY")
        client = self._new_client(self._sdk.AsyncAnthropic, api_key=key)
        if not (key or client.auth_token or client.credentials):
            raise self._no_key("ANTHROPIC_API_KEY")
        return client

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def _body(self, request: LLMRequest, tools: list[Json], refused: frozenset[str]) -> Json:
        messages: list[Json] = []
        for index, (role, text) in enumerate(request.messages):
            content = attachments.content(request, index, attachments.for_messages)
            is_blank = isinstance(content, str) and not text.strip()  # which is refused
            messages.append({"role": role, "content": "(empty)" if is_blank else content})
        # The last message holds the time of day, so the prefix that comes again ends before it.
        if len(messages) > 1:
            messages[-2]["content"] = [{"type": "text", "text": messages[-2]["content"], **_CACHE_POINT}]
        body: Json = {
            "model": self.model,
            "max_tokens": self._limit(request),
            "messages": messages,
        }
        system = request.system
        if tools:
            body["tools"] = [*tools[:-1], tools[-1] | _CACHE_POINT]
        elif request.schema is not None and not isinstance(request.schema, Grammar):
            if "output_config" not in refused and (strict := strict_schema(request.schema, narrow=True)):
                body["output_config"] = {"format": {"type": "json_schema", "schema": strict}}
            else:
                system = with_shape(system, request.schema)
        if system.strip():
            body["system"] = [{"type": "text", "text": system, **_CACHE_POINT}]
        return body

    def _read_whole(self, answer: Json, draft: Draft) -> None:
        for block in answer["content"]:
            if block["type"] == "text":
                draft.text.append(block["text"])
            elif block["type"] == "tool_use":
                draft.calls.append(DraftCall(block["name"], block.get("input")))
        _read_ending(answer.get("stop_reason"), answer.get("usage"), draft)
        draft.complete = True

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        match event:
            case {"delta": {"type": "text_delta", "text": str(piece)}}:
                return piece
            case {"content_block": {"type": "text", "text": str(piece)}}:
                return piece
            case {"content_block": {"type": "tool_use"} as block}:
                draft.calls.append(DraftCall(block["name"], block.get("input") or "", event["index"]))
            case {"delta": {"type": "input_json_delta", "partial_json": str(piece)}} if piece:
                if draft.calls and draft.calls[-1].index == event["index"]:
                    draft.calls[-1].arguments += piece
            case {"type": "message_start"}:
                _read_ending(None, event["message"].get("usage"), draft)
            case {"type": "message_delta"}:
                _read_ending(event["delta"].get("stop_reason"), event.get("usage"), draft)
            case {"type": "message_stop"}:
                draft.complete = True
        return None

    def _tokens(self, usage: Json) -> Tokens:
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        return Tokens(
            count(usage, "input_tokens") + read + written, count(usage, "output_tokens"), read, written
        )

    def _reasoning(self, usage: Json) -> int:
        return count(usage, "output_tokens_details", "thinking_tokens")


class BedrockLLM(AnthropicLLM):
    """`bedrock:ID`, with the region and credentials that the AWS tools would use."""

    provider, _seller = "aws.bedrock", "aws"

    def _connect(self) -> Any:
        with needs_extra("bedrock", "A bedrock: model"):
            import boto3  # type: ignore[import-untyped]
        key = self._key("AWS_BEARER_TOKEN_BEDROCK")
        try:
            client = self._new_client(signing_aside(self._sdk.AsyncAnthropicBedrock), api_key=key)
        except ValueError as error:
            raise ConfigError(f"bedrock:{self.model} cannot be set up. {error}") from None
        if not key and boto3.Session().get_credentials() is None:
            raise ConfigError(
                f"bedrock:{self.model} has no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK."
            )
        return client


@cache
def signing_aside(kind: Any) -> Any:
    """A cloud's client that signs on the library's event loop: the SDK does it on a loop's default executor."""

    class Client(kind):  # type: ignore[misc]
        async def _prepare_request(self, request: Any) -> None:
            await event_loop.run(super()._prepare_request(request))

    Client.__name__ = kind.__name__  # it is in the User-Agent
    return Client


def _read_ending(reason: str | None, usage: Json | None, draft: Draft) -> None:
    # A stream's later figures are running totals, with null for those that have not changed.
    draft.usage |= {name: value for name, value in (usage or {}).items() if value}
    if reason == "schema_enforcement_failed":
        raise bad_output("the answer did not fit its schema, and the provider says to discard it")
    if reason == "refusal":
        draft.finish = "refusal"
    elif reason in ("max_tokens", "model_context_window_exceeded"):
        draft.finish = "length"
