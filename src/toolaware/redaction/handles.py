"""Placeholders that stand for the secrets in one turn's results, so that a plan can pass a secret on unseen."""

import re
import secrets
import string
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from toolaware.redaction.spans import PLACEHOLDER
from toolaware.redaction.values import rewritten

_SHORTEST_PART = 6  # a secret that holds, or is part of, a withheld text this long is withheld too


class Handles:
    """A handle is a placeholder with a random mark, such as `[SECRET_1_kqzwmbta]`. `state` holds real values."""

    def __init__(self, withheld: Iterable[str], state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self._lock = threading.Lock()
        self._given = tuple(withheld)
        self._withheld: set[str] = set(state.get("withheld", ()))
        self._values: dict[str, Any] = dict(state.get("values", ()))
        self._tools: dict[str, list[str]] = dict(state.get("tools", ()))
        self._plain: set[str] = set(state.get("plain", ()))
        self._names = {(_unmarked(handle), repr(value)): handle for handle, value in self._values.items()}

    def state(self) -> dict[str, Any]:
        with self._lock:
            sets = {"withheld": sorted(self._withheld), "plain": sorted(self._plain)}
            return {"values": dict(self._values), "tools": dict(self._tools), **sets}

    def __bool__(self) -> bool:
        return bool(self._values)

    def __contains__(self, placeholder: str) -> bool:
        return placeholder in self._values

    def names(self) -> list[str]:
        return list(self._values)

    def withhold(self, text: str) -> None:
        """Never restore this text: it is the host's own, and no result's to pass on."""
        with self._lock:
            self._withheld.add(text)

    def issuer(self, tool: str) -> Callable[[str, Any], str]:
        """Gives the handle for a placeholder and the exact value that it replaced in this tool's output."""

        def issue(placeholder: str, value: Any) -> str:
            with self._lock:
                self._plain.add(placeholder)
                if self._is_withheld(value):
                    return placeholder
                mark = "".join(secrets.choice(string.ascii_lowercase) for _ in range(8))
                handle = self._names.setdefault((placeholder, repr(value)), f"{placeholder[:-1]}_{mark}]")
                self._values[handle] = value
                self._tools[handle] = list(dict.fromkeys([*self._tools.get(handle, ()), tool]))
                return handle

        return issue

    def _is_withheld(self, value: Any) -> bool:
        text = str(value)
        return any(
            text == own or (min(len(text), len(own)) >= _SHORTEST_PART and (own in text or text in own))
            for own in (*self._given, *self._withheld)
        )

    def tools(self, placeholder: str) -> list[str]:
        """The tools whose output held this secret; none if it cannot be restored."""
        with self._lock:
            restorable = placeholder in self._values and not self._is_withheld(self._values[placeholder])
            return self._tools[placeholder] if restorable else []

    def hid(self, placeholder: str) -> bool:
        """Whether this turn put this placeholder, which has no mark, in the place of a secret."""
        return placeholder in self._plain

    def conceal(self, value: Any, handles: Collection[str]) -> Any:
        """A copy with these handles for their secrets, which a tool that was given them may repeat."""
        given = {str(self._values[handle]): handle for handle in handles if handle in self._values}
        if not given:
            return value
        any_of = "|".join(map(re.escape, sorted(given, key=len, reverse=True)))
        found = re.compile(rf"{PLACEHOLDER.pattern}|(?<![^\W_])(?:{any_of})(?![^\W_])")

        def leaf(item: Any, _: str) -> Any:
            if isinstance(item, str):
                return found.sub(lambda match: given.get(match[0], match[0]), item)
            return given.get(str(item), item)

        return rewritten(value, leaf)

    def restore(self, value: Any) -> Any:
        """A copy with the real values. One that is a whole field gets its type back."""

        def leaf(item: Any, _: str) -> Any:
            if isinstance(item, str) and item not in self._values:
                return PLACEHOLDER.sub(lambda match: str(self._values.get(match[0], match[0])), item)
            return self._values[item] if isinstance(item, str) else item

        return rewritten(value, leaf) if self else value

    def unmark(self, value: Any) -> Any:
        """A copy with plain placeholders, for whatever outlives the turn."""

        def leaf(item: Any, _: str) -> Any:
            if not isinstance(item, str) or "[" not in item:
                return item
            return PLACEHOLDER.sub(lambda m: _unmarked(m[0]) if m[0] in self._values else m[0], item)

        return rewritten(value, leaf) if self else value


def is_marked(placeholder: str) -> bool:
    return placeholder[-2].islower()


def _unmarked(placeholder: str) -> str:
    return f"{placeholder.rpartition('_')[0]}]" if is_marked(placeholder) else placeholder
