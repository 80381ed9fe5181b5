"""Ranking by meaning: embeddings, added to the scores for words."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolaware._support import threads

BATCH = 64
# Similarity counts in standard deviations, which every model shares. This is a point of BM25 on that scale.
_WORD_WEIGHT = 0.35

Vectors = NDArray[np.float32]


class Table(NamedTuple):
    """The vectors of one state of the registry. It never changes, so any thread may rank with it."""

    texts: Mapping[str, str]
    names: list[str]
    rows: dict[str, int]
    vectors: Vectors
    centre: Vectors
    spread: Vectors  # each tool's distance from the centre

    def rank(self, query: Vectors, word_scores: Mapping[str, float]) -> Iterator[tuple[str, float]]:
        """The tools that share a word or any meaning with the query, best first."""
        cosine = np.einsum("ij,j->i", self.vectors, query)  # unlike BLAS, it starts no threads of its own
        # Seen from the centre, a vague tool is no longer near to every query.
        similarity = (cosine - self.centre @ query) / self.spread
        words = np.zeros(len(self.names))
        words[[self.rows[name] for name in word_scores]] = list(word_scores.values())
        scores = similarity / max(float(similarity.std()), 1e-3) + _WORD_WEIGHT * words
        order = np.argsort(-scores)
        return ((self.names[row], scores[row]) for row in order[((cosine > 0) | (words > 0))[order]])


class MeaningIndex:
    """Embeds each tool's text once, however many searches on however many loops want it."""

    def __init__(self, embedder: Callable[[list[str]], Any]) -> None:
        self._embedder = embedder
        self._vectors: dict[str, Vectors] = {}  # by text; touched only by the search that holds `_update`
        self._table: Table | None = None
        self._lock = threading.Lock()
        self._update: Future[Exception | None] | None = None

    async def embed(self, texts: list[str]) -> Vectors:
        """Unit vectors, one for each text."""
        vectors = np.array(list(await threads.call(self._embedder, texts)), dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise ValueError("The embedder must return one vector of finite numbers for each text.")
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
        return vectors

    async def table(self, texts: Mapping[str, str]) -> Table:
        """The table for these texts by tool name. Batches that were embedded outlive a cancelled call."""
        while True:
            with self._lock:
                if self._table is not None and self._table.texts is texts:
                    return self._table
                running = self._update
                if running is None:
                    update = self._update = Future()
                    update.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
                    break
            if failure := await asyncio.wrap_future(running):
                raise failure
        failure = None
        try:
            missing = list(dict.fromkeys(text for text in texts.values() if text not in self._vectors))
            for start in range(0, len(missing), BATCH):
                batch = missing[start : start + BATCH]
                self._vectors.update(zip(batch, await self.embed(batch), strict=True))
            self._table, self._vectors = await threads.work(_tabulate, texts, dict(self._vectors))
            return self._table
        except Exception as error:
            failure = error
            raise
        finally:
            self._update = None
            update.set_result(failure)


def _tabulate(texts: Mapping[str, str], by_text: Mapping[str, Vectors]) -> tuple[Table, dict[str, Vectors]]:
    names = sorted(texts)
    vectors = np.array([by_text[texts[name]] for name in names])
    centre = vectors.mean(axis=0)
    spread = np.maximum(np.linalg.norm(vectors - centre, axis=1), 1e-3)
    table = Table(texts, names, {name: row for row, name in enumerate(names)}, vectors, centre, spread)
    return table, {texts[name]: vector for name, vector in zip(names, vectors, strict=True)}
