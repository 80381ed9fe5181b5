"""Whether a step must wait for a person, and what they are shown. `provenance` has the rule that this may waive."""

import asyncio
from typing import Any

from toolaware._support.json_values import cut, normalise
from toolaware.guards import PermissionGate
from toolaware.tools.tool import Tool
from toolaware.turn import mending, provenance
from toolaware.turn.cross_check import CrossCheck
from toolaware.turn.effects import Effects
from toolaware.turn.journal import Journal, Step, Wait
from toolaware.turn.plan import sources_of
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder

PREVIEW_SECONDS = 5.0
MAX_PREVIEW_CHARS = 10_000


class Approvals:
    def __init__(
        self,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        effects: Effects,
        cross_check: CrossCheck,
    ) -> None:
        self._journal, self._recorder, self._privacy = journal, recorder, privacy
        self._effects, self._cross_check = effects, cross_check

    async def pauses(self, gate: PermissionGate, step: Step, tool: Tool, secrets_from: list[str]) -> bool:
        """Pause the step if it needs an approval that it does not have."""
        cause, reason = await self._why(gate, step, tool, secrets_from)
        if secrets_from:  # nothing waives this
            reason = (
                f"{reason or ''} It sends a secret from {', '.join(secrets_from)} to {tool.name}.".lstrip()
            )
        verdict = "allow" if reason is None else "approved" if step.approved else "pause"
        self._recorder.record("guard", guard="approval", verdict=verdict, reason=reason, **step.ids)
        if reason and verdict == "pause":
            preview = await self._preview(step, tool)
            labels = {name: label for name in step.args or {} if (label := tool.label(name))}
            self._journal.pause(step, Wait(cause, reason, secrets_from, preview, labels))
        return verdict == "pause"

    async def _why(
        self, gate: PermissionGate, step: Step, tool: Tool, secrets_from: list[str]
    ) -> tuple[str, str | None]:
        """The kind of pause, and its reason if there is one."""
        journal = self._journal
        held_back = provenance.referenced(
            journal, sources_of(journal, step, but=gate.untrusted_args(tool.name))
        )
        reason = provenance.reason_to_pause(gate, tool, step, held_back)
        repeated = mending.repeated_write(journal, step, tool)
        failed = mending.failed_write_before(journal, step) if step.is_write else None
        if repeated:  # nothing waives this
            return "repeat", f"{reason or ''} It repeats step {repeated.id}.".lstrip()
        if gate.confirms(tool.name):
            return "confirm", reason
        if (reason or failed) and (gate.is_unattended(tool.name) or tool.name in journal.inputs.remembered):
            self._waived("unattended" if gate.is_unattended(tool.name) else "remember", step)
            return "", None
        if failed:
            return "after_failure", reason or f"It was planned after {failed.plan.tool_id} did not succeed."
        may_ask = reason and gate.cross_check and step.is_write and not (step.approved or secrets_from)
        if may_ask and provenance.is_only_exposed(journal, sources_of(journal, step)):
            # While a pause looks ahead, a write before this one may wait too. This one then runs only after it.
            waiting = [s for s in journal.before(step) if s.round == step.round and s.state != "done"]
            if await self._cross_check.frees(step, tool, waiting):
                self._waived("cross_check", step)
                return "", None
        return "untrusted" if reason else "", reason

    def _waived(self, by: str, step: Step) -> None:
        self._recorder.record("guard", guard=by, verdict="allow", **step.ids)

    async def _preview(self, step: Step, tool: Tool) -> str | None:
        """The tool's own words for the call. If it has none, or fails to give them, the arguments are shown."""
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
