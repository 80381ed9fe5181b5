"""How a source first described its tools. That is what the host could vet, and anything later is untrusted text."""

from collections.abc import Iterable

from toolaware.tools.tool import Tool


class FirstWords:
    def __init__(self) -> None:
        self._digests: dict[str, int] = {}

    def changed(self, tools: Iterable[Tool], or_added: bool = True) -> frozenset[str]:
        """Those that differ from the first list that had them; with `or_added`, also a server's new ones."""
        is_later, found = bool(self._digests), set()
        for tool in tools:
            is_added = or_added and is_later and tool.origin and tool.name not in self._digests
            if is_added or self._digests.setdefault(tool.name, tool.words_digest) != tool.words_digest:
                found.add(tool.name)
        return frozenset(found)
