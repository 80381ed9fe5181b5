"""OpenTelemetry spans for a turn, by the GenAI semantic conventions."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.errors import ConfigError, needs_extra

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

__all__ = ["OpenTelemetryTracer"]

MAX_CONTENT_CHARS = 64_000  # a collector drops a whole batch that is too large
MIN_TEXT_CHARS = 200  # sooner than cut each text further, older messages are left out

_TURN = "toolaware.turn"  # in the context: its span, and what ends those that wait for it
# For each kind of span: its operation, and the attribute that holds its name.
_KINDS = {
    "turn": ("invoke_agent", "gen_ai.agent.id"),
    "phase": (None, "toolaware.phase"),
    "model": ("chat", "gen_ai.request.model"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
}
# Only the facts named here are exported, so that a new one cannot leak by default.
_FACTS = {
    "conversation_id": "gen_ai.conversation.id",
    "provider": "gen_ai.provider.name",
    "response_model": "gen_ai.response.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "step_id": "gen_ai.tool.call.id",
    "correlation_id": "toolaware.correlation_id",
    "status": "toolaware.status",
    "error_code": "toolaware.error_code",
    "cancelled": "toolaware.cancelled",
    "cost_usd": "toolaware.cost_usd",
}
# These are 0 where the provider does not report them.
_PARTS_OF_USAGE = {
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}


class OpenTelemetryTracer:
    """Pass it as `ToolAwarePipeline(tracer=...)` for spans by the GenAI semantic conventions.

    Args:
        tracer_provider: By default the global one. Give it a `BatchSpanProcessor`, since a
            `SimpleSpanProcessor` exports on the event loop.
        content: Also export messages, arguments and results, as JSON that the pipeline's redactor has redacted.
            Spans then go out when their turn ends or pauses, with their own times, so that a secret that is met
            late is in none of them. An attribute is cut to 64,000 characters, or
            `OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT`, and stays valid JSON.

    The spans, with the names of `opentelemetry-semantic-conventions` 0.67b2:

    - `invoke_agent AGENT`, under your current span, with `gen_ai.agent.id` and `toolaware.status`. A resumed
      turn is a second one. A Temporal worker gets the W3C trace context, and no baggage.
    - `phase NAME`, with `toolaware.phase`.
    - `chat MODEL`, with `gen_ai.provider.name`, `gen_ai.request.model`, `gen_ai.response.*`, `gen_ai.usage.*`
      and `toolaware.cost_usd`.
    - `execute_tool TOOL`, with `gen_ai.tool.*`. It covers a call and its retries, and the tool's own spans nest
      under it.

    With `content`, they also have `gen_ai.system_instructions`, `gen_ai.input.messages`, `gen_ai.output.messages`,
    `gen_ai.tool.call.arguments` and `gen_ai.tool.call.result`. Where it is reported, usage includes
    `cache_read.input_tokens`, `cache_creation.input_tokens` and `reasoning.output_tokens`.

    Each has `toolaware.correlation_id` and any `gen_ai.conversation.id`, and never the user's id or an
    exception's text. A failure, or a phase that fell back, has the status `ERROR` and an `error.type`. A
    paused, degraded, blocked or cancelled turn is no error: read `toolaware.status`, `toolaware.error_code` and
    `toolaware.cancelled`.
    """

    def __init__(self, tracer_provider: "TracerProvider | None" = None, content: bool = False) -> None:
        with needs_extra("otel", "OpenTelemetryTracer"):
            from opentelemetry import trace
        if not isinstance(content, bool):  # "false" from an environment variable would switch it on
            raise ConfigError(f"OpenTelemetryTracer: content is {content!r}. Pass True or False.")
        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise ConfigError("OpenTelemetryTracer takes a TracerProvider, or nothing for the global one.")
        self.content = content
        # Past its own limit, the SDK would cut the JSON anywhere.
        given = os.getenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT") or os.getenv(
            "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", ""
        )
        self._limit = min(int(given), MAX_CONTENT_CHARS) if given.isdecimal() else MAX_CONTENT_CHARS
        self._tracer = trace.get_tracer("toolaware", tracer_provider=tracer_provider)

    @contextmanager
    def span(self, kind: str, name: str, facts: dict[str, Any]) -> Iterator[None]:
        """Be the current span for the block, and take what `facts` holds when it ends."""
        from opentelemetry import context, trace

        outer = context.get_current()
        span = self._tracer.start_span(
            f"{_KINDS[kind][0] or kind} {name}".strip(),
            kind=trace.SpanKind.CLIENT if kind == "model" else trace.SpanKind.INTERNAL,
            attributes=_attributes(kind, name, facts),
        )
        turn: Any = (span, []) if kind == "turn" else context.get_value(_TURN)
        context.attach(context.set_value(_TURN, turn, trace.set_span_in_context(span)))
        try:
            yield
        finally:
            # Not `detach`: a model's stream that a phase abandons is closed in another task, where that fails.
            context.attach(outer)
            end = partial(self._end, span, kind, name, facts, time.time_ns())
            if kind == "turn":
                with ExitStack() as ends:  # each is called, even if another raises
                    for each in reversed([*turn[1], end]):
                        ends.callback(each)
            elif self.content and turn and turn[0].is_recording():  # a secret in it may yet become known
                turn[1].append(end)
            else:
                end()

    def _end(self, span: "Span", kind: str, name: str, facts: dict[str, Any], at: int) -> None:
        from opentelemetry import trace

        if span.is_recording():
            span.set_attributes(_attributes(kind, name, facts) | _content(kind, facts, self._limit))
            if facts.get("error_code") and (kind != "turn" or facts.get("status", "failed") == "failed"):
                span.set_attribute("error.type", facts["error_code"])
                span.set_status(trace.StatusCode.ERROR)
        span.end(at)


def _attributes(kind: str, name: str, facts: dict[str, Any]) -> dict[str, Any]:
    operation, name_attribute = _KINDS[kind]
    attributes = {
        "gen_ai.operation.name": operation,
        name_attribute: name or None,
        "gen_ai.tool.type": "function" if kind == "tool" else None,
        "gen_ai.response.finish_reasons": [facts["finish"]] if "finish" in facts else None,
        **{attribute: facts.get(fact) for fact, attribute in _FACTS.items()},
        **{attribute: facts.get(fact) or None for fact, attribute in _PARTS_OF_USAGE.items()},
    }
    return {key: value for key, value in attributes.items() if value is not None}


def _content(kind: str, facts: dict[str, Any], limit: int) -> dict[str, str]:
    """The turn gives `input` and `output` only to a tracer that asks for content."""
    given, made = facts.get("input"), facts.get("output")
    content: dict[str, Any] = {}
    if kind == "tool":
        content = {"tool.call.arguments": given, "tool.call.result": made}
    elif kind == "turn":
        content["input.messages"] = [_message("user", given)] if given else None
        content["output.messages"] = [_answer(made, [], "stop")] if made else None
    elif given:
        content["system_instructions"] = _parts(given["system"])
        content["input.messages"] = [_message(each["role"], each["content"]) for each in given["messages"]]
        content["output.messages"] = made and [_answer(made["text"], made["tool_calls"], facts["finish"])]
    fitted = _fitted if kind == "tool" else _fitted_messages
    return {f"gen_ai.{key}": fitted(value, limit) for key, value in content.items() if value is not None}


def _fitted(value: Any, limit: int) -> str:
    """`value` as JSON within `limit`: its start, with each cut stated in place."""
    text, size = as_json(value), limit
    while len(text) > limit and size:
        text, size = as_json(normalise(value, size)[0]), size * 3 // 4
    return text if len(text) <= limit else '"[cut]"'


def _fitted_messages(messages: list[Any], limit: int) -> str:
    """The same for messages or parts, which keep their shape: long texts give way, and then older messages."""
    kept, note, size = messages, list[Any](), limit
    while len(text := as_json([*note, *_with_short_texts(kept, size)])) > limit:
        if size > MIN_TEXT_CHARS:
            size = size * 3 // 4
        elif len(kept) > 1:
            kept = kept[-(len(kept) * 3 // 4) :]
            note = [_message("system", f"[cut: {len(messages) - len(kept):,} earlier messages]")]
        else:
            return _fitted(kept, limit)
    return text


def _with_short_texts(value: Any, size: int) -> Any:
    if isinstance(value, dict):
        return {key: _with_short_texts(item, size) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_short_texts(item, size) for item in value]
    return cut(value, max(size, MIN_TEXT_CHARS)) if isinstance(value, str) else value


def _parts(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "content": text}] if text else []


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": _parts(text)}


def _answer(text: str, calls: list[dict[str, Any]], finish: str) -> dict[str, Any]:
    parts = [*_parts(text), *({"type": "tool_call", **call} for call in calls)]
    return {"role": "assistant", "parts": parts, "finish_reason": finish}
