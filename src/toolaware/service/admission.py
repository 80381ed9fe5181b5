"""What may refuse a turn whole, before any model is called."""

import asyncio
import math
import time

from toolaware._support import threads
from toolaware._support.json_values import normalise
from toolaware.audit import describe
from toolaware.dto import ScreenVerdict
from toolaware.errors import LOUD
from toolaware.guards.screens import Block, Flag, Screen
from toolaware.turn.inputs import Refusal
from toolaware.turn.state import TurnState


def record_start(state: TurnState) -> None:
    inputs, agent = state.inputs, state.inputs.agent
    state.bulk += sum(len(message.content) for message in inputs.history)
    state.record(
        "turn_started",
        message=inputs.message,
        fingerprint=state.lease.record.fingerprint,
        now=inputs.now.isoformat(),
        mode=state.runtime.settings.mode if state.runtime.settings.enabled else "direct",
        user={"roles": list(inputs.user.roles), "tier": inputs.user.tier, "timezone": inputs.user.timezone},
        agent=normalise(agent)[0],
        history=[dict(message) for message in inputs.history],
        recalled=inputs.recalled.model_dump(exclude={"seqs"}) if inputs.conversation_id else None,
        metadata=inputs.metadata,
        conversation_id=inputs.conversation_id,
        documents=state.audited_documents(),
        had_deps=state.deps is not None,
        setup=state.runtime.setup,
    )


async def admit(state: TurnState) -> None:
    """Raises `Refusal`. Screens come first, so that a user over quota still gets an emergency notice."""
    runtime, inputs = state.runtime, state.inputs
    for screen in runtime.screens:
        await _screen(state, screen)
    if state.refusal:
        raise state.refusal
    if inputs.agent and not inputs.agent.active:
        raise Refusal("inactive_agent", "This assistant is not available at the moment.")
    wait = await runtime.rate_limiter.admit(inputs.user, inputs.agent)
    if not state.verdict("rate_limit", wait is None, retry_after=wait):
        raise Refusal("rate_limited", f"Too many requests. Try again in {math.ceil(wait or 0)} s.", wait)
    state.journal.admitted = True


async def _screen(state: TurnState, screen: Screen) -> None:
    crash = None
    try:
        async with asyncio.timeout(state.work_deadline - time.monotonic()):
            verdict = await threads.call(screen, state.inputs.message, state.tool_context())
        if not isinstance(verdict, Block | Flag | None):
            raise TypeError(f"a screen returns None, Block or Flag, not {type(verdict).__name__}")
    except LOUD:
        raise
    except Exception as error:
        crash = describe(error)
        verdict = Block("Sorry, this message could not be checked. Please try again.", "screen_failed")
    name = getattr(screen, "__name__", type(screen).__name__)
    if verdict is None:
        state.verdict("screen", True, screen=name)
        return
    action = "block" if isinstance(verdict, Block) else "flag"
    found = ScreenVerdict.model_validate(
        {"action": action, "code": verdict.code, "data": normalise(verdict.data)[0]}
    )
    state.journal.screens.append(found)
    state.record(
        "guard", guard="screen", verdict=action, screen=name, code=found.code, data=found.data, error=crash
    )
    if isinstance(verdict, Block):
        raise Refusal(verdict.code, verdict.reply)
