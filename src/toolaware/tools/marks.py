"""The `Untrusted` marks in a return type, read from the type itself: a serializer can take one out of its schema."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from toolaware.tools.untrusted import Untrusted


def marked_names(hint: Any) -> set[str]:
    """The names of the marked fields. The empty one stands for the result as a whole."""
    names, seen, pending = set(), set(), [("", hint)]
    while pending:
        name, part = pending.pop()
        if part is Untrusted or isinstance(part, Untrusted):
            names.add(name)
        pending += [(name, inner) for inner in get_args(part)]
        kind = get_origin(part) or part
        if isinstance(kind, type) and kind not in seen:
            seen.add(kind)
            pending += _fields(kind)
    return names


def _fields(kind: type) -> Iterator[tuple[str, Any]]:
    if issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            if not field.exclude:
                yield field.serialization_alias or name, field.rebuild_annotation()
        return
    # What cannot be resolved has no schema either, and so declares nothing.
    with suppress(NameError, TypeError):
        yield from get_type_hints(kind, include_extras=True).items()


def with_lost(declared: Sequence[str] | None, names: set[str]) -> Sequence[str] | None:
    """`declared`, and those of these names that it lacks."""
    if "" in names:
        return None
    if not names or isinstance(declared, str):
        return declared
    lost = names - {path.rpartition(".")[2] for path in declared or ()}
    return [*(declared or ()), *sorted(lost)]
