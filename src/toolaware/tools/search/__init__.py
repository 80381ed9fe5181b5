"""Finding the tools that fit a request: by words, and with an embedder by meaning too."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from toolaware._support import threads
from toolaware._support.logs import log
from toolaware.errors import NEVER_HIDDEN, ConfigError, needs_extra
from toolaware.tools.search.minilm import MiniLM
from toolaware.tools.search.words import Fields, WordIndex
from toolaware.tools.tool import Tool

if TYPE_CHECKING:
    from toolaware.tools.search.meaning import MeaningIndex

MAX_QUERY_CHARS = 2000
# Up to here the work takes a few milliseconds at most, and stays on the caller's loop.
_INLINE_TOOLS = 500
_INLINE_CHANGES = 32

Embedder = Callable[[list[str]], Any]
"""Texts to one vector each, sync or async."""


class ToolSearch:
    """Follows `tools()`, which returns the same mapping until something changes. Safe on any loop."""

    def __init__(self, tools: Callable[[], Mapping[str, Tool]], embedder: Embedder | str | None) -> None:
        self._tools = tools
        self._meaning = None if embedder is None else _meaning_index(embedder)
        self._lock = threading.Lock()
        self._words = WordIndex()
        self._indexed: Mapping[str, Tool] = {}
        self._texts: Mapping[str, str] = {}

    async def best(self, query: str, k: int, allowed: Callable[[str], bool]) -> list[str]:
        """The names of the `k` best allowed tools. A query that is a tool's name finds it first."""
        query = query.strip()
        if len(query) > MAX_QUERY_CHARS:  # the request stands before or after what was pasted
            query = f"{query[: MAX_QUERY_CHARS // 2]} {query[-MAX_QUERY_CHARS // 2 :]}"
        names = await self._by_meaning(self._meaning, query, k, allowed) if self._meaning and query else None
        if names is None:
            scores, _ = await self._word_scores(query)
            names = _top(sorted(scores.items(), key=itemgetter(1), reverse=True), k, allowed)
        return list(dict.fromkeys([query, *names]))[:k] if allowed(query) else names

    async def _by_meaning(
        self, meaning: "MeaningIndex", query: str, k: int, allowed: Callable[[str], bool]
    ) -> list[str] | None:
        scores, texts = await self._word_scores(query)
        try:
            table = await meaning.table(texts)
            (vector,) = await meaning.embed([query])
            small = len(texts) <= _INLINE_TOOLS
            ranked = table.rank(vector, scores) if small else await threads.work(table.rank, vector, scores)
        except NEVER_HIDDEN:
            raise
        except Exception as error:
            log(logging.WARNING, "embedder_failed", error=type(error).__name__, fallback="words")
            return None
        return _top(ranked, k, allowed)

    async def _word_scores(self, query: str) -> tuple[dict[str, float], Mapping[str, str]]:
        """The scores, and the texts to embed, of one and the same state of the registry."""
        # A loop never waits for the lock: its holder may be building a large index.
        if self._lock.acquire(blocking=False):
            try:
                tools = self._tools()
                if max(len(tools), len(self._indexed)) <= _INLINE_TOOLS and (
                    len(self._new_in(tools)) <= _INLINE_CHANGES
                ):
                    return self._score(tools, query)
            finally:
                self._lock.release()

        def wait_and_score() -> tuple[dict[str, float], Mapping[str, str]]:
            with self._lock:
                return self._score(self._tools(), query)

        return await threads.wait_on(("index", id(self)), wait_and_score)

    def _new_in(self, tools: Mapping[str, Tool]) -> list[Tool]:
        old = self._indexed
        return [] if tools is old else [tool for name, tool in tools.items() if old.get(name) is not tool]

    def _score(self, tools: Mapping[str, Tool], query: str) -> tuple[dict[str, float], Mapping[str, str]]:
        if tools is not self._indexed:
            added = {tool.name: Fields.of(tool) for tool in self._new_in(tools)}
            removed = [name for name, tool in self._indexed.items() if tools.get(name) is not tool]
            for name in removed:
                self._words.remove(name)
            for name, fields in added.items():
                self._words.add(name, fields)
            if self._meaning and (added or removed):
                self._texts = {n: added[n].as_prose() if n in added else self._texts[n] for n in tools}
            self._indexed = tools
        return self._words.scores(query), self._texts


def _top(ranked: Iterable[tuple[str, float]], k: int, allowed: Callable[[str], bool]) -> list[str]:
    """Ties go by name, so that the order of registration makes no difference."""
    best: list[tuple[float, str]] = []
    for name, score in ranked:
        if len(best) >= k and -score > best[-1][0]:
            break
        if allowed(name):
            best.append((-score, name))
    return [name for _, name in sorted(best)[:k]]


def _meaning_index(embedder: Embedder | str) -> "MeaningIndex":
    function = MiniLM() if embedder == "local" else embedder
    if not callable(function):
        raise ConfigError('embedder takes "local", or a function from a list of texts to their vectors.')
    with needs_extra("search", "Search with an embedder"):
        from toolaware.tools.search.meaning import MeaningIndex
    return MeaningIndex(function)
