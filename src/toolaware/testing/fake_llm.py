"""A scripted model for tests."""

import inspect
import json
import re
import threading
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pydantic import BaseModel

from toolaware.dto import AuditEvent, RouterDecision, ToolPlan
from toolaware.errors import ModelError, NoScript, ScriptError
from toolaware.llm.names import registry_names
from toolaware.llm.port import FIND_TOOLS, READ_RESULT, REPLAN, LLMReply, LLMRequest, ToolCall
from toolaware.llm.reading.parsing import Prose, Unreadable, read_dto, read_plan
from toolaware.llm.reading.thinking import Thinking
from toolaware.models import CHARS_PER_TOKEN
from toolaware.testing.recording import Recording
from toolaware.testing.replaying.script import Call, Script
from toolaware.turn.model import is_retryable

_ASKING_AGAIN = (REPLAN, FIND_TOOLS, READ_RESULT)
_NO_CALLS = re.compile(r"[{\[]|^\W*(?:none\W*)?$", re.IGNORECASE)  # a plan with none, and not prose


class FakeLLM:
    """Answers each phase from its script, and keeps the requests in `calls`.

    A script is a string (the raw reply), a dict or DTO, an `LLMReply`, an exception, or a function of the call,
    each used for every call; or a list of those, used in order. A call with no script fails the test.

    The reply follows a scripted plan, unless the plan says `replan`, or one of its calls can be corrected and there
    is a `recovery` script. A later round stands in `calls` under the script that answered it. With no script,
    the `cross_check` frees nothing. `price` is in dollars per million input and output tokens.

    The same scripts serve both modes. By default the loop's first call takes the `router`'s entry, and then the
    `selector`'s or the `composer`'s; an unreadable `router` entry is skipped. In `full`, `calls` also has the
    selector's last call, which plans nothing and takes no entry. A list that runs out, or an assertion inside a
    script, raises `AssertionError` out of `run`.
    """

    reads_attachments = True
    waits_when_busy = False  # a script counts on three attempts, and no wait would change its answer

    def __init__(
        self,
        *,
        broker: Any = None,
        router: Any = None,
        selector: Any = None,
        summarizer: Any = None,
        composer: Any = None,
        recovery: Any = None,
        cross_check: Any = None,
        model: str = "scripted",
        price: tuple[float, float] | None = None,
    ) -> None:
        scripts = {
            "broker": broker,
            "router": router,
            "selector": selector,
            "summarizer": summarizer,
            "composer": composer,
            "recovery": recovery,
            "cross_check": cross_check,
        }
        self._scripts = {phase: list(s) if isinstance(s, list | tuple) else s for phase, s in scripts.items()}
        self._price = price
        self._lock = threading.Lock()
        self.model = model
        self.calls: list[LLMRequest] = []

    @staticmethod
    def from_audit(events: Iterable[AuditEvent]) -> "FakeLLM":
        """Gives each phase the replies and errors of a recorded turn, in order. May raise `NotReplayable`."""
        return RecordedLLM(Script(Recording.from_audit(events)).calls)

    def price(self, input_tokens: int, output_tokens: int) -> float | None:
        return self._price and (input_tokens * self._price[0] + output_tokens * self._price[1]) / 1e6

    async def generate(self, request: LLMRequest) -> AsyncIterator[str | LLMReply]:
        phase = self._script_for(request) if request.tools and request.phase == "selector" else request.phase
        request = replace(request, phase=phase) if phase and phase != request.phase else request
        self.calls.append(request)
        if phase is None or (phase == "cross_check" and not self._has(phase)):
            reply = LLMReply()
        elif phase == "router" and request.tools:
            reply = await self._route_and_plan(request)
        elif phase == "composer" and request.tools:
            reply = await self._direct_reply(request)
        else:
            reply = await self._reply(phase, request)
            reply = _as_plan(reply, request) if request.tools else reply
        for piece in re.findall(r"\s*\S+|\s+", reply.text) if request.stream else ():
            yield piece
        yield replace(
            reply,
            input_tokens=reply.input_tokens or _tokens(request.text),
            output_tokens=reply.output_tokens or _tokens(reply.text),
        )

    def _has(self, phase: str) -> bool:
        return self._scripts[phase] not in (None, [])

    def _script_for(self, request: LLMRequest) -> str | None:
        """Which script answers a planner, by how the last round went; `None` if it has nothing more to call."""
        rounds = [item for item in request.rounds if item.status != "rejected"]
        last = list(takewhile(lambda item: item.kind == "result", reversed(rounds)))
        if not last or any(
            r.name in _ASKING_AGAIN or (r.correctable and r.status == "success") for r in last
        ):
            return "selector"
        if self._has("recovery") and any(result.correctable or result.handle for result in last):
            return "recovery"
        return "composer" if request.may_reply else None

    async def _reply(self, phase: str, request: LLMRequest) -> LLMReply:
        script = self._scripts.get(phase)
        with self._lock:
            if script is None or script == []:
                state = "has no script for" if script is None else "has used up its script for"
                raise NoScript(
                    f"FakeLLM {state} the {phase}. Pass FakeLLM({phase}=...). The call:\n{request.text}"
                )
            answer = script.pop(0) if isinstance(script, list) else script
        try:
            if callable(answer) and not isinstance(answer, type):
                answer = answer(request)
                answer = await answer if inspect.isawaitable(answer) else answer
            if isinstance(answer, BaseException | type):
                raise answer
        except AssertionError as error:
            raise ScriptError(f"The {phase}'s script failed: {error}") from error
        if isinstance(answer, LLMReply | str):
            return LLMReply(text=answer) if isinstance(answer, str) else answer
        return LLMReply(text=json.dumps(answer, default=_jsonable, ensure_ascii=False))

    async def _route_and_plan(self, request: LLMRequest) -> LLMReply:
        """Fast mode's one call, answered as the scripts for the separate phases would have it."""
        if isinstance(decision := await self._decide(request), LLMReply):
            return decision
        if not decision.needs_tools:
            return (
                await self._direct_reply(request)
                if request.may_reply
                else LLMReply(text="No tool is needed.")
            )
        return _as_plan(await self._reply("selector", replace(request, phase="selector")), request)

    async def _direct_reply(self, request: LLMRequest) -> LLMReply:
        """A composer's script never is a call: one that would pass for it is left to the composer's own."""
        try:
            reply = await self._reply("composer", request)
        except Exception as error:
            # A failure that is not retried leaves the reply to the composer's own call, which must meet it too.
            if not is_retryable(error):
                self._leave_to_composer(error)
            raise
        if reply.finish == "stop" and _passes_for_calls(reply, request):
            self._leave_to_composer(reply)
            return LLMReply()
        return reply

    def _leave_to_composer(self, answer: LLMReply | Exception) -> None:
        if isinstance(script := self._scripts["composer"], list):
            script.insert(0, answer)

    async def _decide(self, request: LLMRequest) -> RouterDecision | LLMReply:
        """The router's decision, or the reply that says that it was cut or refused."""
        for _ in range(2):
            if (reply := await self._reply("router", request)).finish != "stop":
                return replace(reply, text="")
            try:
                return read_dto(reply.text, RouterDecision)
            except Unreadable:
                continue
        raise ModelError("The router's script cannot be read.", code="bad_output")


