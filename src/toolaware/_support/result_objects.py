"""The data inside other libraries' objects. Each is known by its class, and none of them is imported here."""

import inspect
import math
import sys
from collections.abc import Callable, Collection, Container, ItemsView, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple

from pydantic import BaseModel

from toolaware._support.json_values import MAX_RESULT_CHARS
from toolaware._support.spelling import plain_name

MAX_ITEMS = MAX_RESULT_CHARS // 4 + 1  # more than fit a result, so the walk still comes to state its cut
MAX_LOOK = 4  # levels of an object in which a masked field is looked for

Pairs = Iterable[tuple[Any, Any]]


class Fields(NamedTuple):
    """Named values. Unlike a dict's, the names can repeat."""

    pairs: Pairs


class Unusable(Exception):
    """The message ends a sentence about the object, and names the remedy."""

    def __init__(
        self, why: str = "has no JSON form. Return a dict, a list, text, a dataclass or a pydantic model."
    ) -> None:
        super().__init__(why)


class NotRun(Exception):
    """The object stands for work that is still to be done. The message ends a sentence about it."""

    def __init__(self, why: str = "was not run to its end. Await or run it inside the tool.") -> None:
        super().__init__(why)


def unpack(value: Any, parents: Container[int], masked: Collection[str]) -> Any:
    """The data in `value`, one level deep, or else `value`. `parents` has the ids of the objects around it."""
    kind = value.__class__  # a lazy proxy, such as Django's `request.user`, gives that of its object
    names = _names(kind)
    is_series = "pandas.Series" in names or "polars.Series" in names
    if is_series and plain_name(str(value.name)) in masked:
        return Fields([(value.name, _series(value) if "pandas.Series" in names else value.to_list())])
    if reader := next((_READERS[name] for name in names if name in _READERS), None):
        return reader(value)
    if "django.Model" in names:
        return _entity(_django_columns(value), _django_relations(value), parents)
    if hasattr(kind, "__mapper__") and "sqlalchemy" in sys.modules:
        state = sys.modules["sqlalchemy"].inspect(value)
        columns = _mapped_columns(value, state)
        if isinstance(value, BaseModel):  # SQLModel: now that it is loaded, it says itself what it shows
            return value
        loaded = (each.key for each in state.mapper.relationships if each.key in state.dict)
        return _entity(columns, ((name, state.dict[name]) for name in loaded), parents)
    if hasattr(kind, "__attrs_attrs__"):
        return Fields((field.name, getattr(value, field.name)) for field in kind.__attrs_attrs__)
    if isinstance(value, Mapping | BaseModel) or is_dataclass(value):
        return value
    if "pydantic.BaseModel" in names:  # of its first version
        return value.dict(by_alias=True)
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # as `dict()` reads it
        return Fields((key, value[key]) for key in value.keys())  # noqa: SIM118
    return value if hasattr(value, "_asdict") else _by_convention(value, masked)


def _by_convention(value: Any, masked: Collection[str]) -> Any:
    """The fields of an object of any other class, if it declares them or a mask needs them."""
    kind = type(value)
    if isinstance(value, ItemsView):
        return Fields(value)
    if hasattr(kind, "fetchone") and (columns := _columns(value, "description")):  # a database cursor
        return (_record(columns, row) for row in value)
    if hasattr(kind, "cursor_description"):  # a row of pyodbc's
        return Fields(zip(_columns(value, "cursor_description"), value, strict=True))
    if fields := _declared(value):
        return Fields((name, getattr(value, name)) for name in fields)
    if not masked or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return value
    # Its text or its items would show a masked field with no name. A collection's items keep their own names.
    if _holds(value, masked, 1 if isinstance(value, Iterable) else MAX_LOOK):
        public = [(name, item) for name, item in _attributes(value) if not name.startswith("_")]
        return Fields(public) if public else _refuse(value)
    return value


def _declared(value: Any) -> Collection[str]:
    kind = type(value)
    if not isinstance(value, tuple):
        return getattr(kind, "__struct_fields__", ())  # msgspec
    if hasattr(kind, "n_fields"):  # a named tuple that is written in C, such as `os.stat_result`
        return [name for name, member in vars(kind).items() if inspect.ismemberdescriptor(member)]
    return getattr(value, "_fields", ())


