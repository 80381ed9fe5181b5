"""Get a model's files: download the checkpoint, and convert it once into a cache folder."""

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download

from toolaware.errors import ConfigError

_FORMAT = 1  # of what `graph.build` writes; a new number makes every machine convert again
_WANTED = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model*.safetensors",
]
_ELSEWHERE = "Serve it with Ollama or llama.cpp and use an 'ollama:' or 'compatible:' model."


def fetch(repo: str) -> Path:
    """The folder that holds the checkpoint, which is downloaded unless `repo` is that folder."""
    if repo.endswith(".gguf"):
        raise ConfigError(f"The local model reads safetensors, and {repo} is a GGUF file. {_ELSEWHERE}")
    if Path(repo).expanduser().is_dir():
        return Path(repo).expanduser()
    with suppress(Exception):  # a whole copy is used as it is, without the network or a progress bar
        cached = Path(snapshot_download(repo, allow_patterns=_WANTED, local_files_only=True))
        if _converted(cached, read_config(cached)).exists():
            return cached
    try:
        return Path(snapshot_download(repo, allow_patterns=_WANTED))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
        raise ConfigError(
            f"{repo} is not a folder, and its download from Hugging Face was refused or failed "
            f"({type(error).__name__}: {' '.join(str(error).split())[:200]}). Check the name and the "
            "network, set HF_TOKEN for a gated model or HF_ENDPOINT for a mirror, give the model's folder "
            "(local:/path/to/folder), or set TOOL_AWARE_MODEL to a hosted model."
        ) from error


def read_config(source: Path) -> dict[str, Any]:
    """The checkpoint's `config.json`, if `graph.build` can make what it describes."""
    config: dict[str, Any] = json.loads((source / "config.json").read_bytes())
    unusual = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
    if config.get("model_type") != "llama" or unusual:
        found = ", ".join([str(config.get("model_type")), *unusual])
        raise ConfigError(f"The local model runs plain Llama models, and {source} is {found}. {_ELSEWHERE}")
    return config


def _converted(source: Path, config: dict[str, Any]) -> Path:
    shards = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime) for p in source.glob("*.safetensors")]
    if not shards:
        raise ConfigError(f"{source} holds no .safetensors weights. {_ELSEWHERE}")
    key = hashlib.sha256(json.dumps([_FORMAT, config, sorted(shards)]).encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE) / "toolaware" / key


def prepare(source: Path, config: dict[str, Any]) -> Path:
    """The path of the converted graph. A folder appears whole or not at all, whoever else is converting."""
    target = _converted(source, config)
    if not target.exists():
        from toolaware.small.local.graph import build

        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            (built := Path(scratch) / target.name).mkdir()
            build(source, config, built)
            try:
                built.rename(target)
            except OSError:
                if not target.exists():
                    raise
    return target / "model.onnx"
