"""An output schema in a few words, so that a planner can write a path into the result."""

from collections.abc import Mapping
from typing import Any

from toolaware._support.json_schema import target

MAX_SHAPE_CHARS = 600


def shape(schema: Mapping[str, Any] | None) -> str:
    """Such as `{events: [{id: string}]}`. Deep levels give way first; nothing, if there is no field to name."""
    for depth in range(6, 0, -1):
        text = _shape(schema, schema or {}, depth, [MAX_SHAPE_CHARS])
        if len(text) <= MAX_SHAPE_CHARS:
            break
    return text[:MAX_SHAPE_CHARS] if "{" in text else ""


def _shape(node: Any, root: Mapping[str, Any], depth: int, budget: list[int]) -> str:
    budget[0] -= 1
    if not isinstance(node, Mapping) or budget[0] < 0:
        return "any"
    if isinstance(ref := node.get("$ref"), str):
        try:
            return _shape(target(root, ref), root, depth, budget) if budget[0] % 100 else "any"
        except LookupError:
            return "any"
    if isinstance(options := node.get("anyOf") or node.get("oneOf") or node.get("allOf"), list):
        return _shape(next((o for o in options if o != {"type": "null"}), None), root, depth, budget)
    if isinstance(fields := node.get("properties"), Mapping) and fields and depth:
        return "{" + ", ".join(f"{k}: {_shape(v, root, depth - 1, budget)}" for k, v in fields.items()) + "}"
    if "items" in node and depth:
        return f"[{_shape(node['items'], root, depth, budget)}]"
    kind = node.get("type", "any")
    return str(kind[0] if isinstance(kind, list) and kind else kind)
