"""One turn's use of the redactor."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from toolaware._support import threads
from toolaware.dto import Item, Reasoning, ToolResult
from toolaware.dto.base import SecretFilter
from toolaware.guards import Redactor
from toolaware.redaction.handles import Handles
from toolaware.redaction.spans import placeholders_in
from toolaware.redaction.vault import Vault
from toolaware.tools.masks import Found, replace_fields
from toolaware.trust.fields import concealed, set_aside
from toolaware.turn.journal import Inputs

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

CONTENT = ("args", "result", "error")  # the fields of a result that can hold a secret


class _NoVault:
    """Stands in for the vault when `redact` is off."""

    def __init__(self) -> None:
        self.handles = Handles(())

    def unfinished(self, text: str) -> int:
        return 0

    def state(self) -> None:
        return None

    def has_learned(self) -> bool:
        return False

    def count_learned(self) -> int:
        return 0

    def is_secret_kind(self, placeholder: str) -> bool:
        return False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda value=None, *_: value


class Privacy:
    """`state` is what an earlier execution of the turn left. With `redacted`, its inputs hold placeholders."""

    def __init__(
        self, redactor: Redactor | None, state: Mapping[str, Any] | None = None, redacted: bool = False
    ) -> None:
        self.vault: Vault = redactor.vault(state) if redactor else _NoVault()  # type: ignore[assignment]
        self._redactor = redactor
        self.masking = bool(redactor and redactor.mask_for_model)
        self.secret_filter = SecretFilter(self.vault)
        self._defangs = self.masking and not redacted
        self._is_slow = bool(redactor and redactor.detectors)

    def read_inputs(self, inputs: Inputs) -> None:
        """Note the texts whose secrets a model could repeat."""
        history, agent = inputs.history, inputs.agent
        said = [inputs.message, *[m.content for m in history if m.role == "user"]]
        given = [
            agent.instructions if agent else "",
            *(m.content for m in history if m.role in ("system", "tool")),
        ]
        self.vault.add_inputs(said, given)
        self.vault.avoid(inputs.lookalikes)

    async def scrub(self, work: Callable[[], T], is_large: bool = True) -> T:
        """Do redaction work, off the event loop if there is much of it or a detector's model takes part."""
        if self._is_slow:  # a detector is the host's code, or downloads its model
            return await threads.wait_on("detectors", work)
        return await threads.work_if(is_large, work)

    def stripped(self, value: M, *fields: str) -> M:
        """`value` with no secret in these fields; the same object if it had none."""
        return _changed(value, fields, self.vault.strip_secrets)

    def with_handles(self, result: ToolResult) -> ToolResult:
        """A tool's output with a handle for each secret, so that a plan can pass it on."""
        vault = self.vault

        def hide(content: dict[str, Any]) -> Any:
            content = vault.with_handles(content, result.tool_id)
            return {name: self.conceal(value, result.args) for name, value in content.items()}

        rest = _changed(concealed(result), CONTENT, hide)
        if not result.untrusted_fields:
            return rest
        # A copy of the vault reads these, so that text which nobody reads cannot have other values hidden.
        apart, aside = Privacy(self._redactor, vault.state()), set_aside(result)

        def put_back(handle: Found) -> Any:
            found = aside.get(result.handle + handle.place, handle)
            value = self.conceal(found.value, result.args)
            return next(iter(apart.vault.strip_secrets({found.key: value}).values()))

        whole = replace_fields(rest.result, result.untrusted_fields, put_back)
        return rest.model_copy(update={"result": whole, "citations": result.citations})

    def for_host(self, result: ToolResult) -> ToolResult:
        """A tool's output with its secrets, less any that it was sent and that are too plain to be known again."""
        vault, handles = self.vault, self.vault.handles
        sent = {name: str(handles.restore(name)) for name in placeholders_in(result.args) if name in handles}
        if not (plain := [name for name, text in sent.items() if vault.strip_secrets(text) == text]):
            return result

        def hide(content: dict[str, Any]) -> Any:
            return {name: handles.unmark(handles.conceal(value, plain)) for name, value in content.items()}

        return _changed(result, ("result", "error"), hide)

    def for_history(self, result: ToolResult) -> ToolResult:
        """A step's outcome as later turns get it: with plain placeholders, also for secrets that were met after it."""
        is_clean = result.attempts and not self.vault.has_learned()
        return result if is_clean else self.stripped(result, *CONTENT)

    def kept(self, items: list[Item]) -> list[Item]:
        """A turn's transcript as later turns get it. Reasoning that holds a secret, or follows a change, is void."""
        kept: list[Item] = []
        is_changed = False
        for item in items:
            clean = self._without_secrets(item)
            if clean is not item and item.kind in ("call", "model") and not is_changed:
                kept = _voided_last(kept)
            is_changed = is_changed or clean is not item
            kept.append(_void(clean) if is_changed else clean)
        return kept

    def _without_secrets(self, item: Item) -> Item:
        if item.reasoning:
            return item if self.vault.strip_known(item.reasoning.data) == item.reasoning.data else _void(item)
        if item.kind in ("model", "note"):  # in a model's words nothing is guessed
            return _changed(item, ("text",), self.vault.strip_known) if item.status != "time" else item
        return self.stripped(item, "text", "arguments") if item.text or item.arguments else item

    def conceal(self, value: T, args: dict[str, Any]) -> T:
        """`value` less the secrets that `real` puts into these arguments, however plain they look."""
        return self.vault.handles.conceal(value, placeholders_in(args)) if self.vault.handles else value

    def unmarked(self, value: M, *fields: str) -> M:
        """`value` with plain placeholders for its handles, which mean nothing outside the turn."""
        return _changed(value, fields, self.vault.handles.unmark) if self.vault.handles else value

    def real(self, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments that a tool gets."""
        return dict(self.vault.handles.restore(args))

    def for_phases(self, result: ToolResult) -> ToolResult:
        """An earlier turn's result, with a handle for each untrusted field and no forged placeholder."""
        return self.defanged(concealed(result), *CONTENT)

    def defanged(self, value: M, *fields: str) -> M:
        """`value` with no forged placeholder in these fields, which `mask_for_model` would restore."""
        has_any = self._defangs and placeholders_in([getattr(value, name) for name in fields])
        return _changed(value, fields, self.vault.defang) if has_any else value

    def restore(self, value: T) -> T:
        """What a model wrote, with the values that were masked for it."""
        return self.vault.restore(value) if self.masking else value


def _void(item: Item) -> Item:
    return item.but(reasoning=Reasoning(maker=item.reasoning.maker)) if item.reasoning else item


def _voided_last(items: list[Item]) -> list[Item]:
    """Reasoning also holds the text and calls that came with it."""
    since = max((at for at, item in enumerate(items) if item.kind == "result"), default=0)
    return [*items[:since], *map(_void, items[since:])]


def _changed(value: M, fields: tuple[str, ...], change: Callable[[Any], Any]) -> M:
    before = {name: getattr(value, name) for name in fields}
    return value if (after := change(before)) == before else value.model_copy(update=after)
