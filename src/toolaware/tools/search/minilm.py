"""`embedder="local"`: all-MiniLM-L6-v2 with 8-bit weights on the CPU, through ONNX Runtime."""

import json
import os
import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from toolaware.errors import ConfigError, needs_extra

REPO = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 128  # the length that the model was trained on

_FEATURE = 'embedder="local"'


class MiniLM:
    """Downloads and loads the model on its first call."""

    def __init__(self) -> None:
        with needs_extra("search", _FEATURE):
            for module in ("onnxruntime", "tokenizers", "huggingface_hub"):
                if find_spec(module) is None:
                    raise ImportError(f"No module named {module!r}")
        self._lock = threading.Lock()
        self._loaded: tuple[Any, Any] | None = None

    def __call__(self, texts: list[str]) -> list[Any]:
        import numpy as np

        with self._lock:
            tokenizer, session = self._loaded = self._loaded or _load()
        vectors = []
        # One at a time: on a CPU, padding costs more than a batch saves.
        for text in texts:
            ids = tokenizer.encode(text).ids
            row = np.array([[*ids[:-1][: MAX_TOKENS - 1], ids[-1]]], dtype=np.int64)
            inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": row * 0}
            vectors.append(session.run(None, inputs)[0][0].mean(axis=0))
        return vectors


def _load() -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to Microsoft
    with needs_extra("search", _FEATURE):
        onnxruntime, tokenizers = import_module("onnxruntime"), import_module("tokenizers")
        download = import_module("huggingface_hub").hf_hub_download
    try:
        vocabulary, weights = download(REPO, "tokenizer.json"), download(REPO, "onnx/model_quantized.onnx")
    except Exception as error:
        raise ConfigError(
            f"{_FEATURE} could not download {REPO} ({type(error).__name__}). Allow access to huggingface.co, "
            "copy the model into the cache at HF_HOME, or pass your own function as embedder."
        ) from error
    plain = json.loads(Path(vocabulary).read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(plain))
    if hasattr(tokenizer, "compile"):  # from version 1 on
        tokenizer = tokenizer.compile()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # searches run side by side, and the host needs its other cores
    return tokenizer, onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
