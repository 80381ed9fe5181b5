"""A plan: prepared and judged once, taken into the turn, and its references filled in."""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import InputNeeded, PlanStep, ToolPlan, ToolResult
from toolaware.notices.catalogue import Words
from toolaware.redaction.handles import is_marked
from toolaware.redaction.spans import placeholders_in
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.turn import provenance
from toolaware.turn.approval_text import in_words
from toolaware.turn.effects import Effects, StepRefused
from toolaware.turn.journal import Journal, Step
from toolaware.turn.references import (
    BadReference,
    Unfilled,
    compile_path,
    fill,
    holds_reference,
    references,
    strays,
)
from toolaware.turn.toolbox import Toolbox

MAX_STEPS_PAST_LIMIT = 200  # they cannot run, and are kept only to be reported

_MAY_BE_CUT = ("content", "body", "stdout", "stderr", "rows", "entries", "matches")


class Plans:
    def __init__(
        self, journal: Journal, effects: Effects, toolbox: Toolbox, words: Words, max_steps: int
    ) -> None:
        self._words = words
        self._longest = max_steps + MAX_STEPS_PAST_LIMIT
        self._journal, self._effects, self._toolbox = journal, effects, toolbox
        self._reviewed: ToolPlan | None = None

    async def review(self, plan: ToolPlan) -> tuple[ToolPlan, list[str]]:
        """A model's plan as it would run, and what the model could mend. A value that nobody gave is not that."""
        self._reviewed = plan = await self._prepare(plan)
        found = []
        for step in plan.plan_steps:
            tool = await self._toolbox.get(step.tool_id)
            faults = self._faults(step, tool, plan) if tool else [Problem("there is no such tool")]
            found += [f"{step.id} ({step.tool_id}): {cut(f.message, 300)}" for f in faults if not f.missing]
        return plan.model_copy(deep=True), list(dict.fromkeys(found))

    async def _prepare(self, plan: ToolPlan) -> ToolPlan:
        """A copy with this turn's step ids, tidy arguments, and what the last turn already knew."""
        journal = self._journal
        open_steps = [] if journal.plans else list(journal.inputs.recalled.open_steps)
        steps = []
        for number, step in enumerate(plan.plan_steps[: self._longest], len(journal.steps) + 1):
            given = args = normalise(step.args)[0]
            if tool := await self._toolbox.get(step.tool_id):
                args = tool.tidy(given)
            if waiting := [s for s in open_steps if s.tool_id == step.tool_id]:
                open_steps.remove(earlier := max(waiting, key=lambda s: _agreement(s.args, given | args)))
                # A null takes a value back, unless the tool cannot do without one.
                required = tool.parameters.get("required", ()) if tool else ()
                carried = {n: v for n, v in earlier.args.items() if n not in given or n in required}
                # A reference may have filled one with text. Braces in it stay text only while it is unchanged.
                plain = {n: v for n, v in carried.items() if "{{" not in as_json(v)}
                args = carried | (tool.tidy(plain | args) if tool else args)
            steps.append(PlanStep(id=f"s{number}", tool_id=cut(step.tool_id, 300), args=args, why=step.why))
        return plan.model_copy(update={"plan_steps": steps})

    def _faults(self, step: PlanStep, tool: Tool, plan: ToolPlan) -> Iterator[Problem]:
        ids = [each.id for each in plan.plan_steps]
        known = sources(self._journal) | set(ids)
        written = _as_planned(self._journal, step)
        yield from map(Problem, _stray_faults(self._journal, written, known))
        for reference in references(written, known):
            if reference.source in ids[ids.index(step.id) :]:
                yield Problem(f"{reference} must refer to an earlier step")
            try:
                compile_path(reference)
            except BadReference as error:
                yield Problem(str(error))
        for problem in self._effects.plan_problems(step, tool):
            # A value that holds a reference or a secret's handle is judged when it has been filled in.
            if not any(references(problem.value, known)) and not any(
                map(is_marked, placeholders_in(problem.value))
            ):
                yield problem

    async def accept(self, plan: ToolPlan) -> dict[str, str]:
        """Begin a round with this plan. Returns, by step id, why some steps must wait for the user."""
        reviewed, self._reviewed = self._reviewed, None
        plan = reviewed if reviewed and plan == reviewed else await self._prepare(plan)
        if self._journal.is_recovering and _only_repeats(self._journal, plan):
            plan = ToolPlan()
        tools = {step.id: await self._toolbox.get(step.tool_id) for step in plan.plan_steps}
        needs = [n for n in plan.inputs_needed if not n.tool_id or await self._toolbox.get(n.tool_id)]
        incomplete = set()
        for need in needs:  # a value that the model both gave and asks for is a guess
            same = [step for step in plan.plan_steps if step.tool_id == need.tool_id]
            for step in [step for step in same if need.arg not in step.args] or same:
                incomplete.add(step.id)
                step.args.pop(need.arg, None)
        for step in plan.plan_steps:
            tool = tools[step.id]
            lacks = tool and any(name not in step.args for name in tool.parameters.get("required", ()))
            faults = list(self._faults(step, tool, plan)) if tool and lacks else []
            if faults and all(fault.missing for fault in faults):
                incomplete.add(step.id)
                asked = {need.arg for need in needs if need.tool_id == step.tool_id}
                missing = (fault.missing or "" for fault in faults if fault.missing not in asked)
                needs += [InputNeeded(tool_id=step.tool_id, arg=arg) for arg in missing]
        held: dict[str, str] = {}
        for step in plan.plan_steps if needs else ():
            tool = tools[step.id]
            if step.id in incomplete:
                held[step.id] = "It needs a value from the user."
            elif tool and (not tool.read_only or any(references(step.args, held))):
                held[step.id] = "It waits until the user has answered."
        writes = {name for name, tool in tools.items() if tool and not tool.read_only}
        titles = {name: tool.title for name, tool in tools.items() if tool}
        asking = [_with_question(self._words, need, await self._toolbox.get(need.tool_id)) for need in needs]
        self._journal.accept(
            plan.model_copy(update={"inputs_needed": asking}),
            provenance.exposure(self._journal),
            writes,
            titles,
        )
        return held


