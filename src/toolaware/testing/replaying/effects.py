"""The effects of a replay: each answers from the recording, or from the host's code where that is safe."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, RootModel

from toolaware._support.json_values import as_json, cut
from toolaware.config import Config
from toolaware.dto import (
    ContextBundle,
    Document,
    PlanStep,
    RouterDecision,
    Source,
    ToolResult,
    TurnResult,
    outputs,
)
from toolaware.errors import ModelError, NotReplayable
from toolaware.guards import Allow, Ask, Deny
from toolaware.guards.screens import Screen
from toolaware.guards.verdicts import Verdict
from toolaware.llm.port import LLM, LLMRequest
from toolaware.llm.reading.parsing import Unreadable
from toolaware.testing.fake_llm import RecordedLLM
from toolaware.testing.replaying import links
from toolaware.testing.replaying.script import Script, attachments_of, is_redacted, never
from toolaware.tools.masks import HIDDEN
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.turn import output
from toolaware.turn.caches import Caches
from toolaware.turn.effects import Outcome, StepRefused, TextGuard, Timer
from toolaware.turn.journal import Journal, Step
from toolaware.turn.live import LiveEffects, is_as_declared
from toolaware.turn.plan import sources_of
from toolaware.turn.privacy import Privacy
from toolaware.turn.provenance import Origins
from toolaware.turn.recorder import Recorder

_VERDICTS = {"Allow": Allow, "Ask": Ask}


@dataclass
class Replaying:
    """What one replay goes by, and finds. `alone` means that there is no pipeline, so every verdict is recorded."""

    script: Script
    llm: LLM
    alone: bool
    searches: bool = False  # whether the registry can be searched as it was; else the recorded slices stand
    knows_agent: bool = False  # whether the pipeline would take the turn's agent by its id
    notes: list[str] = field(default_factory=list)
    # For each step that ran, whose outcome it was given.
    matches: dict[str, str] = field(default_factory=dict)
    unknown: set[str] = field(default_factory=set)  # tools of which only the name was recorded
    lacking: str | None = None  # why the replay cannot stand

    @property
    def recorded_llm(self) -> RecordedLLM | None:
        return self.llm if isinstance(self.llm, RecordedLLM) else None


class KeepsNothing:
    """A replay's `Keeper`. A conversation is saved nowhere, or fails to be as it did."""

    def __init__(self, script: Script) -> None:
        self._reads = script.all("result_read")
        self._waiting = [each for each in script.all("guard") if each["guard"] == "waits_elsewhere"]
        self._saves = not script.has_fault("conversation_not_saved")

    async def checkpoint(self) -> None: ...
    async def claim(self, step: Step) -> None: ...
    async def keep_summary(self, summary: str, messages: int) -> None: ...
    async def audit_late(self) -> None: ...

    async def whole_result(self, place: int, result: ToolResult) -> ToolResult | None:
        reads = (read for read in self._reads if (read["place"], read["step_id"]) == (place, result.step_id))
        return next((result.model_copy(update={"result": read["result"]}) for read in reads), None)

    async def waits_elsewhere(self, step: Step, tool: Tool) -> bool:
        return any(each["step_id"] == step.id for each in self._waiting)

    async def can_pause(self) -> bool:
        return True

    async def keep_exchange(self, result: TurnResult) -> bool:
        return self._saves


