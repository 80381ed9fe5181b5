"""Finding the tools that fit a request."""

from collections.abc import Callable, Mapping
from typing import Any

from toolaware.tools.search.words import WordIndex
from toolaware.tools.tool import Tool

Embedder = Callable[[list[str]], Any]


class ToolSearch:
    def __init__(self, tools: Callable[[], Mapping[str, Tool]], embedder: Embedder | str | None) -> None:
        self._tools = tools

    async def best(self, query: str, k: int, allowed: Callable[[str], bool]) -> list[str]:
        index = WordIndex()
        for tool in self._tools().values():
            index.add(tool)
        scores = index.scores(query)
        return sorted(filter(allowed, scores), key=lambda name: (-scores[name], name))[:k]
