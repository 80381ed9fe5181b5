"""Judging a plan, and taking it into the turn."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from toolaware._support.json_values import cut, normalise
from toolaware.dto import InputNeeded, PlanStep, ToolPlan
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.turn import trust
from toolaware.turn.journal import Step
from toolaware.turn.references import BadReference, compile_path, references
from toolaware.turn.state import TurnState
from toolaware.turn.toolbox import Toolbox

MAX_PLANNED_STEPS = 200


class Plans:
    def __init__(self, state: TurnState, toolbox: Toolbox) -> None:
        self._state, self._toolbox = state, toolbox

    async def prepare(self, plan: ToolPlan) -> ToolPlan:
        """A copy with this turn's step ids, tidy arguments, and what the last turn already knew."""
        state = self._state
        open_steps = [] if state.journal.plans else list(state.inputs.recalled.open_steps)
        steps = []
        for number, step in enumerate(plan.plan_steps[:MAX_PLANNED_STEPS], len(state.journal.steps) + 1):
            args = normalise(step.args)[0]
            if tool := await self._toolbox.get(step.tool_id):
                args = tool.tidy(args)
            if earlier := next((s for s in open_steps if s.tool_id == step.tool_id), None):
                open_steps.remove(earlier)
                args = _carry_over(earlier.args, args, state.inputs.message)
            steps.append(PlanStep(id=f"s{number}", tool_id=cut(step.tool_id, 300), args=args, why=step.why))
        return plan.model_copy(update={"plan_steps": steps})

    async def problems(self, plan: ToolPlan) -> list[str]:
        """What a model could mend in a prepared plan. It is not asked to find a value that nobody gave."""
        found = []
        for step in plan.plan_steps:
            tool = await self._toolbox.get(step.tool_id)
            faults = self._faults(step, tool, plan) if tool else [Problem("there is no such tool")]
            found += [f"{step.id} ({step.tool_id}): {cut(f.message, 300)}" for f in faults if not f.missing]
        return found

    def _faults(self, step: PlanStep, tool: Tool, plan: ToolPlan) -> Iterator[Problem]:
        sources = self.sources(plan)
        for reference in references(step.args, sources):
            if not reference.source.startswith("prev.") and int(reference.source[1:]) >= int(step.id[1:]):
                yield Problem(f"{reference} must refer to an earlier step")
            try:
                compile_path(reference)
            except BadReference as error:
                yield Problem(str(error))
        # A value that holds a reference is judged when it has been filled in.
        problems = self._toolbox.problems(tool, step.args)
        yield from (p for p in problems if not any(references(p.value, sources)))

    def sources(self, plan: ToolPlan | None = None) -> set[str]:
        """What a reference can name."""
        journal = self._state.journal
        return {
            *(step.id for step in (*journal.steps, *(plan.plan_steps if plan else ()))),
            *(f"prev.{result.step_id}" for result in journal.inputs.recalled.results),
        }

    async def accept(self, plan: ToolPlan) -> tuple[ToolPlan, dict[str, str]]:
        """Make these the only steps that can run. Also returns, by step id, why some must wait for the user."""
        journal = self._state.journal
        plan = await self.prepare(plan)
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
        plan = plan.model_copy(update={"inputs_needed": asking})
        exposure = trust.exposure(journal)
        journal.steps += [
            Step(plan=step.model_copy(deep=True), round=len(journal.plans), exposure=exposure)
            for step in plan.plan_steps
        ]
        journal.plans.append(plan)
        return plan, held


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
