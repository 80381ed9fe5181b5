"""The one interface between a turn and a model."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from toolaware.dto import Attachment, Item, Reasoning
from toolaware.llm.text_view import PromptMessage as PromptMessage
from toolaware.llm.text_view import TextView

# The library offers these after the real tools.
ASK_USER = "toolaware.ask_user"  # arguments: tool_id, arg, question
REPLAN = "toolaware.replan"  # only to a planner that is not asked again anyway
FIND_TOOLS = "toolaware.find_tools"  # where not all tools are offered
READ_RESULT = "toolaware.read_result"  # where a result is cut


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model is shown it. `name` is the registry's; an adapter maps it to what its API allows.

    `description` ends with the shape of `output_schema`, and `purpose` is the same without it.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    read_only: bool = False
    purpose: str | None = None
    output_schema: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class LLMRequest:
    """One call. `transcript` is the conversation, and `messages` the same for a model that takes only text.

    `messages` alternate, start and end with the user, and are never empty.
    At most one of `schema` (answer with JSON of this shape) and `tools` (answer with calls) is set.
    `stream` says whether anyone is waiting for the text piece by piece. `may_reply` says, where there are
    tools, that text instead of calls will be the user's reply. `attached_to` has, for each of the
    `attachments`, the index of the user's message that it goes with; where it is empty, that is the last one.
    So that no planner need parse the prompt, it is also given `user_message` by itself, and in `called` the
    tools that have given this turn a result. `rounds` is this turn's own part of the transcript, however a
    template has laid out the rest. A stream whose server sends nothing for `idle_timeout` seconds should fail
    with a retryable error.

    In `transcript`, an answer of the model's is a `reasoning` item and a `model` item, both optional, and then
    its `call`s. One `result` for each follows, in order. Send a `note` as user text. Use reasoning only if its
    `maker` is yours and its `data` is not `None`. A request with no tools can hold calls and results too.
    """

    phase: str
    system: str
    messages: tuple[PromptMessage, ...]
    schema: Mapping[str, Any] | None = None
    tools: tuple[ToolSpec, ...] = ()
    stream: bool = False
    max_tokens: int = 4096
    may_reply: bool = False
    attachments: tuple[Attachment, ...] = ()
    attached_to: tuple[int, ...] = ()
    user_message: str = ""
    called: tuple[str, ...] = ()
    rounds: tuple[Item, ...] = ()
    idle_timeout: float | None = field(default=None, compare=False)

    @property
    def transcript(self) -> tuple[Item, ...]:
        """Each call has its result, after all calls of its round. If you replace `messages`, this follows them."""
        if not isinstance(self.messages, TextView):
            return tuple(
                Item(
                    kind="user" if role == "user" else "model",
                    text=text,
                    attachments=tuple(self.attachments_of(at)),
                )
                for at, (role, text) in enumerate(self.messages)
            )
        if not self.messages.places:
            return self.messages.transcript
        return tuple(
            item.but(attachments=tuple(each for each in item.attachments if each in self.attachments))
            if item.attachments
            else item
            for item in self.messages.transcript
        )

    def with_transcript(self, transcript: Sequence[Item]) -> "LLMRequest":
        """This request about another conversation, with that one's attachments."""
        return replace(self, **TextView.of(transcript).fields)

    @property
    def tool_names(self) -> list[str]:
        """Those of `tools`."""
        return [tool.name for tool in self.tools]

    def attachments_of(self, index: int) -> list[Attachment]:
        """Those that go with `messages[index]`."""
        places = self.attached_to or [len(self.messages) - 1] * len(self.attachments)
        return [each for each, place in zip(self.attachments, places, strict=True) if place == index]

    @property
    def text(self) -> str:
        """Everything that the model is shown, as one string."""
        tools = (
            f"{tool.name}: {tool.description} {json.dumps(tool.parameters, ensure_ascii=False)}"
            for tool in self.tools
        )
        return "\n\n".join(filter(None, (self.system, *[m.content for m in self.messages], *tools)))


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that a model asked for. `arguments` is as it came, an object or JSON text; the turn decodes it.

    `id` is the provider's. The turn gives a call that has none, or one that is taken, an id of its own.
    """

    name: str
    arguments: Any = None
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class LLMReply:
    """A model's whole answer. `cost_usd` is `None` where the price is unknown.

    `cached_tokens` is the part of `input_tokens` that was read from the provider's cache, and
    `reasoning_tokens` the part of `output_tokens` that was hidden reasoning. Each is 0 if not reported.
    `reasoning` comes back in the transcript of later requests. The last three are for spans: the input that was
    written to the cache, the model as the provider's answer names it, and which of several models answered.
    """

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish: Literal["stop", "length", "refusal", "stopped"] = "stop"  # the last only by the turn
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    model: str | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    reasoning: Reasoning | None = field(default=None, repr=False)
    cache_write_tokens: int = 0
    response_model: str | None = field(default=None, compare=False)
    author: Annotated[Any, Field(exclude=True)] = field(default=None, repr=False, compare=False)  # an `LLM`


class Signed(str):
    """A piece of text that says which of several models wrote it."""

    author: "LLM"


class LLM(Protocol):
    """A model: any object with `generate`. One object serves many turns, on any event loop.

    It may also have:

    - `model`, its name in usage and the audit, and `provider`, for spans.
    - `price(input_tokens, output_tokens)`, in US dollars or `None`. `max_cost_usd` needs it.
    - `turn_timeout`, the seconds that a slow model needs for a turn, unless the setting `timeout` is set.
    - `context_window`, `prompt_set` and `tool_calling`, as for `OpenAILLM`. They must be quick to read.
    - `reads_attachments`, true if it sends them on.
    - `starts_in_reasoning`, whether its text begins inside a `<think>` that it never shows. Left unset, that is
      guessed from its name and its earlier replies, so its first stream may show reasoning.
    - `waits_when_busy`, false to give up on a rate limit after three attempts.
    - `async aclose()`.

    **Errors.** The codes of a `ModelError` are `model_unavailable`, `model_rate_limited`, `model_auth`,
    `context_length`, `attachments_unsupported`, `tools_unsupported`, `bad_output` and `model_error`. A refusal,
    or an answer that reaches the token limit, is no error: `LLMReply.finish` reports it.

    **Retries.** Unless some text has come, the turn makes three attempts at a retryable error. For a rate limit
    or an overload it makes as many as the phase has time for, with waits that double from 0.5 s to 30 s and
    heed `retry_after`. A stream that is silent for a third of the turn's `timeout` is retried, and may then be
    silent for all that is left. If a call submits a job, raise a retryable error only if the job was not taken,
    and withdraw it in `finally`.

    An overload is a 529 or 498, a 503 with a JSON body, or a retryable error that has a `Retry-After` or speaks of
    load or capacity. A used-up quota, a bad key and a bad request get one attempt. The broker, the summarizer and
    the cross-check stop after three, since the turn can do without them.

    **What is taken out of a reply.** The turn drops leading reasoning, as in `<think>`, and control tokens such
    as `<|im_end|>`, unless they stand in code, quotes or a sentence. A call that is written as markup, in the
    forms of Hermes, Qwen, Llama, Command, Claude, MiniMax, DeepSeek, GLM, Mistral, Kimi, gpt-oss, Gemma or LFM,
    is guarded like any other. Those forms are tested on scripted text only, and an example outside code can be
    taken for a real call. The audit keeps the text as it came.
    """

    def generate(self, request: LLMRequest) -> AsyncIterator[str | LLMReply]:
        """Yield any pieces of text as they come, then exactly one `LLMReply`. Raise `ModelError`; never retry."""
        ...


def author_of(item: str | LLMReply, asked: LLM) -> LLM:
    return getattr(item, "author", None) or asked


def label(llm: LLM) -> str:
    return str(getattr(llm, "model", None) or type(llm).__name__)