def sources(journal: Journal) -> set[str]:
    """What a reference can name."""
    return {*(s.id for s in journal.steps), *(f"prev.{r.step_id}" for r in journal.inputs.recalled.results)}


def sources_of(journal: Journal, step: Step, but: Collection[str] = ()) -> set[str]:
    """What this step's references name, outside the arguments in `but`."""
    args = [value for name, value in _as_planned(journal, step.plan).items() if name not in but]
    return {reference.source for reference in references(args, sources(journal))}


def filled_args(journal: Journal, step: Step, tool: Tool) -> dict[str, Any]:
    """The step's arguments with each reference replaced. Raises `StepRefused`."""
    results = {f"prev.{result.step_id}": result for result in journal.inputs.recalled.results}
    results |= {other.id: other.outcome() for other in journal.before(step)}
    written = _as_planned(journal, step.plan)
    try:
        for fault in _stray_faults(journal, written, sources(journal)):
            raise BadReference(fault)
        found = list(references(written, sources(journal)))
        for reference in found:
            if reference.source not in results:
                raise BadReference(f"{reference} must refer to an earlier step")
            if not results[reference.source].success:
                raise StepRefused(
                    "dependency_failed", f"There is nothing at {reference}: that step did not succeed."
                )
        args = step.plan.args | fill(written, {name: result.result for name, result in results.items()})
        if not tool.read_only:
            _refuse_truncated(written, results)
    except Unfilled as error:
        raise StepRefused("dependency_failed", str(error), mendable=True) from None
    except BadReference as error:
        raise StepRefused("invalid_args", str(error)) from None
    return tool.tidy(deepcopy(args)) if found else args


