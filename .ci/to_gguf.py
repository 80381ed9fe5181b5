"""Write SmolLM2 and SmolVLM checkpoints as GGUF: `to_gguf.py FOLDER REPO...`. A file that exists is kept.

llama.cpp's own converter is not in its package and needs PyTorch, and Ollama's does not know SmolVLM.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (it teaches numpy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

Q8 = gguf.GGMLQuantizationType.Q8_0


@contextmanager
def writing(path, architecture):
    writer = gguf.GGUFWriter(part := path.with_suffix(".part"), architecture)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    part.rename(path)


def add(writer, name, weights):
    weights = weights.astype(np.float32)
    if weights.ndim == 2 and "position" not in name:
        writer.add_tensor(name, gguf.quantize(weights, Q8), raw_dtype=Q8)
    else:
        writer.add_tensor(name, weights)


def write_text_model(writer, config, tensors):
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors.items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not a head's two halves
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        add(writer, names.get_name(name.replace("text_model.", ""), (".weight",)), weights)


def write_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def write_projector(writer, config, tensors):
    vision = config["vision_config"]
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"])  # one tile and not 16, which take minutes
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, weights in tensors.items():
        add(writer, names.get_name(name, (".weight", ".bias")), weights)


def convert(repo, path):
    folder = Path(
        snapshot_download(repo, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
    )
    config, tensors = (
        json.loads((folder / "config.json").read_bytes()),
        load_file(folder / "model.safetensors"),
    )
    if sight := [name for name in tensors if name.startswith(("model.vision_model", "model.connector"))]:
        with writing(path.with_suffix(".mmproj.gguf"), "clip") as writer:
            write_projector(writer, config, {name: tensors.pop(name) for name in sight})
    with writing(path, "llama") as writer:
        write_text_model(writer, config.get("text_config", config), tensors)
        write_tokenizer(writer, folder)


if __name__ == "__main__":
    for repo in sys.argv[2:]:
        if not (path := Path(sys.argv[1], f"{repo.partition('/')[2]}.gguf")).exists():
            convert(repo, path)
