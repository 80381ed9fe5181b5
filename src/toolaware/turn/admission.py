"""What may refuse a turn whole, before any model is called."""

import asyncio
import math

from toolaware._support.json_values import normalise
from toolaware.audit import describe
from toolaware.config import Config
from toolaware.dto import ScreenVerdict
from toolaware.errors import NEVER_HIDDEN
from toolaware.guards.screens import Block, Flag, Screen
from toolaware.inputs import Refusal
from toolaware.notices.catalogue import Words
from toolaware.turn.effects import Effects
from toolaware.turn.journal import Journal
from toolaware.turn.recorder import Recorder


async def admit(
    config: Config, journal: Journal, recorder: Recorder, effects: Effects, refusal: Refusal | None
) -> None:
    """Raises `Refusal`. Screens come first, so that a user over quota still gets an emergency notice."""
    await screen_text(journal.inputs.message, config, journal, recorder, effects)
    if refusal:
        raise refusal
    if journal.inputs.agent and not journal.inputs.agent.active:
        raise Refusal("inactive_agent")
    wait = await effects.admit_turn()
    if not recorder.verdict("rate_limit", wait is None, retry_after=wait):
        raise Refusal("rate_limited", retry_after=wait, seconds=math.ceil(wait or 0))
    journal.admit()


async def screen_text(
    text: str, config: Config, journal: Journal, recorder: Recorder, effects: Effects
) -> None:
    """Put the user's words to every screen. Raises `Refusal`."""
    for screen in config.screens:
        await _screen(
            screen, text, config.notices.words(journal.inputs.user.locale), journal, recorder, effects
        )


async def _screen(
    screen: Screen, text: str, words: Words, journal: Journal, recorder: Recorder, effects: Effects
) -> None:
    guard = "screen_of_answer" if journal.admitted else "screen"
    crash = None
    try:
        async with asyncio.timeout(effects.timer.for_work()):
            verdict = await effects.screen(screen, text)
        if not isinstance(verdict, Block | Flag | None):
            raise TypeError(f"a screen returns None, Block or Flag, not {type(verdict).__name__}")
    except NEVER_HIDDEN:
        raise
    except Exception as error:
        crash = describe(error)
        verdict = Block(words.say("refusal.screen_failed"), "screen_failed")
    name = getattr(screen, "__name__", type(screen).__name__)
    if verdict is None:
        recorder.verdict(guard, True, screen=name)
        return
    action, data = "block" if isinstance(verdict, Block) else "flag", normalise(verdict.data)[0]
    journal.screened(ScreenVerdict.model_validate({"action": action, "code": verdict.code, "data": data}))
    recorder.record(
        "guard", guard=guard, verdict=action, screen=name, code=verdict.code, data=data, error=crash
    )
    if isinstance(verdict, Block):
        raise Refusal(verdict.code, verdict.reply)
