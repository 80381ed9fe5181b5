"""Answering a pause at the terminal: an approval, a sign-in, a visit to a page, or the fields of a form."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolaware.cli import terminal
from toolaware.dto import FormField, TurnResult, UserRequest
from toolaware.notices import Words, approves, declines

Values = dict[str, Any] | None


def answer_pause(words: Words, turn: TurnResult, finish_sign_in: Callable[[str], str]) -> dict[str, Any]:
    """The keywords of `resume`. What the turn asks is already on the screen, and the end of input declines it.

    `finish_sign_in` takes the address that the browser ended at, and gives the `state` of a `SignIn`.
    """
    if requests := {step.request.id: step.request for step in turn.pending if step.request}:
        return {"answers": {key: _answer(words, each, finish_sign_in) for key, each in requests.items()}}
    return _approvals(words, turn.public()["pending"])


def _approvals(words: Words, pending: list[dict[str, Any]]) -> dict[str, Any]:
    """The request lists the steps in this order."""
    answer: dict[str, Any] = {"approve": [], "edit": {}, "remember": []}
    terminal.say(words.say("terminal.commands"), "dim")
    for number, step in enumerate(pending, 1):
        place = f"{number}/{len(pending)} " if len(pending) > 1 else ""
        name = terminal.short(step["title"] or step["tool_id"], 100)
        prompt = f"{place}{name}: {words.say('terminal.approve')} "
        changes: dict[str, Any] = {}
        while (said := terminal.ask(prompt) or "").partition(" ")[0] == "/edit":
            changes |= _change(words, step["args"], said.removeprefix("/edit"))
            terminal.say(terminal.exact(step["args"] | changes, indent=2))
        if said == "/always" or approves(said):
            answer["approve"].append(step["id"])
            answer["edit"] |= {step["id"]: changes} if changes else {}
            answer["remember"] += [step["id"]] if said == "/always" else []
    return answer


def _change(words: Words, args: dict[str, Any], typed: str) -> dict[str, Any]:
    """`NAME=VALUE` as an edit. An argument that is text stays text, and any other is read as JSON if it can be."""
    name, equals, value = (part.strip() for part in typed.partition("="))
    if not (name and equals):
        terminal.say(words.say("terminal.edit", names=", ".join(args)), "yellow")
        return {}
    if not isinstance(args.get(name), str):
        with suppress(ValueError, RecursionError):
            return {name: json.loads(value)}
    return {name: value}


def _answer(words: Words, request: UserRequest, finish_sign_in: Callable[[str], str]) -> Values:
    lead = f"{terminal.short(request.source, 100)}: "
    if request.kind == "sign_in":
        return _sign_in(words, lead, finish_sign_in)
    if request.kind == "link":
        terminal.say(request.url or "")  # whole, where the reply hid a key in it
        return {} if approves(terminal.ask(f"{lead}{words.say('terminal.visited')} ") or "") else None
    agrees = approves(terminal.ask(f"{lead}{words.say('terminal.answer')} ") or "")
    return _fill(request) if agrees else None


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
