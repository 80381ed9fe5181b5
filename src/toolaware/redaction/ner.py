"""Names of people, places and organisations, found by a BERT model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolaware.errors import ConfigError, needs_extra
from toolaware.redaction.spans import PLACEHOLDER, Span

_KINDS = {"PER": "PERSON", "LOC": "LOCATION", "ORG": "ORGANIZATION"}
_WORD = re.compile(rf"({PLACEHOLDER.pattern}|\\[nrt])|[^\W_]{{1,40}}|\S")
_WINDOW, _OVERLAP = 192, 32  # in tokens; the model was trained on sentences and does worse on long inputs


class NERDetector:
    """A detector for `Redactor(detectors=[...])`. `model` names a cased BERT on the Hub, or a folder.

    It finds `PERSON`, `LOCATION` and `ORGANIZATION` in English; house numbers and postcodes stay. The model,
    about 430 MB by default, loads when this is built. It runs on NumPy alone, which spares an application the
    gigabytes of PyTorch.
    """

    def __init__(self, model: str | Path = "dslim/bert-base-NER") -> None:
        with needs_extra("ner", "NERDetector"):
            from huggingface_hub import hf_hub_download
            from safetensors.numpy import load_file

        def file(name: str) -> Path:
            return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(str(model), name))

        try:
            self._config = json.loads(file("config.json").read_bytes())
            vocabulary = file("vocab.txt").read_text("utf-8-sig").split("\n")
            self._ids = {piece: index for index, piece in enumerate(vocabulary)}
            self._weights = load_file(file("model.safetensors"))
            list(self("Ada"))  # a model of another architecture fails here, not in a turn
        except Exception as error:
            raise ConfigError(
                f"NERDetector could not load {str(model)!r} ({error!r}). Name a BERT token classifier with "
                "config.json, vocab.txt and model.safetensors, on the Hugging Face Hub or in a folder."
            ) from error

    def __call__(self, text: str) -> Iterator[Span]:
        if text.islower() and " " not in text:
            return  # a field name; a model call for each would be most of a turn's time
        words = [word for word in _WORD.finditer(text) if not word[1]]
        tokens = [(word, piece) for word in words for piece in self._pieces(word[0])]
        found: dict[tuple[int, int], Span] = {}
        for first in range(0, max(len(tokens) - _OVERLAP, bool(tokens)), _WINDOW - _OVERLAP):
            window = tokens[first : first + _WINDOW]
            chances = self._classify([self._ids["[CLS]"], *(id_ for _, id_ in window), self._ids["[SEP]"]])
            for (word, _), chance in zip(window, chances[1:-1], strict=True):
                if kind := _KINDS.get(self._config["id2label"][str(chance.argmax())][2:]):
                    found.setdefault(word.span(), Span(*word.span(), kind, float(chance.max())))
        entity = None
        for span in sorted(found.values()):
            if (
                entity
                and entity.kind == span.kind
                and text[entity.end : span.start] in ("", " ", ". ", "-", "'")
            ):
                entity = entity._replace(end=span.end)
                continue
            if entity:
                yield entity
            entity = span
        if entity:
            yield entity

    def _pieces(self, word: str) -> list[int]:
        """WordPiece: the longest known start of the word, then the longest continuations."""
        ids, prefix = [], ""
        while word:
            size = next((n for n in range(len(word), 0, -1) if prefix + word[:n] in self._ids), 0)
            if not size:
                return [self._ids["[UNK]"]]
            ids.append(self._ids[prefix + word[:size]])
            word, prefix = word[size:], "##"
        return ids

    def _classify(self, ids: list[int]) -> Any:
        """BERT's forward pass: each token's probability for each label."""
        import numpy as np

        weights, heads = self._weights, self._config["num_attention_heads"]

        def dense(x: Any, name: str) -> Any:
            return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

        def norm(x: Any, name: str) -> Any:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
            return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

        def softmax(x: Any) -> Any:
            x = np.exp(x - x.max(-1, keepdims=True))
            return x / x.sum(-1, keepdims=True)

        rows = {"word": ids, "position": list(range(len(ids))), "token_type": [0]}
        x = sum(weights[f"bert.embeddings.{name}_embeddings.weight"][row] for name, row in rows.items())
        h = norm(x, "bert.embeddings")
        for index in range(self._config["num_hidden_layers"]):
            layer = f"bert.encoder.layer.{index}"
            query, key, value = (
                dense(h, f"{layer}.attention.self.{part}").reshape(len(ids), heads, -1).swapaxes(0, 1)
                for part in ("query", "key", "value")
            )
            mixed = softmax(query @ key.swapaxes(1, 2) / key.shape[-1] ** 0.5) @ value
            mixed = dense(mixed.swapaxes(0, 1).reshape(h.shape), f"{layer}.attention.output.dense")
            h = norm(h + mixed, f"{layer}.attention.output")
            wide = dense(h, f"{layer}.intermediate.dense")
            wide *= 0.5 + 0.5 * np.tanh(0.7978845608 * wide * (1 + 0.044715 * wide * wide))  # GELU
            h = norm(h + dense(wide, f"{layer}.output.dense"), f"{layer}.output")
        return softmax(dense(h, "classifier"))
