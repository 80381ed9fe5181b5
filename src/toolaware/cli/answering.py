"""Asking at the terminal for what tools need: a sign-in, a visit to a page, or the fields of a form."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from toolaware.cli import terminal
from toolaware.dto import FormField, PendingStep, UserRequest
from toolaware.notices import Words, approves, declines

Values = dict[str, Any] | None


def answer_requests(
    words: Words, pending: Sequence[PendingStep], finish_sign_in: Callable[[str], str]
) -> dict[str, Values]:
    """The `answers` of `resume`. The requests are already on the screen, and the end of input declines them.

    `finish_sign_in` takes the address that the browser ended at, and gives the `state` of a `SignIn`.
    """
    answers: dict[str, Values] = {}
    for request in {step.request.id: step.request for step in pending if step.request}.values():
        lead = f"{terminal.short(request.source, 100)}: "
        if request.kind == "sign_in":
            answers[request.id] = _sign_in(words, lead, finish_sign_in)
        elif request.kind == "link":
            terminal.say(request.url or "")  # whole, where the reply hid a key in it
            answers[request.id] = (
                {} if approves(terminal.ask(f"{lead}{words.say('terminal.visited')} ") or "") else None
            )
        else:
            agrees = approves(terminal.ask(f"{lead}{words.say('terminal.answer')} ") or "")
            answers[request.id] = _fill(request) if agrees else None
    return answers


def _sign_in(words: Words, lead: str, finish: Callable[[str], str]) -> Values:
    """An empty line has the tool look again: the host's own callback may have been reached."""
    while (said := terminal.ask(f"{lead}{words.say('terminal.sign_in')} ")) and not declines(said):
        if (state := finish(said)) != "unknown":
            return None if state == "declined" else {}
        terminal.say(words.say("sign_in.unknown"), "yellow")
    return {} if said == "" else None


def _fill(request: UserRequest) -> Values:
    """A field that is left empty is left out."""
    values = {}
    for field in request.fields():
        if (typed := terminal.ask(f"  {terminal.short(field.title, 100)}: ")) is None:
            return None
        if typed:
            values[field.name] = _value(field, typed)
    return values


def _value(field: FormField, typed: str) -> Any:
    """What cannot be read as the field's type stays text, which the form then refuses."""
    if field.type == "array":
        return [field.choices.get(part, part) for part in map(str.strip, typed.split(","))]
    if typed in field.choices:
        return field.choices[typed]
    if field.type == "boolean" and (approves(typed) or declines(typed)):
        return approves(typed)
    if field.type in ("boolean", "integer", "number"):
        with suppress(ValueError, RecursionError):
            return json.loads(typed, parse_constant=str)
    return typed
