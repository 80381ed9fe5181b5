"""Ranking by words: BM25 over a tool's weighted fields."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from toolaware._support.json_schema import subschemas
from toolaware.tools.search.terms import spaced, terms
from toolaware.tools.tool import Tool

MAX_FIELD_CHARS = 4000
MAX_QUERY_TERMS = 100

# In tenths: whole numbers add up to the same total in whatever order tools come and go.
_WEIGHTS = (20, 10, 10, 7, 10)
_SATURATION = 20
_LENGTH_PENALTY = 0.25
# Stems that start alike also score, for kin that the stemmer keeps apart: "finance" and "financial".
_PREFIX = 4


class Fields(NamedTuple):
    """What a tool is found by."""

    name: str
    description: str
    parameter_names: str
    parameter_descriptions: str
    choices: str

    @classmethod
    def of(cls, tool: Tool) -> "Fields":
        names, notes, choices = [], [], []
        for part in subschemas(tool.parameters):
            names += part.get("properties", ())
            notes.append(str(part.get("description", "")))
            choices += [choice for choice in part.get("enum", ()) if isinstance(choice, str)]
        texts = (tool.name, tool.description, " ".join(names), " ".join(notes), " ".join(choices))
        return cls(*(text[:MAX_FIELD_CHARS] for text in texts))

    def as_prose(self) -> str:
        rest = (self.description, spaced(self.parameter_names), self.parameter_descriptions, self.choices)
        return " ".join(f"{spaced(self.name)}: {' '.join(rest)}".split())


class WordIndex:
    """An inverted index. Not thread-safe."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[str, int]] = {}  # stem -> tool name -> weighted count
        self._kin: defaultdict[str, set[str]] = defaultdict(set)  # prefix -> stems
        self._stems: dict[str, tuple[str, ...]] = {}
        self._lengths: dict[str, int] = {}
        self._total_length = 0
        self._cache: dict[str, dict[str, float]] = {}

    def add(self, name: str, fields: Fields) -> None:
        counts: dict[str, int] = {}
        for text, weight in zip(fields, _WEIGHTS, strict=True):
            for stem in terms(text):
                counts[stem] = counts.get(stem, 0) + weight
        for stem, count in counts.items():
            if stem not in self._counts:
                self._counts[stem] = {}
                self._kin[stem[:_PREFIX]].add(stem)
            self._counts[stem][name] = count
        self._stems[name] = tuple(counts)
        self._lengths[name] = sum(counts.values())
        self._total_length += self._lengths[name]
        self._cache.clear()

    def remove(self, name: str) -> None:
        for stem in self._stems.pop(name):
            del self._counts[stem][name]
            if not self._counts[stem]:
                del self._counts[stem]
                self._kin[stem[:_PREFIX]].remove(stem)
                if not self._kin[stem[:_PREFIX]]:
                    del self._kin[stem[:_PREFIX]]
        self._total_length -= self._lengths.pop(name)
        self._cache.clear()

    def scores(self, query: str) -> dict[str, float]:
        """A score above 0 for each tool that shares a term with the query."""
        total: dict[str, float] = {}
        wanted = Counter(stem for stem in terms(query) if stem[:_PREFIX] in self._kin)
        for stem, repeats in wanted.most_common(MAX_QUERY_TERMS):
            weight, so_far = math.sqrt(repeats), total.get
            for name, score in self._scores_for(stem).items():
                total[name] = so_far(name, 0.0) + weight * score
        return total

    def _scores_for(self, stem: str) -> dict[str, float]:
        # Only the index's own stems and prefixes are keys, so queries cannot grow the cache without end.
        key = stem if stem in self._counts else stem[:_PREFIX] + "*"
        if key not in self._cache:
            exact, kin = self._counts.get(stem, {}), self._kin[stem[:_PREFIX]]
            related = dict(exact)
            for other in kin - {stem}:
                for name, count in self._counts[other].items():
                    related[name] = related.get(name, 0) + count
            scores = self._bm25(related)
            for name, score in self._bm25(exact).items():
                scores[name] += score
            self._cache[key] = scores
        return self._cache[key]

    def _bm25(self, counts: dict[str, int]) -> dict[str, float]:
        lengths = self._lengths
        rarity = math.log(1 + (len(lengths) - len(counts) + 0.5) / (len(counts) + 0.5))
        base = _SATURATION * (1 - _LENGTH_PENALTY)
        slope = _SATURATION * _LENGTH_PENALTY * len(lengths) / self._total_length
        return {name: rarity * n / (n + base + slope * lengths[name]) for name, n in counts.items()}
