"""Ranking by words."""

import math
from collections import Counter

from toolaware.tools.search.terms import terms
from toolaware.tools.tool import Tool


class WordIndex:
    def __init__(self) -> None:
        self._terms: dict[str, Counter[str]] = {}

    def add(self, tool: Tool) -> None:
        self._terms[tool.name] = Counter(terms(f"{tool.name} {tool.description}"))

    def remove(self, name: str) -> None:
        del self._terms[name]

    def scores(self, query: str) -> dict[str, float]:
        wanted = terms(query)
        found = {name: sum(math.log1p(has[t]) for t in wanted) for name, has in self._terms.items()}
        return {name: score for name, score in found.items() if score}
