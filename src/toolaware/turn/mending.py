"""Which failures another round may mend, and which it has."""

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
        replaced: dict[str, str] = {}
        for old, new in sorted(pairs, key=lambda pair: -_agreement(*pair)):
            if old.id not in replaced and new.id not in replaced.values():
                replaced[old.id] = new.id
        if number in journal.recovery_rounds and not replaced and all(step.succeeded for step in done):
            # The planner was asked about the failure, and got round it by reading something else.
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


def worth_a_round(journal: Journal) -> list[Step]:
    """The last round's failures that a planner could mend. One that only failed as before is not among them."""
    last = len(journal.plans) - 1
    calls = [(s.plan.tool_id, s.outcome().args, s.error_code) for s in journal.steps if s.round < last]
    return [
        step
        for step in journal.steps
        if step.round == last
        and step.mendable
        and (step.plan.tool_id, step.outcome().args, step.error_code) not in calls
    ]


def failed_write_before(journal: Journal, step: Step) -> Step | None:
    """A write of an earlier round that failed, unless this one mends it or follows one that does.

    Raises `StepRefused` if this is a second try at one that must not have any.
    """
    so_far = journal.model_copy(update={"plans": journal.plans[: step.round]})
    never_tried = ("dependency_failed", "not_run")
    failed = (
        [s for s in unmended(so_far) if s.is_write and s.error_code not in never_tried] if step.round else []
    )
    is_unasked = any(number <= step.round for number in journal.recovery_rounds)
    for other in failed:
        if other.plan.tool_id == step.plan.tool_id and not other.mendable and (other.wrote or is_unasked):
            raise StepRefused("dependency_failed", f"After step {other.id}, this tool is not tried again.")
    if any(other.mendable and other.plan.tool_id == step.plan.tool_id for other in failed):
        return None
    # A write runs only if all before it in its round succeeded.
    mends = {other.plan.tool_id for other in journal.before(step) if other.round == step.round}
    return next((other for other in failed if not (other.mendable and other.plan.tool_id in mends)), None)
