"""The parts of a turn that touch the outside world, each answering from a recording instead."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from toolaware._support.json_values import as_json
from toolaware.dto import Agent, ToolPlan, User
from toolaware.errors import ModelError
from toolaware.guards import RateLimiter
from toolaware.guards.links import addresses
from toolaware.llm.port import LLM, LLMRequest, ToolSpec
from toolaware.phases import SummarizingBroker
from toolaware.redaction.spans import PLACEHOLDER
from toolaware.redaction.values import rewritten
from toolaware.store import MemoryStore
from toolaware.testing.fake_llm import RecordedLLM
from toolaware.testing.replaying.script import Script, is_redacted, never, output_of
from toolaware.tools.masks import HIDDEN
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.turn.invoke import Outcome
from toolaware.turn.journal import Step
from toolaware.turn.model_calls import ModelCalls
from toolaware.turn.plans import Plans
from toolaware.turn.reply import Reply
from toolaware.turn.state import TurnState
from toolaware.turn.steps import DENIED, Steps, _Refused
from toolaware.turn.toolbox import Toolbox
from toolaware.turn.turn import Turn


@dataclass
class Stage:
    """What the parts share. `alone` means that there is no pipeline, so every verdict is the recorded one."""

    script: Script
    llm: LLM
    alone: bool
    searches: bool = False  # whether the registry can be searched as it was; else the recorded slices stand
    knows_agent: bool = False  # whether the pipeline would take the turn's agent by its id
    notes: list[str] = field(default_factory=list)
    twins: dict[str, str] = field(default_factory=dict)  # for each step that ran, whose outcome it was given
    unknown: set[str] = field(default_factory=set)  # tools of which only the name was recorded
    lacking: str | None = None  # why the replay cannot stand

    @property
    def recorded_llm(self) -> RecordedLLM | None:
        return self.llm if isinstance(self.llm, RecordedLLM) else None


class State(TurnState):
    stage: Stage

    def _timeout(self) -> float:
        """A recorded model's timeouts are in the recording, and a busy machine must not add any."""
        return 3600.0 if isinstance(self.runtime.models.for_phase(None), RecordedLLM) else super()._timeout()

    def record(self, kind: str, phase: str | None = None, **data: Any) -> None:
        """With no log line, which would pass for a real turn's."""
        self.recorder.add(kind, phase or self.phase, data)

    def same(self, one: Any, other: Any) -> bool:
        return bool(self.vault.redact(one) == self.vault.redact(other))

    def secret_args(self, step: Step) -> list[str]:
        """Here personal data is a placeholder too, but the user saw it."""
        asked = (shown for pause in self.stage.script.all("turn_paused") for shown in pause["pending"])
        known = (shown["secret_args"] for shown in asked if self.same(shown["args"], step.args))
        return next(
            known, [name for name, value in (step.args or {}).items() if "[SECRET_" in as_json(value)]
        )


