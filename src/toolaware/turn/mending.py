"""What a later round may do about an earlier one: mend a failure, or make a write again."""

from toolaware.tools.tool import Tool
from toolaware.trust.arguments import canonical
from toolaware.turn.journal import Journal, Step


def unmended(journal: Journal) -> list[Step]:
    """The steps that failed, less those in whose place a later round put another call of the same tool."""
    failed: list[Step] = []
    if all(step.succeeded for step in journal.steps):
        return failed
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


def equal_calls(journal: Journal, step: Step, tool: Tool) -> list[Step]:
    """The steps of earlier rounds that made this call, as they ran or before any edit."""
    earlier = [s for s in journal.steps if s.round < step.round and s.plan.tool_id == step.plan.tool_id]
    call = canonical(tool, step.args or {}) if earlier else None
    return [s for s in earlier if call in (canonical(tool, s.args or {}), canonical(tool, s.plan.args))]


def failed_writes(journal: Journal, step: Step) -> list[Step]:
    """The writes of earlier rounds that failed, and that none of those rounds mended."""
    if not (step.round and step.is_write):
        return []
    so_far = journal.model_copy(update={"plans": journal.plans[: step.round]})
    return [
        s for s in unmended(so_far) if s.is_write and s.error_code not in ("dependency_failed", "not_run")
    ]


def uncorrected(journal: Journal, step: Step, failed: list[Step]) -> Step | None:
    """One of these failed writes, unless this step mends it or follows one that does."""
    if any(other.mendable and other.plan.tool_id == step.plan.tool_id for other in failed):
        return None
    # A write runs only if all before it in its round succeeded.
    mends = {other.plan.tool_id for other in journal.before(step) if other.round == step.round}
    return next((other for other in failed if not (other.mendable and other.plan.tool_id in mends)), None)
