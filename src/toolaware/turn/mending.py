"""What a later round may do about an earlier one: mend a failure, or make a write again."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from toolaware._support.json_schema import target
from toolaware._support.json_values import MAX_DEPTH
from toolaware.tools.tool import Tool
from toolaware.turn.effects import StepRefused
from toolaware.turn.journal import Journal, Step


def unmended(journal: Journal) -> list[Step]:
    """The steps that failed, less those in whose place a later round put another call of the same tool."""
    failed: list[Step] = []
    for number in range(len(journal.plans)):
        done = [step for step in journal.steps if step.round == number and step.state == "done"]
        mendable = [step for step in failed if step.mendable or step.error_code == "dependency_failed"]
        # To repeat a call that had worked mends nothing.
        worked = [_call(step) for step in journal.steps if step.round < number and step.succeeded]
        fresh = [step for step in done if _call(step) not in worked]
        pairs = [(old, new) for old in mendable for new in fresh if _may_replace(old, new)]
        pairs += [(old, new) for old in failed for new in fresh if new.succeeded and _call(old) == _call(new)]
        replaced: dict[str, str] = {}
        for old, new in sorted(pairs, key=lambda pair: -_agreement(*pair)):
            if old.id not in replaced and new.id not in replaced.values():
                replaced[old.id] = new.id
        is_an_answer = number > 0 and not journal.plans[number - 1].replan  # and was not foreseen
        if is_an_answer and not replaced and all(step.succeeded for step in done):
            # The planner was shown the failure, and got round it by reading something else.
            reads = (step for step in mendable if step.mendable and not step.is_write)
            others = (step for step in fresh if not step.is_write)
            replaced = {old.id: new.id for old, new in zip(reads, others, strict=False)}
        failed = [step for step in failed if step.id not in replaced] + [s for s in done if not s.succeeded]
    return failed if journal.plans else [step for step in journal.steps if step.error_code]


def _call(step: Step) -> tuple[str, object]:
    return step.plan.tool_id, step.outcome().args


def _may_replace(old: Step, new: Step) -> bool:
    return old.plan.tool_id == new.plan.tool_id and (new.succeeded or new.mendable)


def _agreement(old: Step, new: Step) -> int:
    known = old.outcome().args
    return sum(known.get(name) == value for name, value in new.outcome().args.items())


def is_worth_a_round(journal: Journal, step: Step) -> bool:
    """Whether another call could mend it, and it has not failed just so before. So is a sign-in that brought tools."""
    if step.succeeded:
        return bool(step.asked and step.asked.stands_in)
    earlier = (other for other in journal.steps if other.round < step.round)
    return step.mendable and all((_call(o), o.error_code) != (_call(step), step.error_code) for o in earlier)


def repeated_write(journal: Journal, step: Step, tool: Tool) -> Step | None:
    """An equal write that began in an earlier round. Raises `StepRefused` if one was declined, or still waits."""
    call, equal = canonical(tool, step.args or {}), []
    for other in journal.steps:
        if other.round < step.round and other.plan.tool_id == step.plan.tool_id:
            forms = (other.args or {}, other.plan.args)  # as it ran, and before any edit
            equal += [other] if call in (canonical(tool, args) for args in forms) else []
    for other in equal:
        if other.error_code == "declined" or other.was_turned_down:
            raise StepRefused(
                "declined", f"The user declined this call as step {other.id}. Do not make it again."
            )
        if other.state == "awaiting":
            raise StepRefused("not_run", f"This call already waits for approval, as step {other.id}.")
    return next((other for other in equal if other.wrote), None)


def canonical(tool: Tool, args: dict[str, Any]) -> Any:
    """Equal for calls that the tool cannot tell apart: a default may be left out, but `true` is not 1."""

    def typed(value: Any, schema: Any, depth: int = MAX_DEPTH) -> Any:
        forms = list(_forms(schema, tool.parameters)) if depth > 0 else []  # a default may be of its own type
        if isinstance(value, dict):
            parts = {name: part for form in forms for name, part in form.get("properties", {}).items()}
            defaults = {
                n: part["default"]
                for n, part in parts.items()
                if isinstance(part, dict) and "default" in part
            }
            others = {"anyOf": [form.get("additionalProperties") for form in forms]}
            return {
                name: typed(item, parts.get(name, others), depth - 1)
                for name, item in (defaults | value).items()
            }
        if isinstance(value, list):
            return [
                typed(item, {"anyOf": [form.get("items") for form in forms]}, depth - 1) for item in value
            ]
        return isinstance(value, bool), value

    return typed(args, tool.parameters)


def _forms(schema: Any, root: Any, depth: int = 8) -> Iterator[Mapping[str, Any]]:
    """A schema, and those that it refers to or is made of."""
    if not (depth and isinstance(schema, Mapping)):
        return
    yield schema
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    with suppress(LookupError):
        parts.append(target(root, schema["$ref"]))
    for part in parts:
        yield from _forms(part, root, depth - 1)


def failed_write_before(journal: Journal, step: Step) -> Step | None:
    """A write of an earlier round that failed, unless this one mends it or follows one that does.

    Raises `StepRefused` if this is a second try at one that began, and failed other than by a plain `ToolError`.
    """
    if not step.round:
        return None
    so_far = journal.model_copy(update={"plans": journal.plans[: step.round]})
    failed = [
        s for s in unmended(so_far) if s.is_write and s.error_code not in ("dependency_failed", "not_run")
    ]
    for other in failed:
        if other.plan.tool_id == step.plan.tool_id and other.wrote and not other.mendable:
            raise StepRefused("dependency_failed", f"After step {other.id}, this tool is not tried again.")
    if any(other.mendable and other.plan.tool_id == step.plan.tool_id for other in failed):
        return None
    # A write runs only if all before it in its round succeeded.
    mends = {other.plan.tool_id for other in journal.before(step) if other.round == step.round}
    return next((other for other in failed if not (other.mendable and other.plan.tool_id in mends)), None)
