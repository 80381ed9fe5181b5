"""Asking at the terminal about each step of a request for approval."""

import json
from contextlib import suppress
from typing import Any

from toolaware.cli import terminal
from toolaware.notices import Words, approves


def ask_about(words: Words, pending: list[dict[str, Any]]) -> dict[str, Any]:
    """The keywords of `resume`. The request, which lists the steps in this order, is already on the screen."""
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
