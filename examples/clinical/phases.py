"""Three swapped phases, which leave the model one job: to pick a tool. Code confirms each value in it."""

import re
from collections import Counter
from copy import deepcopy

from toolaware import PlanStep, RouterDecision, ToolPlan
from toolaware.dto import InputNeeded
from toolaware.phases import LLMToolSelector

from .case import Case, ask_for
from .quantities import NUMBER, numbers
from .sofa import sofa_score

SOFA = sofa_score.name


class AlwaysTools:
    """No question is answered from the model's memory."""

    async def decide(self, turn, context):
        return RouterDecision(needs_tools=True, high_level_goal="Answer with a tool.")


class ConfirmedValuesOnly(LLMToolSelector):
    """A model may fill a gap with a normal value, or leave out what it did not understand. So code reads too."""

    async def select_tools(self, turn, context, decision):
        if turn.plans and not _can_be_corrected(turn):
            return ToolPlan()
        plan = await super().select_tools(turn, context, decision)
        said = " ".join([*(each.content for each in turn.history if each.role == "user"), turn.message])
        steps = [_as_typed(step, said) for step in plan.plan_steps if step.tool_id != SOFA]
        needs = [need for need in plan.inputs_needed if need.tool_id not in (SOFA, "")]
        earlier, case = _cases(turn)
        last = [each for each in (turn.history[-1].results if turn.history else ()) if each.tool_id == SOFA]
        is_understood = case != earlier and case.strays() <= earlier.strays()
        follows_a_score = last and not turn.plans
        if follows_a_score and is_understood:
            steps, needs = [], []  # a model takes "Creatinine is 320" for a question about a lab range
        answers = follows_a_score and not (steps or needs) and (is_understood or not last[0].success)
        if answers or any(each.tool_id == SOFA for each in (*plan.plan_steps, *plan.inputs_needed)):
            proposed = next((step.args for step in plan.plan_steps if step.tool_id == SOFA), {})
            questions = _disputed(case, proposed) | case.questions()
            why = " ".join([case.note, *case.readings.values()]).strip()
            steps.append(PlanStep(tool_id=SOFA, args=case.values, why=why))
            needs += [InputNeeded(tool_id=SOFA, arg=name, question=text) for name, text in questions.items()]
        return plan.model_copy(update={"plan_steps": steps, "inputs_needed": needs, "replan": False})


def _can_be_corrected(turn) -> bool:
    """Code writes the reply, so only a call of the last round that failed is worth another."""
    last = {step.id for step in turn.plans[-1].plan_steps}
    return any(item.correctable and item.step_id in last for item in turn.rounds)


def _cases(turn) -> tuple[Case, Case]:
    """The current patient's values: before this message, and with it."""
    case, said = Case(), ""
    for message in turn.history:
        tools = {each.tool_id for each in message.results}
        if message.role == "system":  # a summary stands for messages that can no longer be read
            case.unread.append("the start of this conversation")
        elif message.role == "user":
            said = message.content
        elif tools and SOFA not in tools:
            case.overhear(said)
        else:
            case.hear(said)
    now = deepcopy(case)
    now.hear(turn.message)
    return case, now


def _disputed(case: Case, proposed: dict) -> dict[str, str]:
    """Questions about a number that the model also took for a value which is still missing."""
    elsewhere = [proposed.get(name) for name in case.questions()]
    return {
        name: ask_for(name)
        for name, value in case.values.items()
        if value in elsewhere and proposed.get(name) == value
    }


def _as_typed(step: PlanStep, said: str) -> PlanStep:
    """The step less each number and unit that the user did not type. The turn then asks for them."""
    readings = map(numbers, re.findall(rf"(?<![\w.]){NUMBER}", said))
    typed = Counter(reading.pop() for reading in readings if len(reading) == 1)
    given = {name: n for name, value in step.args.items() if (n := _number(value)) is not None}
    unsaid = Counter(given.values()) - typed  # one typed number cannot fill two arguments
    args = {name: value for name, value in step.args.items() if given.get(name) not in unsaid}
    if "unit" in args and _spelling(str(args["unit"])) not in map(
        _spelling, re.findall(r"[^\W\d][\w/]*|%", said)
    ):
        del args["unit"]
    return step.model_copy(update={"args": args})


def _number(value) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _spelling(unit: str) -> str:
    return re.sub("[µμ]", "u", unit.strip().lower())


class Findings:
    """The reply is each tool's own sentence, so no model can turn "not in the table" into "safe"."""

    async def compose(self, turn, context, summary):
        for step in turn.trace.steps:
            if step.success:
                yield f"{step.result['finding']}\n"
            elif step.error_code in ("tool_error", "invalid_args"):
                yield f"{step.error}\n"
        for step in turn.plans[-1].plan_steps if turn.plans else ():
            if step.tool_id == SOFA and step.why:
                yield f"{step.why}\n"
        if not any(step.success for step in turn.trace.steps):
            yield "Nothing was checked. "
        yield "Not for clinical use."