def _refuse_truncated(args: Any, results: Mapping[str, ToolResult]) -> None:
    """A tool may state its cut beside the value, as `truncated`, which a reference to the value leaves behind."""
    found = [r for r in references(args, results) if r.path]  # a whole result carries its flag
    for reference in found:
        source = results[reference.source]
        if not (isinstance(result := source.result, dict) and result.get("truncated") is True):
            continue
        rest = source.tool_id, source.args | {"offset": result.get("next_offset")}
        others = (results[r.source] for r in found if r.path == reference.path and r != reference)
        if any((other.tool_id, other.args) == rest for other in others):  # the next page goes with it
            continue
        # It depends on the cut if it would give something else, had the tool returned more.
        longer = {
            k: v * 2 if k in _MAY_BE_CUT and isinstance(v, str | list) else v for k, v in result.items()
        }
        value, then = map(compile_path(reference), (result, longer))
        if value != then or str(value).endswith("…"):
            raise BadReference(
                f"{reference} is not whole: the tool truncated its result. Ask it for less, or read on from "
                "next_offset if it gives one and refer to every part"
            )


def waiting_step(journal: Journal, step: Step) -> PlanStep:
    """A step that waits for the next message, with the values that its references have now."""
    written = step.plan.model_copy(update={"args": _as_planned(journal, step.plan)})
    known = with_values(written, [s.outcome() for s in journal.steps], journal.inputs.recalled.results)
    carried = {name: value for name, value in step.plan.args.items() if name not in written.args}
    return PlanStep(tool_id=step.plan.tool_id, args=carried | known.args)


def with_values(step: PlanStep, own: Sequence[ToolResult], previous: Sequence[ToolResult]) -> PlanStep:
    """`step` with its references filled in, less the arguments for which there is nothing yet."""
    results = {r.step_id: r for r in own} | {f"prev.{r.step_id}": r for r in previous}
    values = {name: r.result for name, r in results.items() if r.success}
    args: dict[str, Any] = {}
    for name, value in step.args.items():
        with suppress(Unfilled, BadReference):
            if not any(map(holds_reference, strays(value, values))):
                filled = fill({name: value}, values)
                _refuse_truncated(value, results)
                args |= filled
    return PlanStep(tool_id=step.tool_id, args=args)


def _with_question(words: Words, need: InputNeeded, tool: Tool | None) -> InputNeeded:
    if need.question.strip():
        return need
    schema = tool.parameters["properties"].get(need.arg) if tool else None
    about = (
        " ".join(str(schema.get("description", "")).split()).rstrip(".") if isinstance(schema, dict) else ""
    )
    about = textwrap.shorten(about, 200, placeholder="…")
    field = (tool and tool.label(need.arg)) or about or in_words(need.arg)
    name = tool.title if tool and tool.title else need.tool_id
    question = words.say("question.field", field=field, tool=name) if field else words.say("question.more")
    question += f" ({about})" if about and about != field else ""
    return need.model_copy(update={"question": question})


def _only_repeats(journal: Journal, plan: ToolPlan) -> bool:
    """Whether a planner took no notice of the results: it has no new call, and wants one again that worked."""
    earlier = [
        [s for s in journal.steps if (s.plan.tool_id, s.plan.args) == (new.tool_id, new.args)]
        for new in plan.plan_steps
    ]
    return all(earlier) and any(step.succeeded for same in earlier for step in same) and not plan.lookups


def _agreement(known: dict[str, Any], given: dict[str, Any]) -> int:
    """How surely a call completes this one of several that waited."""
    return sum(1 if known[name] == value else -1 for name, value in given.items() if name in known)


def _as_planned(journal: Journal, step: PlanStep) -> dict[str, Any]:
    """The arguments that can hold a reference. One that was carried over is a value, whatever braces it has."""
    recalled = journal.inputs.recalled
    carried = [s.args for s in recalled.open_steps if recalled.filled and s.tool_id == step.tool_id]
    return {n: value for n, value in step.args.items() if not any(n in c and c[n] == value for c in carried)}


def _stray_faults(journal: Journal, args: dict[str, Any], known: set[str]) -> Iterator[str]:
    """Braces that the user wrote or a tool gave are text, as in a template that is being edited."""
    for stray in strays(args, known):
        inputs = journal.inputs
        said = [inputs.message, *(m.content for m in inputs.history if m.role in ("user", "tool"))]
        read = [*(step.outcome() for step in journal.steps), *inputs.recalled.results]
        if as_json(stray)[1:-1] not in as_json([said, [result.result for result in read]]):
            names = ", ".join(sorted(known)[:20])
            yield f"{cut(stray, 100)} refers to no result. A reference is a value that names one of: {names}"
