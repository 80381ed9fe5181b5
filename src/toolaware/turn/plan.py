"""A plan: prepared and judged once, taken into the turn, and its references filled in."""

import re
import textwrap
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from toolaware._support.json_values import cut, normalise
from toolaware.dto import InputNeeded, PlanStep, ToolPlan
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.turn import provenance
from toolaware.turn.effects import Effects, StepRefused
from toolaware.turn.journal import Journal, Step
from toolaware.turn.references import BadReference, Unfilled, compile_path, fill, references
from toolaware.turn.toolbox import Toolbox

MAX_PLANNED_STEPS = 200


class Plans:
    def __init__(self, journal: Journal, effects: Effects, toolbox: Toolbox) -> None:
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
        for number, step in enumerate(plan.plan_steps[:MAX_PLANNED_STEPS], len(journal.steps) + 1):
            args = normalise(step.args)[0]
            if tool := await self._toolbox.get(step.tool_id):
                args = tool.tidy(args)
            if earlier := next((s for s in open_steps if s.tool_id == step.tool_id), None):
                open_steps.remove(earlier)
                args = _carry_over(earlier.args, args, journal.inputs.message)
            steps.append(PlanStep(id=f"s{number}", tool_id=cut(step.tool_id, 300), args=args, why=step.why))
        return plan.model_copy(update={"plan_steps": steps})

    def _faults(self, step: PlanStep, tool: Tool, plan: ToolPlan) -> Iterator[Problem]:
        ids = [each.id for each in plan.plan_steps]
        known = sources(self._journal) | set(ids)
        for reference in references(step.args, known):
            if reference.source in ids[ids.index(step.id) :]:
                yield Problem(f"{reference} must refer to an earlier step")
            try:
                compile_path(reference)
            except BadReference as error:
                yield Problem(str(error))
        # A value that holds a reference is judged when it has been filled in.
        yield from (p for p in self._effects.plan_problems(step, tool) if not any(references(p.value, known)))

    async def accept(self, plan: ToolPlan) -> dict[str, str]:
        """Begin a round with this plan. Returns, by step id, why some steps must wait for the user."""
        reviewed, self._reviewed = self._reviewed, None
        plan = reviewed if reviewed and plan == reviewed else await self._prepare(plan)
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
        asking = [_with_question(need, await self._toolbox.get(need.tool_id)) for need in needs]
        self._journal.accept(
            plan.model_copy(update={"inputs_needed": asking}), provenance.exposure(self._journal)
        )
        return held


def sources(journal: Journal) -> set[str]:
    """What a reference can name."""
    return {*(s.id for s in journal.steps), *(f"prev.{r.step_id}" for r in journal.inputs.recalled.results)}


def sources_of(journal: Journal, step: Step) -> set[str]:
    """What this step's references name."""
    return {reference.source for reference in references(step.plan.args, sources(journal))}


def filled_args(journal: Journal, step: Step, tool: Tool) -> dict[str, Any]:
    """The step's arguments with each reference replaced. Raises `StepRefused`."""
    results = {f"prev.{result.step_id}": result for result in journal.inputs.recalled.results}
    results |= {other.id: other.outcome() for other in journal.before(step)}
    try:
        found = list(references(step.plan.args, sources(journal)))
        for reference in found:
            if reference.source not in results:
                raise BadReference(f"{reference} must refer to an earlier step")
            if not results[reference.source].success:
                raise Unfilled(f"There is nothing at {reference}: that step did not succeed.")
        args = fill(step.plan.args, {name: result.result for name, result in results.items()})
    except Unfilled as error:
        raise StepRefused("dependency_failed", str(error)) from None
    except BadReference as error:
        raise StepRefused("invalid_args", str(error)) from None
    return tool.tidy(deepcopy(args)) if found else args


def _with_question(need: InputNeeded, tool: Tool | None) -> InputNeeded:
    if need.question.strip():
        return need
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", need.arg).lower()
    question = f'What should "{words}" be for {need.tool_id}?' if words else "Could you give me more detail?"
    schema = tool.parameters["properties"].get(need.arg) if tool else None
    if isinstance(schema, dict) and (about := " ".join(str(schema.get("description", "")).split())):
        question += f" ({textwrap.shorten(about, 200, placeholder='…').rstrip('.')})"
    return need.model_copy(update={"question": question})


def _carry_over(known: dict[str, Any], given: dict[str, Any], message: str) -> dict[str, Any]:
    """A model that restates known text tends to reword it. That counts only if the user asked for a new word."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w{3,}|\d+", text.casefold()))

    def reworded(old: Any, new: Any) -> bool:
        is_prose = isinstance(old, str) and isinstance(new, str) and " " in old
        return is_prose and not (words(new) - words(old)) & words(message)

    return {**known, **{name: new for name, new in given.items() if not reworded(known.get(name), new)}}