class Scratch(MemoryStore):
    """Lives for one replay. A conversation is saved nowhere, or fails to be as it did."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        self._fails = any(fault["code"] == "conversation_not_saved" for fault in script.all("fault"))

    async def append_messages(self, *args: Any, **kwargs: Any) -> None:
        if self._fails:
            raise OSError("The recorded turn could not be saved.")


class Limits(RateLimiter):
    def __init__(self, script: Script) -> None:
        self._wait: float | None = script.verdict("rate_limit", None).get("retry_after")

    async def admit(self, user: User, agent: Agent | None, tool: str | None = None) -> float | None:
        return None if tool else self._wait


class Broker(SummarizingBroker):
    """Summarises only if the recorded turn did: whether it must depends on a cache, and on unredacted lengths."""

    def __init__(self, stage: Stage, like: SummarizingBroker) -> None:
        super().__init__(0, like._chars, like._preview)
        self._stage, self._recorded = stage, output_of(stage.script.events, "broker")

    async def assemble(self, turn: Turn) -> Any:
        context, events = await super().assemble(turn), self._stage.script.events
        kept = set() if self._stage.searches else {"tool_registry_preview"}
        if self._stage.recorded_llm or not _summarised(events):
            kept.add("conversation_summary")
        return {**dict(context), **{name: self._recorded[name] for name in kept & self._recorded.keys()}}

    async def _conversation(self, turn: Turn) -> str:
        return await super()._conversation(turn) if _summarised(self._stage.script.events) else ""


def _summarised(events: Sequence[Any]) -> bool:
    """Whether the broker waited for a summary. In fast mode it makes one beside the turn, for the next."""
    own = [event.kind for event in events if event.phase == "broker"]
    return own[:1] == ["phase_started"] and own[1:2] != ["phase_finished"]


class _Calls(ModelCalls):
    _state: State

    def model(self, phase: str, pinned: str | LLM | None = None) -> LLM:
        return self._state.stage.llm

    def _check_budget(self, request: LLMRequest, llm: LLM) -> None:
        super()._check_budget(request, llm)
        if isinstance(llm, RecordedLLM) and llm.next_for(request) is None:
            self._state.record("not_recorded", phase=request.phase)
            raise ModelError("The recording has no reply for this call.", code="not_recorded")

    def _costs(self, request: LLMRequest, llm: LLM) -> tuple[float, float]:
        guards = self._state.stage.script.all("guard", phase=request.phase)
        made = (
            sum(call.phase == request.phase for call in llm.calls) if isinstance(llm, RecordedLLM) else None
        )
        if made is not None and (sums := [g for g in guards if g["guard"] == "budget"][made:]):
            return sums[0]["spent_usd"], sums[0]["ahead_usd"]
        return super()._costs(request, llm)


class _Toolbox(Toolbox):
    _state: State

    async def offer(self, tools: Sequence[Tool]) -> list[ToolSpec]:
        state, stage, callable_tools = self._state, self._state.stage, await self.open()
        if not stage.searches:
            offers = stage.script.all("tools_offered")
            if stage.unknown and not stage.recorded_llm:
                stage.lacking = (
                    "It now needs tools, and their schemas were not recorded. Pass pipeline=, after "
                    "`await pipeline.tools_for()` if it has sources."
                )
                raise ModelError(stage.lacking)
            if offers:
                names = [
                    tool["name"] for tool in offers[min(len(state.journal.plans), len(offers) - 1)]["tools"]
                ]
                tools = [callable_tools[name] for name in names if name in callable_tools]
        return await super().offer(tools)

    def problems(self, tool: Tool, args: dict[str, Any]) -> list[Problem]:
        """Nobody can judge a placeholder, so only the other arguments are."""

        def plain(problems: list[Problem]) -> list[Problem]:
            return [problem for problem in problems if not _is_about_redacted(args, problem.message)]

        return plain(tool.problems(args)) or plain(tool._signature.problems(args) if tool._signature else [])


def _is_about_redacted(args: dict[str, Any], problem: str) -> bool:
    names = [name for name, value in args.items() if is_redacted(value)]
    starts = tuple(name + sign for name in names for sign in ".:")
    return problem.startswith(starts) or (bool(names) and is_redacted(problem))


class _Plans(Plans):
    _state: State

    async def problems(self, plan: ToolPlan) -> list[str]:
        stage = self._state.stage
        recorded = stage.recorded_llm.last.problems if stage.recorded_llm and stage.recorded_llm.last else []
        if stage.alone and stage.recorded_llm:
            return recorded
        leads = {f"{step.id} ({step.tool_id}): ": step.args for step in plan.plan_steps}
        return await super().problems(plan) + [
            problem
            for problem in recorded
            for lead, args in leads.items()
            if problem.startswith(lead) and _is_about_redacted(args, problem.removeprefix(lead))
        ]


class _Steps(Steps):
    _state: State

    def _is_as_recorded(self, step: Step) -> bool:
        """Whether the plan up to this step, and all that the step refers to, are the recorded ones."""
        state, script = self._state, self._state.stage.script
        before = self._journal.steps[: int(step.id[1:])]
        read = {other.id: other.outcome() for other in before if other.id in self._sources(step)}
        return state.same([dict(other.plan) for other in before], script.planned[: len(before)]) and all(
            now.success and name in script.results and state.same(now.result, script.results[name].result)
            for name, now in read.items()
        )

    def _twin(self, step: Step) -> str | None:
        """The recorded step that made this call. No recorded outcome serves two steps."""
        state, made = self._state, self._state.stage.script.made
        taken = state.stage.twins.values()
        if step.id not in taken and self._is_as_recorded(step):
            return step.id
        call = [step.plan.tool_id, step.args]
        free = sorted(made.keys() - taken, key=lambda name: (name != step.id, name))
        return next((n for n in free if state.same([made[n]["tool_id"], made[n]["args"]], call)), None)

    def _verdict(self, guard: str, step_id: str | None) -> dict[str, Any]:
        return self._state.stage.script.verdict(guard, step_id, self._journal.stretch) if step_id else {}

    async def _permitted(self, step: Step) -> Tool:
        tool, recorded = await super()._permitted(step), self._verdict("permission", step.id)
        if self._state.stage.alone and (recorded.get("tool_id"), recorded.get("verdict")) == (
            tool.name,
            "refuse",
        ):
            raise _Refused("denied", DENIED)  # it was taken away while the turn ran
        return tool

    def _fill(self, step: Step, tool: Tool) -> dict[str, Any]:
        """A path may lead elsewhere in a redacted result. While all is as recorded, so is what it led to."""
        state, script = self._state, self._state.stage.script
        args: dict[str, Any] = script.made.get(step.id, {}).get("args", step.plan.args)
        earlier = [*(other.outcome() for other in self._journal.steps), *state.inputs.recalled.results]
        was_filled = self._sources(step) and not state.same(args, step.plan.args)
        if was_filled and is_redacted([result.result for result in earlier]) and self._is_as_recorded(step):
            return deepcopy(args)
        return super()._fill(step, tool)

    def _problems(self, step: Step, tool: Tool) -> list[str]:
        recorded = self._verdict("arguments", self._twin(step))
        problems: list[str] = recorded.get("problems", [])
        if recorded and self._state.stage.alone:
            return problems
        return super()._problems(step, tool) + [p for p in problems if _is_about_redacted(step.args or {}, p)]

    async def _check(self, step: Step, tool: Tool) -> bool:
        stage = self._state.stage
        if not stage.alone and not is_redacted(step.args):
            return await super()._check(step, tool)
        if self._gate._check:
            stage.notes.append(f"Step {step.id} holds placeholders, so `check` was not asked again.")
        return self._verdict("check", self._twin(step)).get("verdict") != "refuse"

    async def _admit(self, step: Step, tool: Tool) -> None:
        script, twin = self._state.stage.script, self._twin(step)
        result = script.results.get(twin or "")
        if (
            result
            and result.error_code in ("rate_limited", "timeout", "store_unavailable")
            and not result.attempts
        ):
            raise _Refused(result.error_code, result.error or "", result.retry_after)
        if twin is None or twin not in script.started:
            self._state.record("not_recorded", step_id=step.id)
            raise _Refused("not_run", "The recording has no result for this call.")
        self._state.stage.twins[step.id] = twin

    async def _invoke(self, step: Step, tool: Tool) -> None:
        if tool.handler is never:
            result = self._state.stage.script.results[self._state.stage.twins[step.id]]
            tool = replace(tool, display=result.display, citations=result.citations)
        await super()._invoke(step, tool)

    async def _outcome(self, step: Step, tool: Tool) -> Outcome:
        script, twin = self._state.stage.script, self._state.stage.twins[step.id]
        result = script.results[twin]
        # A recorded tool has no masks, and any tool may echo a hidden field that it was passed.
        had_masks = "masks" in script.tools.get(tool.name, (tool, []))[1]
        judged = had_masks and tool.handler is not never and HIDDEN not in as_json(step.args)
        return Outcome(
            _unmasked(result.result) if judged else deepcopy(result.result),
            code=result.error_code,
            error=result.error,
            retry_after=result.retry_after,
            attempts=result.attempts,
            from_tool=result.success or script.steps[twin]["untrusted"],
        )


def _unmasked(value: Any) -> Any:
    """A copy with a stand-in for each hidden field, which shows unless a mask hides it again."""
    if isinstance(value, dict):
        return {key: "[no longer masked]" if v == HIDDEN else _unmasked(v) for key, v in value.items()}
    return list(map(_unmasked, value)) if isinstance(value, list) else value


class _Reply(Reply):
    """A placeholder's brackets are markdown to the link guard, so it reads each in the shape of a plain value."""

    _DISGUISED = re.compile(r"qz((?:[0-9a-f]{2})+)qz(?:(?:@qz)?\[?\.\]?com)?")
    _state: State
    _unwritten = ""

    @staticmethod
    def _disguise(text: Any, _: str = "") -> Any:
        def plain(match: re.Match[str]) -> str:
            return f"qz{match[0].encode().hex()}qz" + {"EMAIL": "@qz.com", "IP": ".com"}.get(match[1], "")

        return PLACEHOLDER.sub(plain, text) if isinstance(text, str) else text

    @staticmethod
    def _addresses(value: object) -> set[str]:
        return addresses(rewritten(value, _Reply._disguise))

    def known_links(self) -> set[str]:
        """`link_hosts` cannot judge a host that is a placeholder, so such a link stands if it did."""
        stood = self._addresses([end["reply"] for end in self._state.stage.script.all("turn_finished")])
        return super().known_links() | {a for a in stood if self._DISGUISED.match(a.split("://")[-1])}

    def write(self, text: str) -> None:
        self._unwritten += text

    def end_paragraph(self) -> str:
        text, self._unwritten = self._unwritten, ""
        super().write(self._disguise(text))
        return super().end_paragraph()

    def _send(self, text: str, last: bool = False) -> None:
        super()._send(self._DISGUISED.sub(lambda m: bytes.fromhex(m[1]).decode(errors="replace"), text), last)


class ReplayedTurn(Turn):
    _parts = (_Toolbox, _Calls, _Plans, _Steps, _Reply)