class RecordedLLM(FakeLLM):
    """`left` holds the recorded calls that have not been made again, and `last` the latest that has."""

    def __init__(self, calls: list[Call]) -> None:
        super().__init__(model=next((call.model for call in calls), "recorded"))
        self.left = list(calls)
        self.last: Call | None = None
        self.context_window: int | None = None
        self.prompt_set: str | None = None

    def next_for(self, request: LLMRequest) -> Call | None:
        # What was said to a Router with tools is no answer for one without, nor the reverse.
        asked = request.phase, request.phase == "router" and bool(request.tools)
        calls = (call for call in self.left if (call.phase, call.plans) == asked)
        # Nor is a later round's answer the repair of this one's.
        repairs = any(item.status == "rejected" for item in request.rounds[-1:])
        return next((call for call in calls if not request.tools or call.repairs == repairs), None)

    async def generate(self, request: LLMRequest) -> AsyncIterator[str | LLMReply]:
        self.calls.append(request)
        if (call := self.next_for(request)) is None:
            raise ScriptError(
                f"The recorded turn has no further reply for the {request.phase}. The call:\n{request.text}"
            )
        self.left.remove(call)
        self.last = call
        # Else it would be stopped anew.
        if call.reply.text and (call.error or request.may_reply or not request.tools):
            yield call.reply.text
        if call.error:
            raise call.error
        yield call.reply


def _as_plan(reply: LLMReply, request: LLMRequest) -> LLMReply:
    """A planner's script never is the reply. One with no call says that no tool fits, unless a result may answer."""
    if reply.tool_calls or reply.finish != "stop":
        return reply
    is_second_try = any(item.status == "rejected" for item in request.rounds[-1:])
    try:
        plan = read_plan(reply, registry_names(request.tool_names))
    except Unreadable:
        return reply if _passes_for_calls(reply, request) else _unreadable(reply)
    if plan == ToolPlan() and not (is_second_try or _NO_CALLS.search(reply.text)):
        return _unreadable(reply)
    if plan == ToolPlan() and not any(item.status == "success" for item in request.transcript):
        plan = ToolPlan(no_tool=True)
    text, steps = plan.model_dump_json(), plan.plan_steps
    if not steps or plan != ToolPlan(plan_steps=steps) or any(step.why for step in steps):
        return replace(reply, text=text)
    calls = tuple([ToolCall(step.tool_id, step.args) for step in steps])  # as a hosted model gives them
    return replace(reply, text="", tool_calls=calls, output_tokens=reply.output_tokens or _tokens(text))


def _tokens(text: str) -> int:
    return len(text) // CHARS_PER_TOKEN + 1


def _passes_for_calls(reply: LLMReply, request: LLMRequest) -> bool:
    thinking, prose = Thinking(request), Prose(request)
    prose.feed(thinking.feed(reply.text) + thinking.finish())
    return prose.calls_in(reply) is not None


def _unreadable(reply: LLMReply) -> LLMReply:
    """A call whose arguments are no object, whatever the text is."""
    return replace(reply, text="", tool_calls=(ToolCall("unreadable", f"[{reply.text}]"),))


def _jsonable(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else str(value)
