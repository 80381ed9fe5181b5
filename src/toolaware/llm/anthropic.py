"""Anthropic's Messages API, at Anthropic or on Amazon Bedrock."""

import json
from contextlib import suppress
from functools import cache
from typing import Any

from toolaware._support import event_loop
from toolaware._support.json_schema import Json
from toolaware.dto import Item
from toolaware.errors import ConfigError, needs_extra
from toolaware.llm import attachments
from toolaware.llm.dialogue import Dialogue, Step, has_failed
from toolaware.llm.drafts import Draft, DraftCall, count
from toolaware.llm.failures import bad_output
from toolaware.llm.hosted import HostedLLM
from toolaware.llm.port import LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.schema_calls import Grammar
from toolaware.llm.schemas import strict_schema, with_shape

MAX_CACHE_POINTS = 4

_THINKING = ("thinking", "redacted_thinking")
_EMPTY = "(empty)"  # blank text is refused


class AnthropicLLM(HostedLLM):
    """A model behind the Messages API, with the keywords of `OpenAILLM`. The key defaults to `ANTHROPIC_API_KEY`.

    For Bedrock use the spec `bedrock:ID`, or pass `client=AsyncAnthropicBedrock(...)`.
    """

    provider = _seller = "anthropic"
    _sdk_name = "anthropic"
    _path = "/v1/messages"
    _plain_keys = _gapless = True
    _format = "output_config"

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

    def _body(self, request: LLMRequest, dialogue: Dialogue, refused: frozenset[str], limit: int) -> Json:
        messages, points = _messages(dialogue.steps)
        body: Json = {"model": self.model, "max_tokens": limit, "messages": messages}
        system = request.system
        if dialogue.tools:
            body["tools"] = [dict(tool) for tool in dialogue.tools]
        elif request.schema is not None and not isinstance(request.schema, Grammar):
            if "output_config" not in refused and (strict := strict_schema(request.schema, narrow=True)):
                body["output_config"] = {"format": {"type": "json_schema", "schema": strict}}
            else:
                system = with_shape(system, request.schema)
        if system.strip():
            body["system"] = [{"type": "text", "text": system}]
        points += [*body.get("system", ()), *body.get("tools", ())[-1:]]
        for block in points[: MAX_CACHE_POINTS - ("cache_control" in self._params)]:
            block["cache_control"] = {"type": "ephemeral"}
        return body

    def _reasoning(self, draft: Draft) -> Any:
        return draft.blocks if any(block["type"] in _THINKING for block in draft.blocks) else None

    def _replay(self, data: Any, step: Step) -> Any:
        blocks = step.replayed(data, (*_THINKING, "text", "tool_use"), "tool_use", "id") or ()
        return [block for block in blocks if str(block.get("text", "-")).strip()]

    def _read_whole(self, answer: Json, draft: Draft) -> None:
        draft.blocks = answer["content"]
        for block in draft.blocks:
            if block["type"] == "text":
                draft.text.append(block["text"])
            elif block["type"] == "tool_use":
                draft.calls.append(DraftCall(block["name"], block.get("input"), id=block.get("id")))
        _read_ending(answer.get("stop_reason"), answer.get("usage"), draft)
        draft.complete = True

    def _read_event(self, event: Json, draft: Draft) -> str | None:
        match event:
            case {"content_block": {"type": "tool_use"} as block}:
                draft.blocks.append(block)
                call = DraftCall(block["name"], block.get("input") or "", event["index"], block.get("id"))
                draft.calls.append(call)
            case {"content_block": {"type": kind} as block}:
                draft.blocks.append(block)
                return block.get("text") if kind == "text" else None
            case {"delta": {"type": "text_delta", "text": str(piece)}}:
                _extend(draft, "text", piece)
                return piece
            case {"delta": {"type": "thinking_delta", "thinking": str(piece)}}:
                _extend(draft, "thinking", piece)
            case {"delta": {"type": "signature_delta", "signature": str(piece)}}:
                _extend(draft, "signature", piece)
            case {"delta": {"type": "input_json_delta", "partial_json": str(piece)}} if piece:
                if draft.calls and draft.calls[-1].index == event["index"]:
                    draft.calls[-1].arguments += piece
            case {"type": "message_start"}:
                _read_ending(None, event["message"].get("usage"), draft)
            case {"type": "message_delta"}:
                _read_ending(event["delta"].get("stop_reason"), event.get("usage"), draft)
            case {"type": "message_stop"}:
                _fill_inputs(draft)
                draft.complete = True
        return None

    def _tokens(self, usage: Json) -> Tokens:
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        return Tokens(
            count(usage, "input_tokens") + read + written, count(usage, "output_tokens"), read, written
        )

    def _reasoning_tokens(self, usage: Json) -> int:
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


def _messages(steps: list[Step]) -> tuple[list[Json], list[Json]]:
    """The messages, and the blocks that are worth a cache point, the most useful first.

    Those are the end, for the next request; the user's latest words, in case a history drops what follows them;
    and the end of the request before, which may lie further back than the 20 blocks that a point searches.
    """
    messages: list[Json] = []
    ends: list[Json] = []
    words: list[Json] = []
    for step in steps:
        if step.is_answered:
            messages.append({"role": "assistant", "content": step.reasoning or _answer(step)})
        blocks = [_result(call.id, result) for call, result in step.outcomes]
        for item in step.said:
            blocks += attachments.parts(item, attachments.for_messages) or [{"type": "text", "text": _EMPTY}]
            if item.kind == "user":
                words = blocks[-1:]
        messages.append({"role": "user", "content": blocks})
        ends.append(blocks[-1])
    points = {id(block): block for block in (ends[-1], *words, *ends[-2:-1])}
    return messages, list(points.values())


def _answer(step: Step) -> list[Json]:
    calls = [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given in step.calls]
    return [{"type": "text", "text": step.text}, *calls] if step.text else calls


def _result(call_id: str, result: Item) -> Json:
    content = attachments.parts(result, attachments.for_messages) or _EMPTY
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
    return block | {"is_error": True} if has_failed(result) else block


def _extend(draft: Draft, key: str, piece: str) -> None:
    for block in draft.blocks[-1:]:
        block[key] = (block.get(key) or "") + piece


def _fill_inputs(draft: Draft) -> None:
    """Give each streamed `tool_use` block the arguments that came after it."""
    blocks = [block for block in draft.blocks if block["type"] == "tool_use"]
    for block, call in zip(blocks, draft.calls, strict=True):
        with suppress(ValueError, TypeError, RecursionError):  # none came, or they were cut off
            block["input"] = {**json.loads(call.arguments)}


def _read_ending(reason: str | None, usage: Json | None, draft: Draft) -> None:
    # A stream's later figures are running totals, with null for those that have not changed.
    draft.usage |= {name: value for name, value in (usage or {}).items() if value}
    if reason == "schema_enforcement_failed":
        raise bad_output("the answer did not fit its schema, and the provider says to discard it")
    if reason == "refusal":
        draft.finish = "refusal"
    elif reason in ("max_tokens", "model_context_window_exceeded"):
        draft.finish = "length"