class RecordedEffects:
    has_deps = False

    def __init__(
        self, replaying: Replaying, config: Config, journal: Journal, recorder: Recorder, privacy: Privacy
    ) -> None:
        if asked := replaying.script.all("tool_asked"):
            raise NotReplayable(
                f"Step {asked[0]['step_id']} paused it for a sign-in or a question, and a replay cannot ask the user."
            )
        self._replaying, self._script, self._config = replaying, replaying.script, config
        self._journal, self._recorder, self._redact = journal, recorder, privacy.vault.redact
        self._host = LiveEffects(config, Caches(), journal, recorder, privacy, KeepsNothing(self._script))
        # A recorded model's timeouts are in the recording, and a busy machine must not add any.
        self.timer = Timer(3600.0) if replaying.recorded_llm else self._host.timer
        if replaying.recorded_llm:  # it is shown what the model that it stands for was
            fitted = next(iter(self._script.all("tools_callable")), {})
            replaying.recorded_llm.context_window = fitted.get("window")
            replaying.recorded_llm.prompt_set = fitted.get("prompt_set")
            sent = any("attachments" in data for data in self._script.all("model_request"))
            replaying.recorded_llm.reads_attachments = sent or not self._script.calls
        self.fetches_documents = bool(self._script.documents[1:]) or self._script.has_fault(
            "documents_failed"
        )

    def _fail_again(self, code: str) -> None:
        if self._script.has_fault(code, self._journal.stretch):
            raise RuntimeError("It failed in the recorded turn.")

    def _same(self, one: Any, other: Any) -> bool:
        return bool(self._redact(one) == self._redact(other))

    async def load_deps(self) -> None:
        self._fail_again("deps_failed")

    async def screen(self, screen: Screen, text: str) -> object:
        return await self._host.screen(screen, text)

    async def admit_turn(self) -> float | None:
        return self._script.verdict("rate_limit", None).get("retry_after")

    async def grants(self) -> tuple[str, ...]:
        """A replay has no `deps`, so grants that were read through them are the recorded ones."""
        self._fail_again("tools_unavailable")
        lookup = next(iter(self._script.all("tools_callable", stretch=self._journal.stretch)), {})
        has_function = self._config.gate and self._config.gate.has_grants
        return tuple(lookup["grants"]) if "grants" in lookup and has_function else await self._host.grants()

    async def is_switched_on(self, tool: Tool) -> bool:
        """As recorded, since a tool decides that by `deps`."""
        lookup = next(iter(self._script.all("tools_callable", stretch=self._journal.stretch)), {})
        return tool.name not in lookup.get("switched_off", ())

    async def search(self, query: str, k: int, among: Mapping[str, Tool]) -> list[Tool]:
        found = self._found(query)
        if self._replaying.searches or not found:
            return await self._host.search(query, k, among)
        return [among[name] for name in found if name in among][:k]

    def _found(self, query: str) -> list[str]:
        """The names that the recorded turn's search gave at this point."""
        script, phase = self._script, self._recorder.phase
        if phase is None:  # between rounds, for `find_tools`
            lookups = (each for each in script.all("tools_found") if self._same(each["query"], query))
            return [name for each in lookups for name in each["names"]]
        if phase == "broker":
            return [tool["name"] for tool in script.context.get("tool_registry_preview", [])]
        offers, seconds = script.all("tools_offered"), script.all("tools_offered", phase="runner")
        is_second = phase == "runner"  # only a cross-check searches then
        offers = [offer for offer in offers if (offer in seconds) == is_second] or offers
        found = offers[min(len(self._journal.plans), len(offers) - 1)]["tools"] if offers else []
        return [tool["name"] for tool in found]

    async def documents(self, context: ContextBundle, decision: RouterDecision) -> list[Document]:
        return self._script.documents[1]  # it fails again if it did

    def model(self, phase: str, pinned: str | LLM | None) -> LLM:
        return self._replaying.llm

    def before_model_call(self, request: LLMRequest) -> None:
        replaying, llm = self._replaying, self._replaying.recorded_llm
        if llm and llm.next_for(request) is None:
            self._recorder.record("not_recorded", phase=request.phase)
            raise ModelError("The recording has no reply for this call.", code="not_recorded")
        if request.attachments and not llm:
            replaying.lacking = (
                "A model would need its attachments, whose bytes no audit holds. Leave out llm=."
            )
            raise ModelError(replaying.lacking)
        if request.tools and replaying.unknown and not llm:
            replaying.lacking = (
                "It now needs tools, and their schemas were not recorded. Pass pipeline=, after "
                "`await pipeline.tools_for()` if it has sources."
            )
            raise ModelError(replaying.lacking)

    def costs(self, request: LLMRequest, llm: LLM) -> tuple[float, float]:
        if isinstance(llm, RecordedLLM):
            made = sum(call.phase == request.phase for call in llm.calls)
            guards = self._script.all("guard", phase=request.phase)
            if sums := [guard for guard in guards if guard["guard"] == "budget"][made:]:
                return sums[0]["spent_usd"], sums[0]["ahead_usd"]
        return self._host.costs(request, llm)

    def is_enabled(self, step: Step) -> bool:
        recorded = self._verdict("permission", step.id)
        taken_away = (recorded.get("tool_id"), recorded.get("verdict")) == (step.plan.tool_id, "refuse")
        return not (self._replaying.alone and taken_away)

    async def check(self, step: Step, tool: Tool) -> Verdict | None:
        needs_deps = tool.foreign and tool.foreign.may_object
        if not (self._replaying.alone or needs_deps or is_redacted(step.args)):
            return await self._host.check(step, tool)
        if self._config.gate and self._config.gate.check:
            cause = "has a tool that judges its own calls" if needs_deps else "holds placeholders"
            self._replaying.notes.append(f"Step {step.id} {cause}, so `check` was not asked again.")
        recorded = self._verdict("check", self._match(step))
        kind = Deny if recorded.get("verdict") == "refuse" else _VERDICTS.get(recorded.get("says", ""))
        role = {"by": recorded["by"]} if "by" in recorded else {}
        return kind(recorded.get("reason", ""), **role) if kind else None

    async def preview(self, step: Step, tool: Tool) -> object:
        """As recorded: a preview may look things up, and a replay touches nothing."""
        return self._shown(step).get("preview")

    def _shown(self, step: Step) -> dict[str, Any]:
        """The recorded request for approval of this call, if there was one."""
        asked = (shown for pause in self._script.all("turn_paused") for shown in pause["pending"])
        call = [step.plan.tool_id, step.args]
        return next((shown for shown in asked if self._same([shown["tool_id"], shown["args"]], call)), {})

    def _wants_approval(self, step: Step) -> bool:
        """Whether its tool, once called, asked for the approval that it does not have yet."""
        wanted = [data["step_id"] for data in self._script.all("tool_wants_approval")]
        return bool(wanted) and not step.is_settled and self._match(step) in wanted

    async def admit_step(self, step: Step, tool: Tool) -> None:
        if self._wants_approval(step):
            return
        match = self._match(step)
        result = self._script.results.get(match or "")
        if (
            result
            and result.error_code in ("rate_limited", "timeout", "store_unavailable", "declined")
            and not result.attempts
        ):
            raise StepRefused(result.error_code, result.error or "", result.retry_after)
        if match is None or match not in self._script.started:
            self._recorder.record("not_recorded", step_id=step.id)
            raise StepRefused("not_run", "The recording has no result for this call.")
        self._replaying.matches[step.id] = match

    async def call(self, step: Step, tool: Tool) -> tuple[Tool, Outcome]:
        if self._wants_approval(step):
            return tool, Outcome(wants_approval=True)
        script, match = self._script, self._replaying.matches[step.id]
        result, is_recorded = script.results[match], tool.handler is never
        # A recorded tool has no masks, and any tool may echo a hidden field that it was passed.
        had_masks = "masks" in script.tools.get(tool.name, (tool, []))[1]
        judged = had_masks and not is_recorded and HIDDEN not in as_json(step.args)
        outcome = Outcome(
            _unmasked(result.result) if judged else deepcopy(result.result),
            code=result.error_code,
            error=result.error,
            retry_after=result.retry_after,
            attempts=result.attempts,
            from_tool=result.success or script.steps[match]["untrusted"] or script.steps[match]["mendable"],
            mendable=script.steps[match]["mendable"],
            attachments=attachments_of(script.steps[match]),
        )
        recorded = script.steps[match].get("fits")  # a placeholder may not fit where its value did
        outcome.fits = is_as_declared(tool, outcome) if recorded is None else recorded
        return replace(
            tool, display=result.display, citations=result.citations
        ) if is_recorded else tool, outcome

    def plan_problems(self, step: PlanStep, tool: Tool) -> list[Problem]:
        llm, lead = self._replaying.recorded_llm, f"{step.id} ({step.tool_id}): "
        recorded = [
            p.removeprefix(lead)
            for p in (llm.last.problems if llm and llm.last else [])
            if p.startswith(lead)
        ]
        found = _plain_problems(tool, step.args)
        if self._replaying.alone and llm:
            return [*(problem for problem in found if problem.missing), *map(Problem, recorded)]
        return found + [Problem(problem) for problem in recorded if _is_about_redacted(step.args, problem)]

    def fill(self, step: Step, tool: Tool) -> dict[str, Any]:
        """A path may lead elsewhere in a redacted result. While all is as recorded, so is what it led to."""
        journal = self._journal
        args: dict[str, Any] = self._script.unedited.get(step.id, {}).get("args", step.plan.args)
        earlier = [*(other.outcome(fields=True) for other in journal.steps), *journal.inputs.recalled.results]
        was_filled = sources_of(journal, step) and not self._same(args, step.plan.args)
        if was_filled and is_redacted([result.result for result in earlier]) and self._is_as_recorded(step):
            return deepcopy(args)
        return self._host.fill(step, tool)

    def secrets_to_approve(self, step: Step, tool: Tool) -> list[str]:
        recorded = self._verdict("secrets", self._match(step))
        if recorded.get("verdict") == "refuse":
            raise StepRefused("invalid_args", recorded["reason"])
        return list(recorded.get("secrets_from", ()))

    async def origins(self, step: Step, tool: Tool, tools: Mapping[str, Tool]) -> Origins:
        """A placeholder hides an address or a word, and a record in part hides where one stood."""
        found = await self._host.origins(step, tool, tools)
        recorded = self._verdict("approval", self._match(step))
        if not (recorded and (self._script.is_partial or is_redacted(step.args))):
            return found
        read = tuple(Source(**each) for each in recorded.get("sources", ()) if "argument" not in each)
        asked = recorded.get("cause") in ("data_out", "untrusted")
        return Origins(read or found.read, found.holds_address or asked, recorded.get("cause") == "data_out")

    def step_problems(self, step: Step, tool: Tool) -> list[str]:
        recorded, args = self._verdict("arguments", self._match(step)), step.args or {}
        problems: list[str] = recorded.get("problems", [])
        if recorded and self._replaying.alone:
            return problems
        found = [cut(problem.message, 300) for problem in _plain_problems(tool, args)]
        return found + [problem for problem in problems if _is_about_redacted(args, problem)]

    def secret_args(self, step: Step) -> list[str]:
        """Here personal data is a placeholder too, but the user saw it."""
        guessed = [name for name, value in (step.args or {}).items() if "[SECRET_" in as_json(value)]
        return list(self._shown(step).get("secret_args", guessed))

    def typed(self, value: Any) -> BaseModel:
        """A class cannot judge a placeholder, and may not be loaded: then the recorded verdict stands."""
        llm, asked = self._replaying.recorded_llm, self._script.inputs.output
        model = outputs.loaded(asked.name) if asked else None
        if model and not is_redacted(value):
            return output.validated(model, value)
        if llm and llm.last and llm.last.problems:
            raise Unreadable("; ".join(llm.last.problems))
        with suppress(Unreadable):
            if model:
                return output.validated(model, value)
        self._replaying.notes.append(
            "The answer is redacted, or its class is not loaded, so it was not validated."
        )
        return model.model_construct(**value) if model and isinstance(value, dict) else RootModel[Any](value)

    def addresses(self, value: object) -> set[str]:
        return links.addresses_in(value)

    def link_guard(self, seen: Callable[[], set[str]], follows: bool) -> TextGuard:
        """`link_hosts` cannot judge a host that is a placeholder, so such a link stands if it did.

        So does any, where the record leaves out text in which it may have been seen.
        """
        replies = [end["reply"] for end in self._script.all("turn_finished")]
        stood = links.linked(replies) if self._script.is_partial else links.with_redacted_host(replies)
        return links.PlaceholderGuard(self._host.link_guard(lambda: seen() | stood, follows))

    def _verdict(self, guard: str, step_id: str | None) -> dict[str, Any]:
        return self._script.verdict(guard, step_id, self._journal.stretch) if step_id else {}

    def _is_as_recorded(self, step: Step) -> bool:
        """Whether the plan up to this step, and all that the step refers to, are the recorded ones."""
        script, so_far = self._script, [*self._journal.before(step), step]
        read = {
            other.id: other.outcome(fields=True)
            for other in so_far
            if other.id in sources_of(self._journal, step)
        }
        return self._same([dict(other.plan) for other in so_far], script.planned[: len(so_far)]) and all(
            now.success and name in script.results and self._same(now.result, script.results[name].result)
            for name, now in read.items()
        )

    def _match(self, step: Step) -> str | None:
        """The recorded step that made this call. No recorded outcome serves two steps."""
        made, taken = self._script.made, self._replaying.matches.values()
        if step.id not in taken and self._is_as_recorded(step):
            return step.id
        call = [step.plan.tool_id, step.args]
        free = sorted(made.keys() - taken, key=lambda name: (name != step.id, name))
        return next((n for n in free if self._same([made[n]["tool_id"], made[n]["args"]], call)), None)


def _plain_problems(tool: Tool, args: dict[str, Any]) -> list[Problem]:
    """Nobody can judge a placeholder, so only the other arguments are."""

    def plain(problems: list[Problem]) -> list[Problem]:
        return [problem for problem in problems if not _is_about_redacted(args, problem.message)]

    return plain(tool.problems(args)) or plain(tool.signature_problems(args))


def _is_about_redacted(args: dict[str, Any], problem: str) -> bool:
    names = [name for name, value in args.items() if is_redacted(value)]
    starts = tuple(name + sign for name in names for sign in ".:")
    return problem.startswith(starts) or (bool(names) and is_redacted(problem))


def _unmasked(value: Any) -> Any:
    """A copy with a stand-in for each hidden field, which shows unless a mask hides it again."""
    if isinstance(value, dict):
        return {key: "[no longer masked]" if v == HIDDEN else _unmasked(v) for key, v in value.items()}
    return list(map(_unmasked, value)) if isinstance(value, list) else value
