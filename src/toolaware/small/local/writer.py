"""Decoding of one answer: free text, or pieces that each keep to a grammar."""

import codecs
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher

from toolaware.errors import ModelError
from toolaware.small.local.engine import Engine

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LOOP = 24  # a text has begun to loop when it ends in this many tokens for the third time


class TooLong(Exception):
    """The answer reached `max_tokens` or the end of the context."""


class Loops(TooLong):
    """A piece repeats one token, as the zeros of a number that nothing bounds."""


def literal(text: str) -> str:
    """The grammar of exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Mapping[str, Any], chars: int, items: int) -> str:
    """The grammar of one-line JSON that fits `schema`, with these limits wherever it sets none."""

    def bound(node: Any) -> Any:
        if isinstance(node, list):
            return [bound(item) for item in node]
        if not isinstance(node, Mapping):
            return node
        node = {key: value if key in ("enum", "const") else bound(value) for key, value in node.items()}
        if node.get("type") == "string" and not node.keys() & {"enum", "const", "format", "pattern"}:
            node.setdefault("maxLength", chars + node.get("minLength", 0))
        if node.get("type") == "array":
            node.setdefault("maxItems", items + node.get("minItems", 0))
        if node.get("type") == "object" and node.get("properties"):
            node.setdefault("additionalProperties", False)
        return node

    options = {**_LAYOUT, "lenient": True, "coerce_one_of": True}
    return "%json " + json.dumps({**bound(schema), "x-guidance": options})


def is_writable(schema: Mapping[str, Any]) -> bool:
    """Whether any value fits. Real schemas contradict themselves, as with an integer's enum of strings."""
    return not LLMatcher.validate_grammar(f"start: {json_rule(schema, chars=1, items=1)}")


class Writer:
    """One answer in the making. `text` may be extended or wound back freely between pieces."""

    def __init__(
        self,
        engine: Engine,
        phase: str,
        prompt: list[int],
        max_tokens: int,
        check: Callable[[], None],
    ) -> None:
        if len(prompt) >= engine.context:
            raise ModelError(
                f"The prompt has {len(prompt)} tokens and the local model reads at most {engine.context}. "
                "Shorten the message, the history or the tools' schemas, or use a larger model.",
                code="context_length",
            )
        self._engine, self._phase, self.prompt, self._check = engine, phase, prompt, check
        self._tokenizer = engine.chat.tokenizer
        self._limit = min(max_tokens, engine.context - len(prompt))
        self.text = ""
        self.certainty = 1.0  # the chance of the least likely token in the last piece

    def _chances(self, tokens: list[int], allowed: Any = True) -> Any:
        """Each allowed token's chance of coming next."""
        if len(tokens) >= self._limit:
            raise TooLong
        logits = self._engine.logits(self._phase, self.prompt + tokens, self._check)
        weights = np.exp(logits[: self._tokenizer.vocab_size] - logits.max(), dtype=np.float64)
        weights = np.where(allowed, weights + 1e-300, 0)
        return weights / weights.sum()

    def _choose(self, tokens: list[int], allowed: Any, alike: list[Any]) -> int:
        """The next token. Those in each mask of `alike` mean the same, and compete as one."""
        chances = self._chances(tokens, allowed)
        stands_for = np.arange(len(chances))
        for mask in alike:
            if chances[mask].any():
                stands_for[mask] = (chances * mask).argmax()
        chances = np.bincount(stands_for, chances)
        token = int(chances.argmax())
        self.certainty = min(self.certainty, float(chances[token]))
        return token

    def chance_of(self, opening: str) -> float:
        """How likely the model is to start its answer with the first token of `opening`."""
        return float(self._chances([])[self._tokenizer.tokenize_str(opening)[0]])

    def odds(self, one: str, other: str) -> float:
        """The chance that `text` goes on with `one` rather than `other`, judged where their tokens part.

        That can be inside `text`: a quote and a brace are one token before a comma, and two before a bracket.
        """
        a, b = (self._tokenizer.tokenize_str(self.text + more) for more in (one, other))
        fork = next(n for n, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1])
        chances = self._chances(a[:fork])
        return float(chances[a[fork]] / (chances[a[fork]] + chances[b[fork]]))

    def prose(self, emit: Callable[[str], None]) -> None:
        """Write the whole answer as free text, handing over whole characters as they come."""
        tokens: list[int] = []
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while (token := int(self._chances(tokens).argmax())) not in self._engine.chat.special:
            tokens.append(token)
            if piece := decoder.decode(self._tokenizer.decode_bytes([token])):
                self.text += piece
                emit(piece)
            if len(tokens) > _LOOP and self.text.count(self._tokenizer.decode_str(tokens[-_LOOP:])) > 2:
                raise TooLong

    def piece(self, rule: str, then: str = "") -> str:
        """What the model would add to `text` under `rule`. `then` is the grammar of what ends the piece."""
        # The text so far is in the grammar so that a token may span the join, as it did in training.
        grammar = f"start: {literal(self.text) if self.text else ''} piece {then}\npiece: {rule}"
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        tokens: list[int] = []
        self.certainty = 1.0
        # Whether a value ends is one choice, however many tokens spell its end and what follows it.
        initials = self._engine.chat.initials
        ends = [initials == b'"', np.isin(initials, [b",", b"}"])] if then else []
        while not matcher.is_stopped():
            # Tokens that the grammar forces are not predicted: they are read with the next batch.
            if not (step := matcher.compute_ff_tokens()):
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
                if matcher.is_error():
                    break
                step = [self._choose(tokens, allowed, ends)]
                if step[0] == self._tokenizer.eos_token:
                    break
                if tokens[-2 * _LOOP :] == step * 2 * _LOOP and then:
                    raise Loops
            matcher.consume_tokens(step)
            tokens += step
        if matcher.is_error():
            raise ModelError(f"The local model cannot keep to this schema: {matcher.get_error()[:300]}")
        return self._tokenizer.decode_str(tokens)[len(self.text) :]

    def choose(self, options: Iterable[str]) -> str:
        """The option that the model would add to `text`. None may be the start of another."""
        return self.piece(" | ".join(map(literal, options)))