def _columns(value: Any, attribute: str) -> list[str]:
    return [column[0] for column in getattr(value, attribute, None) or ()]


def _record(columns: list[str], row: Any) -> Any:
    """A row factory may have made something else of the row already."""
    is_bare = type(row) in (tuple, list) or hasattr(row, "cursor_description")
    return Fields(zip(columns, row, strict=True)) if is_bare else row


def _attributes(value: Any) -> list[tuple[str, Any]]:
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    in_slots = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return list({**in_slots, **getattr(value, "__dict__", {})}.items())


def _holds(value: Any, masked: Collection[str], levels: int) -> bool:
    if not levels:
        return False
    if type(value) in (list, tuple, set):
        return any(_holds(item, masked, levels - 1) for item in value)
    fields = value.items() if isinstance(value, dict) else _attributes(value)
    return any(plain_name(str(name)) in masked or _holds(item, masked, levels - 1) for name, item in fields)


@lru_cache(maxsize=512)
def _names(kind: type) -> tuple[str, ...]:
    return tuple(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def _entity(columns: Pairs, relations: Pairs, parents: Container[int]) -> Fields:
    """A row with the rows that were loaded with it, less the way back to those that it stands in."""

    def leads_back(related: Any) -> bool:
        rows = related if isinstance(related, list | set) else [related]
        return any(id(row) in parents for row in rows)

    return Fields([*columns, *((name, related) for name, related in relations if not leads_back(related))])


def _mapped_columns(row: Any, state: Any) -> Pairs:
    """A commit expires the columns, which are then read again. Deferred ones stay unread."""
    left_out = () if state.key is None else state.unloaded - state.expired_attributes
    columns = (each for each in state.mapper.column_attrs if not each.deferred or each.key in state.dict)
    try:
        return [(each.key, getattr(row, each.key)) for each in columns if each.key not in left_out]
    except sys.modules["sqlalchemy"].exc.SQLAlchemyError as error:  # its session is closed, or is async
        raise Unusable(
            "has expired and cannot be loaded. Refresh it in its session, or set expire_on_commit=False."
        ) from error


def _django_columns(row: Any) -> Pairs:
    """Its fields that are not deferred, and its annotations."""
    deferred = row.get_deferred_fields()
    names = [field.attname for field in row._meta.concrete_fields if field.attname not in deferred]  # noqa: SLF001 (public in Django)
    names += [name for name in vars(row) if not name.startswith("_") and name not in names]
    return [(name, getattr(row, name)) for name in names]


def _django_relations(row: Any) -> Iterator[tuple[str, Any]]:
    for field in row._meta.get_fields():  # noqa: SLF001 (public in Django)
        if (field.many_to_one or field.one_to_one) and field.is_cached(row):
            yield field.name, field.get_cached_value(row)
    # Django has no public way to ask what was prefetched.
    for name, rows in vars(row).get("_prefetched_objects_cache", {}).items():
        yield name, list(rows)


def _sql_result(result: Any) -> Any:
    return result if getattr(result, "returns_rows", True) else {"rowcount": result.rowcount}


def _sql_row(row: Any) -> Any:
    return Fields(zip(row._fields, row, strict=True)) if len(row._fields) == len(row) else list(row)


def _frame(frame: Any) -> Iterator[Fields]:
    """A record for each row, with the index first unless it only counts the rows."""
    index, columns = frame.index, list(frame.columns)
    levels = [] if _only_counts(index) else ["index" if name is None else name for name in index.names]
    names = [*(f"index.{name}" if name in columns else name for name in levels), *columns]
    for label, *cells in frame.itertuples(name=None):
        labels = label if len(levels) > 1 else [label][: len(levels)]
        yield _labelled(zip(names, (*labels, *cells), strict=True))


def _series(series: Any) -> Any:
    return map(_cell, series) if _only_counts(series.index) else _labelled(islice(series.items(), MAX_ITEMS))


def _only_counts(index: Any) -> bool:
    is_plain = index.name is None and index.dtype.kind == "i"
    return is_plain and bool(index.equals(sys.modules["pandas"].RangeIndex(len(index))))


def _labelled(cells: Pairs) -> Fields:
    """A label of several levels, such as `("salary", "mean")`, nests, so that a mask on any level applies."""
    flat: list[tuple[Any, Any]] = []
    groups: dict[Any, list[tuple[Any, Any]]] = {}
    for label, cell in cells:
        first, *rest = label if isinstance(label, tuple) and label else (label,)
        if any(not isinstance(level, str) or level for level in rest):
            groups.setdefault(first, []).append((tuple(rest), cell))
        else:
            flat.append((first, _cell(cell)))
    return Fields([*flat, *((first, _labelled(group)) for first, group in groups.items())])


def _cell(value: Any) -> Any:
    """In pandas, NaN marks a missing value of any type."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _array(array: Any) -> Any:
    """`tolist()` would drop the names of a record's fields, and give fine times as bare counts."""
    if array.dtype.names or array.dtype.kind in "mM":
        return iter(array) if array.ndim else _scalar(array[()])
    return array[:MAX_ITEMS].tolist() if array.ndim else array.tolist()


def _scalar(value: Any) -> Any:
    if names := value.dtype.names:
        return Fields((name, value[name]) for name in names)
    if value.dtype.kind in "mM" and value != value:  # not a time
        return None
    if value.dtype.kind == "m" and not value.dtype.name.endswith(("[Y]", "[M]")):
        return float(value / type(value)(1, "s"))
    is_text = value.dtype.kind in "mM" or isinstance(value.item(), type(value))  # or too wide for Python
    return str(value) if is_text else value.item()


def _refuse(value: Any) -> None:
    raise Unusable


def _not_run(value: Any) -> None:
    if inspect.iscoroutine(value):
        value.close()  # or Python would warn of it once more
    raise NotRun


def _protobuf(message: Any) -> Any:
    as_json = import_module("google.protobuf.json_format").MessageToDict
    return as_json(message, preserving_proto_field_name=True)


_READERS: dict[str, Callable[[Any], Any]] = {
    "pandas.DataFrame": _frame,
    "pandas.Series": _series,
    "pandas.MultiIndex": lambda index: _frame(index.to_frame(index=False)),
    "pandas.NAType": lambda missing: None,
    "pandas.NaTType": lambda missing: None,
    "polars.DataFrame": lambda frame: frame.iter_rows(named=True),
    "polars.LazyFrame": lambda frame: frame.head(MAX_ITEMS).collect().iter_rows(named=True),
    "pyarrow.Table": lambda table: table.slice(0, MAX_ITEMS).to_pylist(),
    "pyarrow.RecordBatch": lambda batch: batch.slice(0, MAX_ITEMS).to_pylist(),
    "google.Message": _protobuf,
    "numpy.ndarray": _array,
    "numpy.generic": _scalar,
    "sqlalchemy.Result": _sql_result,
    "sqlalchemy.Row": _sql_row,
    "sqlite3.Row": lambda row: Fields(zip(row.keys(), row, strict=True)),
    "django.BaseManager": lambda manager: manager.all(),
    "django.FieldFile": lambda file: file.name,
    "types.SimpleNamespace": vars,
    # These can be iterated, but their parts are not what they mean.
    "collections.UserString": str,
    "django.Promise": str,
    "email.Message": str,
    "ipaddress.IPv4Network": str,
    "ipaddress.IPv6Network": str,
    "sqlalchemy.URL": str,
    "lxml._Element": _refuse,
    "requests.Response": _refuse,
    "xml.Element": _refuse,
    # These are work that nobody has done yet, or not all of.
    "builtins.coroutine": _not_run,
    "_asyncio.Future": _not_run,
    "concurrent.Future": _not_run,
    "contextlib._GeneratorContextManagerBase": _not_run,
    "sqlalchemy.UpdateBase": _not_run,
    "sqlalchemy.SelectBase": _not_run,
    "sqlalchemy.TextClause": _not_run,
    "celery.Signature": _not_run,
    "dask.Delayed": _not_run,
    "googleapiclient.HttpRequest": _not_run,
}
