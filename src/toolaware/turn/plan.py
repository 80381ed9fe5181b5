"""A plan: prepared and judged once, taken into the turn, and its references filled in."""

import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.dto import ErrorCode, InputNeeded, Item, PlanStep, ToolPlan, ToolResult
from toolaware.dto.base import copied
from toolaware.notices.catalogue import Words
from toolaware.redaction.handles import is_marked
from toolaware.redaction.spans import placeholders_in
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.trust.fields import HANDLE_START, concealed
from toolaware.turn import provenance
from toolaware.turn.effects import Effects, StepRefused
from toolaware.turn.journal import Journal, Step
from toolaware.turn.lookups import SPECS
from toolaware.turn.references import (
    BadReference,
    Unfilled,
    compile_path,
    fill,
    references,
    strays,
    takes_a_cut_part,
)
from toolaware.turn.request_text import in_words
from toolaware.turn.toolbox import Toolbox
from toolaware.turn.transcript import calls_of

DENIED = "This tool does not exist, or may not be used here."
MAX_STEPS_PAST_LIMIT = 200  # they cannot run, and are kept only to be reported


class Plans:
    def __init__(
        self, journal: Journal, effects: Effects, toolbox: Toolbox, words: Words, max_steps: int
    ) -> None:
        self._words = words
        self._longest = max_steps + MAX_STEPS_PAST_LIMIT
        self._journal, self._effects, self._toolbox = journal, effects, toolbox

    async def review(self, plan: ToolPlan) -> tuple[ToolPlan, list[str]]:
        """A model's plan as it would run, and what the model could mend. A value that nobody gave is not that."""
        plan = await self._prepare(plan)
        found = []
        for step in plan.plan_steps:
            tool = await self._toolbox.get(step.tool_id)
            faults = self._faults(step, tool, plan) if tool else [Problem("there is no such tool")]
            found += [f"{step.id} ({step.tool_id}): {cut(f.message, 300)}" for f in faults if not f.missing]
        return plan, list(dict.fromkeys(found))

    async def _prepare(self, plan: ToolPlan) -> ToolPlan:
        """A copy with this turn's step ids and tidy arguments."""
        steps = []
        for number, step in enumerate(plan.plan_steps[: self._longest], len(self._journal.steps) + 1):
            args = normalise(step.args)[0]
            if tool := await self._toolbox.get(step.tool_id):
                args = tool.tidy(args)
            steps.append(PlanStep(id=f"s{number}", tool_id=cut(step.tool_id, 300), args=args, why=step.why))
        return plan.model_copy(update={"plan_steps": steps})

    def _items(self, plan: ToolPlan) -> list[Item]:
        """The round as the model wrote it. For a plan that code made or changed, the calls are made up."""
        proposal = self._journal.proposal
        written = proposal.items if proposal else []
        if not (
            proposal and (proposal.plan.plan_steps, proposal.plan.lookups) == (plan.plan_steps, plan.lookups)
        ):
            seed = self._journal.inputs.now, len(self._journal.transcript)
            written = [*(item for item in written if item.kind == "model"), *calls_of(plan, seed)]
        ids = (step.id for step in plan.plan_steps)
        return [
            item.but(step_id=next(ids, "")) if item.kind == "call" and item.name not in SPECS else item
            for item in written
        ]

    def _faults(self, step: PlanStep, tool: Tool, plan: ToolPlan) -> Iterator[Problem]:
        ids = [each.id for each in plan.plan_steps]
        known = sources(self._journal) | set(ids)
        yield from map(Problem, _stray_faults(self._journal, step.args, known))
        for reference in references(step.args, known):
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

    async def accept(self, plan: ToolPlan) -> dict[str, tuple[ErrorCode, str]]:
        """Begin a round with this plan. Returns, by step id, why some steps are not to run."""
        proposal = self._journal.proposal
        plan = copied(plan) if proposal and plan == proposal.plan else await self._prepare(plan)
        items = self._items(plan)
        tools = {step.id: await self._toolbox.get(step.tool_id) for step in plan.plan_steps}
        writes = {name for name, tool in tools.items() if tool and not tool.read_only}
        titles = {name: tool.title for name, tool in tools.items() if tool}
        if proposal and proposal.given_up and plan == proposal.plan:
            self._journal.accept(plan, [], writes, titles)
            return {step.id: self._why_given_up(step, tools[step.id], plan) for step in plan.plan_steps}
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
        asking = [_with_question(self._words, need, await self._toolbox.get(need.tool_id)) for need in needs]
        self._journal.accept(
            plan.model_copy(update={"inputs_needed": asking}),
            items,
            writes,
            titles,
        )
        return {step_id: ("not_run", why) for step_id, why in held.items()}

    def _why_given_up(self, step: PlanStep, tool: Tool | None, plan: ToolPlan) -> tuple[ErrorCode, str]:
        if tool is None:
            return "denied", DENIED
        if faults := [cut(fault.message, 300) for fault in self._faults(step, tool, plan)]:
            return "invalid_args", "; ".join(faults)
        return "not_run", "Another call of its round could not be used."


