"""Which arguments `bind` fills, and what it may not put into a path."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

from toolaware._support.json_schema import subschemas
from toolaware._support.spelling import plain_name
from toolaware.errors import ToolError
from toolaware.tools.context import ToolContext

Fill = Callable[[ToolContext], Any]


def bound_among(bind: Mapping[str, Fill], arguments: Iterable[str]) -> dict[str, Fill]:
    """Those that `bind` names in any spelling. To leave `userId` to a model would undo binding `user_id`."""
    by_spelling = {plain_name(name): fill for name, fill in bind.items()}
    return {
        name: bind.get(name, by_spelling[plain_name(name)])
        for name in arguments
        if plain_name(name) in by_spelling
    }


def bound_below(bind: Mapping[str, Fill], schema: Mapping[str, Any]) -> list[str]:
    """The names in `bind` that a model could still choose, as the fields of a nested value."""
    inner = (part.get("properties") for part in islice(subschemas(schema), 1, None))
    fields = {plain_name(name) for names in inner if isinstance(names, dict) for name in names}
    return sorted(name for name in bind if plain_name(name) in fields)


def for_paths(bind: Mapping[str, Fill]) -> dict[str, Fill]:
    """`bind`, refusing an id that would lead into another's folder, such as the user `ada/notes`."""
    return {name: partial(_without_path_ids, fill) if callable(fill) else fill for name, fill in bind.items()}


def _without_path_ids(fill: Fill, ctx: ToolContext) -> Any:
    value = fill(ctx)
    for given in (ctx.user.id, ctx.conversation_id or ""):
        is_a_path = "/" in given or given in (".", "..")
        if is_a_path and given.casefold() in str(value).casefold():
            raise ToolError(
                "This user has no usable folder: their id, or the conversation's, reads as a path. "
                "Bind a form of it that has no slash, such as its hash."
            )
    return value
