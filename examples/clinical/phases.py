"""Three swapped phases, which leave the model one job: to pick a tool and copy the user's values into it."""

import re
from collections import Counter

from toolaware import RouterDecision
from toolaware.phases import LLMToolSelector

NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d*\.?\d+)")


class AlwaysTools:
    """No question is answered from the model's memory."""

    async def decide(self, turn, context):
        return RouterDecision(needs_tools=True, high_level_goal="Answer with a tool.")


class TypedNumbersOnly(LLMToolSelector):
    """A model may fill a gap with a normal value. Once that is dropped, the turn asks for the real one."""

    async def select_tools(self, turn, context, decision):
        plan = await super().select_tools(turn, context, decision)
        said = " ".join([*(each.content for each in turn.history if each.role == "user"), turn.message])
        typed = Counter(map(_number, NUMBER.findall(said)))
        steps = []
        for step in plan.plan_steps:
            numbers = {name: n for name, value in step.args.items() if (n := _number(value)) is not None}
            unsaid = Counter(numbers.values()) - typed  # one typed number cannot fill two arguments
            args = {name: value for name, value in step.args.items() if numbers.get(name) not in unsaid}
            steps.append(step.model_copy(update={"args": args}))
        return plan.model_copy(update={"plan_steps": steps})


def _number(value) -> float | None:
    try:
        return float(str(value).replace(",", ""))
    except ValueError:
        return None


class Findings:
    """The reply is each tool's own sentence, so no model can turn "not in the table" into "safe"."""

    async def compose(self, turn, context, summary):
        for step in turn.trace.steps:
            if step.success:
                yield f"{step.result['finding']}\n"
            elif step.error_code in ("tool_error", "invalid_args"):
                yield f"{step.error}\n"
        if not any(step.success for step in turn.trace.steps):
            yield "Nothing was checked. "
        yield "Not for clinical use."