def sources(journal: Journal) -> set[str]:
    """What a reference can name."""
    return {*(s.id for s in journal.steps), *(f"prev.{r.step_id}" for r in journal.inputs.recalled.results)}


def sources_of(journal: Journal, step: Step, but: Collection[str] = ()) -> set[str]:
    """What this step's references name, outside the arguments in `but`."""
    args = [value for name, value in step.plan.args.items() if name not in but]
    return {reference.source for reference in references(args, sources(journal))}


def filled_args(journal: Journal, step: Step, tool: Tool) -> dict[str, Any]:
    """The step's arguments with each reference replaced. Raises `StepRefused`."""
    taken = {source for _, source in provenance.fields_taken(journal, step)}
    results = {
        n: r if n in taken else concealed(r) for n, r in provenance.within_reach(journal, step).items()
    }
    written = step.plan.args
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
        args = fill(written, {name: result.result for name, result in results.items()})
        if not tool.read_only:
            _refuse_truncated(written, results)
    except Unfilled as error:
        raise StepRefused("dependency_failed", str(error), mendable=True) from None
    except BadReference as error:
        raise StepRefused("invalid_args", str(error)) from None
    return tool.tidy(copied(args)) if found else args


def _refuse_truncated(args: Any, results: Mapping[str, ToolResult]) -> None:
    """A tool may state its cut beside the value, as `truncated`, which a reference to the value leaves behind."""
    found = [r for r in references(args, results) if r.path]  # a whole result carries its flag
    for reference in found:
        source = results[reference.source]
        offset = source.result.get("next_offset") if isinstance(source.result, dict) else None
        rest = source.tool_id, source.args | {"offset": offset}
        others = (results[r.source] for r in found if r.path == reference.path and r != reference)
        if any((other.tool_id, other.args) == rest for other in others):  # the next page goes with it
            continue
        if takes_a_cut_part(reference, source.result):
            raise BadReference(
                f"{reference} is not whole: the tool truncated its result. Ask it for less, or read on from "
                "next_offset if it gives one and refer to every part"
            )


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


def _stray_faults(journal: Journal, args: dict[str, Any], known: set[str]) -> Iterator[str]:
    """Braces that the user wrote or a tool gave are text, as in a template that is being edited."""
    if HANDLE_START in as_json(args):
        yield 'a handle is not the text that it stands for. Pass the field by reference, such as "{{s1.note}}"'
    for stray in strays(args, known):
        inputs = journal.inputs
        said = [inputs.message, *(m.content for m in inputs.history if m.role in ("user", "tool"))]
        read = [*(step.outcome() for step in journal.steps), *inputs.recalled.results]
        if as_json(stray)[1:-1] not in as_json([said, [result.result for result in read]]):
            names = ", ".join(sorted(known)[:20])
            yield f"{cut(stray, 100)} refers to no result. A reference is a value that names one of: {names}"
