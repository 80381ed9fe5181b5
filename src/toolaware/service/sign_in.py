"""The end of a sign-in: the browser's callback, after which the turn that asked goes on."""

import logging
from contextlib import suppress
from typing import Any

from toolaware._support.logs import log
from toolaware.dto import SignIn, TurnResult, User
from toolaware.errors import ConfigError, Undecryptable, UnknownTurn
from toolaware.service import background, resume
from toolaware.service.turns import TurnService
from toolaware.tools.context import ToolContext
from toolaware.turn.journal import Answer
from toolaware.turn.live import lockers_of


def _context(turns: TurnService, user: User) -> ToolContext:
    return ToolContext(user, lockers=lockers_of(turns.config, user))


async def finish(
    turns: TurnService, callback_url: str, user: User, deps: Any, go_on: bool, model: str | None
) -> SignIn:
    """Safe to repeat: the code is exchanged once, and the turn goes on once."""
    for source in turns.config.registry.personal_sources():
        if callback := await source.finish_sign_in(callback_url, _context(turns, user)):
            break
    else:
        return SignIn(state="unknown")
    correlation_id, failure = callback
    declined = failure == "access_denied"
    if failure and not declined:
        log(
            logging.WARNING,
            "sign_in_failed",
            correlation_id=correlation_id,
            source=source.name,
            error=failure,
        )
    turn = None
    with suppress(UnknownTurn, Undecryptable):  # the sign-in stands without its turn
        turn = (
            await _go_on(turns, correlation_id, user, deps, source.name, declined, model) if go_on else None
        )
    state = "declined" if declined else "failed" if failure else "signed_in"
    return SignIn.model_validate(
        {"state": state, "source": source.name, "correlation_id": correlation_id, "turn": turn}
    )


async def _go_on(
    turns: TurnService,
    correlation_id: str,
    user: User,
    deps: Any,
    source: str,
    declined: bool,
    model: str | None,
) -> TurnResult:
    """After a sign-in that failed, the tool asks again, with a new address."""
    record = await background.wait(turns, correlation_id, user, None)
    steps = (await turns.storage.open_journal(record)).steps if record.journal else []
    answers: dict[str, dict[str, Any] | None] = {
        step.asked.request.id: None if declined else {}
        for step in steps
        if step.asked and (step.asked.request.kind, step.asked.request.source) == ("sign_in", source)
    }
    if not answers:
        return await background.follow(turns, correlation_id, user, None)
    return await resume.resume(turns, correlation_id, user, Answer(answers=answers), deps, model=model)


async def sign_out(turns: TurnService, name: str, user: User) -> None:
    sources = {source.name: source for source in turns.config.registry.personal_sources()}
    if name not in sources:
        raise ConfigError(f"Nobody signs in to {name!r}. Pass one of: {', '.join(sources) or '(none)'}.")
    await sources[name].sign_out(_context(turns, user))
