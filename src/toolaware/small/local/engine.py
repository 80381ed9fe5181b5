"""The network and its tokenizer: tokens in, the next token's logits out, with a cache for each phase."""

import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime
from jinja2.sandbox import SandboxedEnvironment
from llguidance import LLTokenizer
from numpy.typing import NDArray

from toolaware.small.local import files

_CHUNK = 64  # tokens read between two looks at whether the caller is still there
_ROOM = 512  # tokens by which a cache grows
_CACHES = 6


class Chat:
    """A checkpoint's tokenizer and chat template. Only the template can write a special token."""

    def __init__(self, source: Path) -> None:
        spec = json.loads((source / "tokenizer.json").read_bytes())
        settings = json.loads((source / "tokenizer_config.json").read_bytes())
        template = settings.get("chat_template") or (source / "chat_template.jinja").read_text("utf-8-sig")
        # Special tokens get names that nobody can guess, so "<|im_end|>" in a message is only text.
        secret, vocabulary, names, ids = secrets.token_hex(16), spec["model"]["vocab"], {}, {}
        for token in spec["added_tokens"]:
            if token["special"]:
                old, new = token["content"], f"<{secret}:{token['id']}>"
                vocabulary.pop(old, None)
                token["content"], vocabulary[new], names[old], ids[old] = new, token["id"], new, token["id"]
                template = template.replace(old, new)
        ends = {key: names.get(settings.get(key), "") for key in ("bos_token", "eos_token")}
        self._template = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
            template, ends
        )
        self.special = list(ids.values())
        self.tokenizer = LLTokenizer(json.dumps(spec), eos_token=ids[settings["eos_token"]])
        tokens = range(self.tokenizer.vocab_size)
        self.initials = np.array([self.tokenizer.decode_bytes([token])[:1] for token in tokens])

    def encode(self, messages: Iterable[tuple[str, str]]) -> list[int]:
        """The tokens of (role, text) pairs, up to where the model's answer starts."""
        turns = [{"role": role, "content": text} for role, text in messages if text]
        text = self._template.render(messages=turns, add_generation_prompt=True)
        return self.tokenizer.tokenize_bytes(text.encode(errors="replace"), parse_special=True)


@dataclass
class _Cache:
    """Keys and values of the tokens last read for one phase."""

    state: NDArray[np.float32]  # layer's keys or values, batch, head, token, width
    tokens: list[int] = field(default_factory=list)
    logits: NDArray[np.float32] | None = None

    def shared(self, tokens: list[int]) -> int:
        """How many of `tokens` need not be read again. The last one must, for its logits."""
        pairs = enumerate(zip(self.tokens, tokens[:-1], strict=False))
        return next((n for n, (old, new) in pairs if old != new), min(len(self.tokens), len(tokens) - 1))


class Engine:
    """A loaded model. It serves one thread at a time."""

    def __init__(self, repo: str, threads: int | None) -> None:
        source = files.fetch(repo)
        config = files.read_config(source)
        self.chat = Chat(source)
        self.context: int = config["max_position_embeddings"]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or 0
        # Spinning threads would take the cores from the host's own work.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            files.prepare(source, config), options, providers=["CPUExecutionProvider"]
        )
        _, heads, _, width = self._session.get_inputs()[-1].shape
        self._empty = np.zeros((2 * config["num_hidden_layers"], 1, heads, 0, width), np.float32)
        self._caches: dict[str, _Cache] = {}

    def logits(self, phase: str, tokens: list[int], check: Callable[[], None]) -> NDArray[np.float32]:
        """Scores for the token after `tokens`, reading only what no phase has. `check` may raise."""
        cache = self._caches.pop(phase, _Cache(self._empty))
        self._caches[phase] = cache  # last, as the most recently used
        if len(self._caches) > _CACHES:
            del self._caches[next(iter(self._caches))]
        if cache.logits is not None and cache.tokens == tokens:
            return cache.logits
        kept = cache.shared(tokens)
        nearest = max(self._caches.values(), key=lambda other: other.shared(tokens))
        if (more := nearest.shared(tokens)) > kept + _CHUNK:  # copying is far quicker than reading
            cache.state, kept = nearest.state[:, :, :, :more].copy(), more
        cache.tokens, cache.logits = tokens[:kept], None
        if (lacking := len(tokens) - cache.state.shape[3]) > 0:
            room = (0, lacking + -lacking % _ROOM)
            cache.state = np.pad(cache.state, ((0, 0), (0, 0), (0, 0), room, (0, 0)))
        for start in range(kept, len(tokens), _CHUNK):
            check()
            logits = self._read(cache, tokens[start : start + _CHUNK])
        cache.logits = logits
        return logits

    def _read(self, cache: _Cache, tokens: list[int]) -> NDArray[np.float32]:
        total = len(cache.tokens) + len(tokens)
        inputs = {"tokens": [tokens], "last": [total - 1], "total": total}
        arrays = {name: np.array(value, np.int32) for name, value in inputs.items()}
        binding = self._session.io_binding()
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for n, part in enumerate(cache.state):  # the same memory in and out, so nothing is copied
            value = onnxruntime.OrtValue.ortvalue_from_numpy(part)
            binding.bind_ortvalue_input(f"past{n}", value)
            binding.bind_ortvalue_output(f"present{n}", value)
        self._session.run_with_iobinding(binding)
        cache.tokens += tokens
        return np.array(binding.get_outputs()[0].numpy()).ravel()
