"""Putting a step to the rule, and pausing it with all that a person is to be shown."""

import asyncio
from collections.abc import Iterable
from typing import Any, cast

from toolaware._support.json_values import cut, normalise
from toolaware.dto import ErrorCode, Source
from toolaware.guards import Allow, Ask, Deny, PermissionGate
from toolaware.guards.verdicts import Verdict
from toolaware.tools.tool import Tool
from toolaware.trust import rule
from toolaware.trust.rule import Facts
from toolaware.turn import mending, provenance
from toolaware.turn.cross_check import CrossCheck
from toolaware.turn.effects import Effects, Keeper, StepRefused
from toolaware.turn.journal import Journal, Step, Wait
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.request_text import labels_of
from toolaware.turn.toolbox import Toolbox

PREVIEW_SECONDS = 5.0
MAX_PREVIEW_CHARS = 10_000


class Approvals:
    def __init__(
        self,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        effects: Effects,
        keeper: Keeper,
        toolbox: Toolbox,
        cross_check: CrossCheck,
    ) -> None:
        self._journal, self._recorder, self._privacy = journal, recorder, privacy
        self._keeper = keeper
        self._effects, self._toolbox, self._cross_check = effects, toolbox, cross_check

    async def pauses(self, gate: PermissionGate, step: Step, tool: Tool, vetted: Facts) -> bool:
        """Pause the step if it needs an approval that it does not have. Raises `StepRefused`."""
        verdict = await self.judge(gate, step, tool, vetted)
        if isinstance(verdict, Deny):
            raise StepRefused(cast(ErrorCode, verdict.cause), verdict.reason)
        if isinstance(verdict, Allow) and verdict.cause:
            self._recorder.record("guard", guard=verdict.cause, verdict="allow", **step.ids)
        if not isinstance(verdict, Ask):
            self._recorder.record("guard", guard="approval", verdict="allow", **step.ids)
            return False
        why: dict[str, Any] = {"reason": verdict.reason, "cause": verdict.cause}
        is_given = step.cleared_by == verdict.by if verdict.by else step.approved
        why |= {"verdict": "approved" if is_given else "pause"} | ({"by": verdict.by} if verdict.by else {})
        sources = [source.model_dump(exclude_none=True) for source in verdict.sources]
        self._recorder.record("guard", guard="approval", **why, sources=sources, **step.ids)
        if not is_given:
            wait = Wait(
                verdict.cause,
                verdict.reason,
                list(vetted.secrets_from),
                await self._preview(step, tool),
                labels_of(tool, step.args or {}),
                list(verdict.sources),
                vetted.checked.reason if isinstance(vetted.checked, Ask) else "",
                verdict.by,
            )
            self._journal.pause(step, wait)
        return not is_given

    async def judge(self, gate: PermissionGate, step: Step, tool: Tool, vetted: Facts) -> Verdict:
        """The rule's verdict. A second planner is asked only if its agreement would change that."""
        facts = await self.facts(step, tool, vetted)
        needs_a_role = isinstance(vetted.checked, Ask) and vetted.checked.by and not step.cleared_by
        if needs_a_role and await self._keeper.waits_elsewhere(step, tool):
            facts = facts._replace(waits_as="an earlier request")
        verdict = rule.judge(tool, facts, gate)
        if not (gate.cross_check and isinstance(verdict, Ask)) or step.approved:
            return verdict
        if_agreed = rule.judge(tool, facts._replace(is_planned_twice=True), gate)
        is_changed = isinstance(if_agreed, Allow) or (
            isinstance(if_agreed, Ask) and if_agreed.by != verdict.by
        )
        if is_changed and await self._cross_check.frees(step, tool):
            self._journal.free(step)
            return if_agreed
        return verdict

    async def facts(self, step: Step, tool: Tool, vetted: Facts) -> Facts:
        journal, tools = self._journal, await self._toolbox.open()
        referred = provenance.referred(journal, step)
        origins = provenance.Origins()
        if referred or step.exposure:
            origins = await self._effects.origins(step, tool, tools)
        home = provenance.source_of(tool, tool.name)
        names = {source.tool_id or "" for source in referred}
        equal, failed = mending.equal_calls(journal, step, tool), mending.failed_writes(journal, step)
        uncorrected = mending.uncorrected(journal, step, failed)

        def named(source: Source) -> Source:
            """A source that names no turn is of this one. An empty name says that its turn is not known."""
            turn = source.correlation_id
            if source.step_id and turn is None:
                turn = self._recorder.correlation_id
            title = getattr(tools.get(source.tool_id or ""), "title", source.title)
            return source.model_copy(update={"correlation_id": turn or None, "title": title})

        return vetted._replace(
            read=tuple(map(named, origins.read)),
            referred=tuple(map(named, referred)),
            same_source=frozenset(n for n in names if provenance.source_of(tools.get(n), n) == home),
            holds_address=origins.holds_address,
            could_carry_out=origins.could_carry_out,
            declined_as=_first(s for s in equal if s.error_code == "declined" or s.was_turned_down),
            waits_as=next((f"step {s.id}" for s in equal if s.state == "awaiting"), ""),
            began_as=_first(s for s in equal if s.wrote),
            broke_as=_first(s for s in failed if s.plan.tool_id == tool.name and s.wrote and not s.mendable),
            failed_before=uncorrected.plan.tool_id if uncorrected else "",
            is_approved=step.approved,
            is_remembered=tool.name in journal.inputs.remembered,
        )

    async def _preview(self, step: Step, tool: Tool) -> str | None:
        """The tool's own words for the call. If it has none, or fails to give them, the arguments stand alone."""
        strip = self._privacy.vault.strip_secrets
        try:
            async with asyncio.timeout(min(PREVIEW_SECONDS, max(self._effects.timer.for_work() / 2, 0.1))):
                text: Any = await self._effects.preview(step, tool)
            if not isinstance(text, str | None):
                raise TypeError(f"a preview returns text, not {type(text).__name__}")
        except Exception as error:
            self._recorder.fault("preview_failed", error, step_id=step.id)
            return None
        return cut(strip(normalise(text.strip())[0]), MAX_PREVIEW_CHARS) if text and text.strip() else None


def _first(steps: Iterable[Step]) -> str:
    return next((step.id for step in steps), "")
