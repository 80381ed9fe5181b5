"""When a secret from one result may go into another call. A placeholder never reaches a tool as text."""

import re
from collections.abc import Iterator
from typing import Any

from toolaware._support.json_values import as_json
from toolaware.redaction.handles import is_marked
from toolaware.redaction.names import kind_of
from toolaware.redaction.spans import placeholders_in
from toolaware.redaction.vault import Vault
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import fields
from toolaware.turn.effects import StepRefused
from toolaware.turn.journal import Journal, Step
from toolaware.turn.plan import sources_of
from toolaware.turn.references import holds_reference, is_reference

SHORT_VALUE_WORDS = 5  # a longer text still says what it is with a secret hidden in it
_IN_A_QUERY = re.compile(r"(?<=[?&])[\w-]+=\[\w+\]")  # as does an address, with its key hidden


def secrets_to_approve(
    journal: Journal, vault: Vault, registry: ToolRegistry, step: Step, tool: Tool
) -> list[str]:
    """The tools whose secrets this step may send only if a person approves.

    Raises `StepRefused` if an argument holds the placeholder of a secret that cannot be restored.
    """
    asks = []
    for name, value in (step.args or {}).items():
        for placeholder in placeholders_in([name, value]):
            if holders := vault.handles.tools(placeholder):
                is_whole = _is_passed_whole(step.plan.args.get(name))
                if not (is_whole and _goes_back(holders, registry, step, tool)):
                    asks.append(holders[0])
            elif _stands_for_a_secret(placeholder, journal, vault, step):
                raise StepRefused(
                    "invalid_args",
                    f"{name}: {placeholder} stands for a secret that cannot be passed on. "
                    "Only one that a tool gave in this turn can.",
                )
    return list(dict.fromkeys(asks))


def secrets_sent(vault: Vault, registry: ToolRegistry, step: Step, tool: Tool) -> list[str]:
    """The same for a call whose model was shown the secrets themselves."""
    handles, asks = vault.handles, []
    args = handles.conceal(step.args, handles.names())
    for placeholder in placeholders_in(args):
        holders = handles.tools(placeholder)
        if holders and not (_is_passed_whole(args) and _goes_back(holders, registry, step, tool)):
            asks.append(holders[0])
    return list(dict.fromkeys(asks))


def refuse_hidden_values(journal: Journal, vault: Vault, unbiased: Vault, step: Step, tool: Tool) -> None:
    """Planted text can call any value a secret, and nobody can approve a payee whom they cannot see.

    `unbiased` has read nothing, so it knows a secret only by its shape. Raises `StepRefused`.
    """
    said = [journal.inputs.message, *(m.content for m in journal.inputs.history if m.role == "user")]
    for path, value, *_ in fields(tool, step.args or {}):
        if not isinstance(value, str) or path[0] in step.edited or any(map(kind_of, path)):
            continue
        shown = vault.strip_secrets(value)
        if len(shown.split()) > SHORT_VALUE_WORDS or not placeholders_in(_IN_A_QUERY.sub("", shown)):
            continue
        handles = [each for each in placeholders_in(value) if each in vault.handles]
        if handles and all(_is_vouched_for(handle, journal) for handle in handles):
            continue
        real = str(vault.handles.restore(value))
        hidden = [
            word for word in re.split(r"[\s=]+", real) if not any(word in text for text in (shown, *said))
        ]
        if any(unbiased.strip_secrets(word) == word for word in hidden):
            raise StepRefused(
                "invalid_args",
                f"{path[0]}: untrusted text calls this value a secret, so the user cannot be shown it. "
                "Ask the user to type the value.",
            )


def _is_vouched_for(handle: str, journal: Journal) -> bool:
    """Whether a trusted result gave this secret, or a tool gave it in a field that is named for one."""

    def is_named(value: Any, name: str = "") -> bool:
        if isinstance(value, dict):
            return any(is_named(item, name if kind_of(name) else key) for key, item in value.items())
        if isinstance(value, list):
            return any(is_named(item, name) for item in value)
        return bool(kind_of(name)) and handle in str(value)

    holders = [step for step in journal.steps if handle in str(step.outcome().result)]
    return any(not step.taint or is_named(step.outcome().result) for step in holders)


def _goes_back(holders: list[str], registry: ToolRegistry, step: Step, tool: Tool) -> bool:
    """Whether a secret only returns to where it came from, in a call that no planted text could have aimed."""
    if step.exposure and (tool.open_world or not tool.read_only):
        return False
    return registry.home_of(tool.name) in map(registry.home_of, holders)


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


def _stands_for_a_secret(placeholder: str, journal: Journal, vault: Vault, step: Step) -> bool:
    """False for a text that only looks like one, in a tool's output or a user's words."""
    if placeholder in vault.handles or _came_for_a_secret(placeholder, journal, vault, step):
        return True
    if placeholder in journal.lookalikes or not vault.is_secret_kind(placeholder):
        return False
    if is_marked(placeholder) or vault.handles.hid(placeholder):
        return True
    return placeholder in as_json(journal.inputs.model_dump(mode="json", include={"history", "recalled"}))


def _came_for_a_secret(placeholder: str, journal: Journal, vault: Vault, step: Step) -> bool:
    """Whether a result that the step may have it from had a secret there, whatever lookalike stands elsewhere."""
    sources, recalled = sources_of(journal, step), journal.inputs.recalled
    if placeholder not in recalled.lookalikes and vault.is_secret_kind(placeholder):
        referenced = [result.result for result in recalled.results if f"prev.{result.step_id}" in sources]
        if placeholder in placeholders_in(referenced):
            return True
    is_copied = placeholder in placeholders_in(step.plan.args)
    return any(
        str(other.outcome(fields=True).result).count(placeholder)
        > str(other.outcome(secrets=True).result).count(placeholder)
        for other in journal.steps
        if is_copied or other.id in sources
    )
