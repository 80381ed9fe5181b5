"""When a secret from one result may go into another call. A placeholder never reaches a tool as text."""

from collections.abc import Iterator
from typing import Any

from toolaware._support.json_values import as_json
from toolaware.redaction.handles import is_marked
from toolaware.redaction.spans import placeholders_in
from toolaware.redaction.vault import Vault
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.tool import Tool
from toolaware.turn.effects import StepRefused
from toolaware.turn.journal import Journal, Step
from toolaware.turn.references import holds_reference, is_reference


def secrets_to_approve(
    journal: Journal, vault: Vault, registry: ToolRegistry, step: Step, tool: Tool
) -> list[str]:
    """The tools whose secrets this step may send only if a person approves.

    Raises `StepRefused` if an argument holds the placeholder of a secret that cannot be restored.
    """
    was_exposed = bool(step.exposure) and (tool.open_world or not tool.read_only)
    home, asks = registry.home_of(tool.name), []
    for name, value in (step.args or {}).items():
        for placeholder in placeholders_in([name, value]):
            if holders := vault.handles.tools(placeholder):
                goes_back = home in map(registry.home_of, holders)
                if was_exposed or not goes_back or not _is_passed_whole(step.plan.args.get(name)):
                    asks.append(holders[0])
            elif _stands_for_a_secret(placeholder, journal, vault):
                raise StepRefused(
                    "invalid_args",
                    f"{name}: {placeholder} stands for a secret that cannot be passed on. "
                    "Only one that a tool gave in this turn can.",
                )
    return list(dict.fromkeys(asks))


def _is_passed_whole(planned: Any) -> bool:
    """Whether no model built a text around a secret: each is a value by itself, or came in a whole reference."""
    return all(
        is_reference(text)
        or placeholders_in(text) == [text]
        or not (holds_reference(text) or placeholders_in(text))
        for text in _texts(planned)
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{key}:" for key in value)  # a name is never a value by itself
        value = list(value.values())
    if isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str):
        yield value


def _stands_for_a_secret(placeholder: str, journal: Journal, vault: Vault) -> bool:
    """False for a text that only looks like one, in a tool's output or a user's words."""
    if placeholder in vault.handles:
        return True
    if placeholder in journal.lookalikes or not vault.is_secret_kind(placeholder):
        return False
    if is_marked(placeholder) or vault.handles.hid(placeholder):
        return True
    return placeholder in as_json(journal.inputs.model_dump(mode="json", include={"history", "recalled"}))
