"""Turn a Llama checkpoint into a quantised ONNX graph, with neither PyTorch nor a compiler."""

from collections.abc import Mapping
from contextlib import ExitStack
from math import gcd
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 of the checkpoints)
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper, save_model
from safetensors import safe_open

_CONTRIB = "com.microsoft"
# Without VNNI, x86 adds two products in 16 bits: 2 * 255 * 64 is the most that cannot overflow.
_WEIGHT_LEVELS = 64


def _rotation(columns: int) -> NDArray[np.float32]:
    """An orthonormal Hadamard matrix whose size divides `columns`."""
    matrix = np.ones((1, 1))
    while len(matrix) < gcd(columns, 128):
        matrix = np.kron(matrix, [[1, 1], [1, -1]]) / 2**0.5
    return matrix.astype(np.float32)


class _Graph:
    """Nodes in memory; weights go straight to a file, so that only one matrix is held at a time."""

    def __init__(self, checkpoint: Mapping[str, Any], data: BinaryIO, epsilon: float) -> None:
        self.checkpoint, self.data, self.epsilon = checkpoint, data, epsilon
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []

    def weight(self, name: str) -> NDArray[np.float32]:
        return np.asarray(self.checkpoint[f"{name}.weight"].get_tensor(f"{name}.weight"), np.float32)

    def constant(self, array: NDArray[Any]) -> str:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"w{len(self.tensors)}", dims=array.shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        self.data.write(bytes(-self.data.tell() % 65536))  # aligned, so that it can be mapped
        for key, value in ("location", "weights"), ("offset", self.data.tell()), ("length", array.nbytes):
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.tobytes())
        self.tensors.append(tensor)
        return tensor.name

    def node(self, kind: str, *inputs: str, also: tuple[str, ...] = (), **attributes: Any) -> str:
        output = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output, *also], **attributes))
        return output

    def norm(self, x: str, name: str) -> str:
        scale = self.constant(self.weight(name))
        return self.node("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=self.epsilon)

    def literal(self, value: Any, dtype: type[np.generic]) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def linear(self, x: str, *names: str) -> str:
        """`x` times the named matrices side by side, in 8-bit integers.

        One scale for each row is the fastest kernel there is, but a few huge activations would drown the
        rest. Rotating both sides alike spreads those out and leaves the product as it was.
        """
        matrix = np.concatenate([self.weight(name) for name in names])
        columns = matrix.shape[1]
        turn = _rotation(columns)
        matrix = (matrix.reshape(-1, len(turn)) @ turn).reshape(-1, columns)
        scales = np.maximum(matrix.max(axis=1), -matrix.min(axis=1)) / _WEIGHT_LEVELS + 1e-12
        matrix /= scales[:, None]
        rows, transposed = np.rint(matrix, out=matrix).astype(np.int8), np.empty(matrix.shape[::-1], np.int8)
        for n in range(0, len(rows), 256):  # in strips that fit the CPU's cache: several times quicker
            transposed[:, n : n + 256] = rows[n : n + 256].T
        levels = self.constant(transposed)

        x = self.node("Reshape", x, self.literal([-1, len(turn)], np.int64))
        x = self.node("MatMul", x, self.constant(turn))
        x = self.node("Reshape", x, self.literal([1, -1, columns], np.int64))
        peak = self.node("ReduceMax", self.node("Abs", x), self.literal([-1], np.int64))
        step, zero = self.literal(1 / 127, np.float32), self.literal(128, np.uint8)
        x = self.node("QuantizeLinear", self.node("Div", x, peak), step, zero)
        x = self.node("MatMulIntegerToFloat", x, levels, step, self.constant(scales), zero, domain=_CONTRIB)
        return self.node("Mul", x, peak)


def build(source: Path, config: Mapping[str, Any], target: Path) -> None:
    """Write `model.onnx` and `weights` into `target`. The graph gives the logits after its last token."""
    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    layers = range(config["num_hidden_layers"])
    angles = np.outer(
        np.arange(config["max_position_embeddings"]),
        config["rope_theta"] ** -(np.arange(0, width, 2) / width),
    )
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "numpy")) for path in source.glob("*.safetensors")]
        checkpoint = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        g = _Graph(checkpoint, stack.enter_context((target / "weights").open("wb")), config["rms_norm_eps"])
        rotary = [g.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        embedding = g.constant(g.weight("model.embed_tokens").astype(np.float16))
        x = g.node("Cast", g.node("Gather", embedding, "tokens"), to=TensorProto.FLOAT)
        for n in layers:
            at = f"model.layers.{n}"
            qkv = g.linear(g.norm(x, f"{at}.input_layernorm"), *(f"{at}.self_attn.{p}_proj" for p in "qkv"))
            attended = g.node(
                "GroupQueryAttention",
                *(qkv, "", "", f"past{2 * n}", f"past{2 * n + 1}", "last", "total", *rotary),
                also=(f"present{2 * n}", f"present{2 * n + 1}"),
                domain=_CONTRIB,
                num_heads=heads,
                kv_num_heads=config["num_key_value_heads"],
                do_rotary=1,
            )
            x = g.node("Add", x, g.linear(attended, f"{at}.self_attn.o_proj"))
            y = g.norm(x, f"{at}.post_attention_layernorm")
            y = g.linear(y, f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj")
            gate = g.node("Split", y, also=(f"up{n}",), axis=-1, num_outputs=2)
            y = g.node("Mul", g.node("QuickGelu", gate, domain=_CONTRIB, alpha=1.0), f"up{n}")  # SiLU
            x = g.node("Add", x, g.linear(y, f"{at}.mlp.down_proj"))
        x = g.norm(g.node("Gather", x, g.literal([-1], np.int64), axis=1), "model.norm")
        head = "lm_head" if "lm_head.weight" in checkpoint else "model.embed_tokens"
        g.nodes.append(helper.make_node("Identity", [g.linear(x, head)], ["logits"]))

    port, caches = helper.make_tensor_value_info, range(2 * len(layers))
    cache = [1, config["num_key_value_heads"], "room", width]
    shapes: dict[str, list[int | str]] = {"tokens": [1, "new"], "last": [1], "total": []}
    inputs = [port(name, TensorProto.INT32, shape) for name, shape in shapes.items()]
    inputs += [port(f"past{n}", TensorProto.FLOAT, cache) for n in caches]
    outputs = [port("logits", TensorProto.FLOAT, [1, 1, config["vocab_size"]])]
    outputs += [port(f"present{n}", TensorProto.FLOAT, cache) for n in caches]
    graph = helper.make_graph(g.nodes, "llama", inputs, outputs, g.tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    save_model(helper.make_model(graph, opset_imports=opsets, ir_version=10), target / "model.onnx")
