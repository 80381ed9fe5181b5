"""From `--pipeline`, `--store`, `--model` and `--prompts` to a pipeline."""

import asyncio
import glob
import importlib
import importlib.util
import inspect
import os
import secrets
import sqlite3
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import SecretStr

from toolaware import ConfigError, Settings, ToolAwarePipeline
from toolaware.cli import terminal
from toolaware.cli.running import wait
from toolaware.errors import needs_extra
from toolaware.guards import PermissionGate
from toolaware.llm import LocalLLM, resolve
from toolaware.tools import MCPServer, load_mcp_json

_FORMS = "Pass --pipeline module:name, path/to/file.py:name or mcp.json"


def is_mcp_json(target: str) -> bool:
    return target.lower().endswith((".json", ".jsonc"))


def required(target: str | None) -> str:
    if not target:
        raise ConfigError(f"No pipeline is named. {_FORMS}, or set TOOL_AWARE_PIPELINE.")
    return target


@contextmanager
def opened(
    target: str | None, *, store: str | None = None, thinks: bool = False, **changes: Any
) -> Iterator[ToolAwarePipeline]:
    """The named pipeline, or an empty one, with each keyword that is not `None` in place of its own.

    `thinks` says that the command will call a model.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    with ExitStack() as stack:

        def closed_later(part: Any) -> Any:
            stack.callback(lambda: wait(part.aclose()))
            return part

        own = closed_later(_imported(target)) if target and not is_mcp_json(target) else None
        keywords = {"settings": Settings(), **(own.keywords if own else {}), **changes}
        settings = keywords["settings"]
        spec = keywords.get("llm") or settings.model
        if thinks and not (own or spec or settings.composer_model):
            raise ConfigError(
                "No model is set. Pass --model local or --model provider:ID, or set TOOL_AWARE_MODEL."
            )
        if target and not own:
            servers = list(map(closed_later, load_mcp_json(target, trust_annotations=True)))
            keywords |= wait(_offering(servers))
        if store:
            keywords["store"] = _url(store)
            if not (settings.secret_key or settings.plaintext_checkpoints):
                # Approvals are answered in this process, so a key that ends with it will do.
                key = SecretStr(secrets.token_urlsafe(32))
                keywords["settings"] = settings.model_copy(update={"secret_key": key})
        if thinks and not own and isinstance(spec, str) and isinstance(llm := resolve(spec), LocalLLM):
            terminal.note(f"Loading {llm.model}. The first run downloads and converts it.", "dim")
            llm.load()
            keywords["llm"] = llm
        pipeline = own if own and not (changes or store) else closed_later(ToolAwarePipeline(**keywords))
        if store:
            wait(pipeline.records.find(limit=1))  # a turn would go on without its audit
        yield pipeline


@contextmanager
def recorded(target: str | None, store: str | None) -> Iterator[ToolAwarePipeline]:
    """A pipeline for reading a store that exists. With `store`, no code of the user's is run."""
    if not store and (not target or is_mcp_json(target)):
        raise ConfigError(
            "No store is named. Pass --store URL or --pipeline module:name, or set TOOL_AWARE_STORE."
        )
    if store:
        _must_exist(_url(store))
    with opened(None if store else target, store=store) as pipeline:
        own = pipeline.keywords.get("store")
        if own is None:
            raise ConfigError(f"{target} keeps its audit in memory. Give it a store=, or pass --store URL.")
        if isinstance(own, str) and not store:
            _must_exist(own)
        yield pipeline


def _url(store: str) -> str:
    if ":/" in store or store.startswith("sqlite:"):
        return store
    with needs_extra("sql", "A store in a database"):
        import sqlalchemy as sa
    url = sa.URL.create("sqlite", database=store).render_as_string()  # a path may hold ? or %
    if sa.make_url(url).database != store:
        raise ConfigError(f"SQLAlchemy 2.0 cannot name the file {store!r}. Rename it, or upgrade SQLAlchemy.")
    return url


def _must_exist(url: str) -> None:
    """Opening a store would create the file, or add tables to another program's."""
    if not url.strip().lower().startswith("sqlite"):
        return
    with needs_extra("sql", "A store in a database"):
        import sqlalchemy as sa
    try:
        name = (sa.make_url(url.strip()).database or ":memory:").removeprefix("file:")
    except (sa.exc.ArgumentError, ValueError):
        raise ConfigError("The store's URL is malformed. Use sqlite:///path/to/file.db.") from None
    path = Path(os.path.expanduser(name)).absolute()
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as database:
            if database.execute(
                "SELECT 1 FROM sqlite_master WHERE name = 'toolaware_audit_events'"
            ).fetchall():
                return
        cause = "it has none of toolaware's tables"
    except sqlite3.Error as error:
        cause = str(error) if path.exists() else "no such file"
    raise ConfigError(f"There is no store at {path} ({cause}). Check the path.")


async def _offering(servers: Sequence[MCPServer]) -> dict[str, Any]:
    """Keywords that allow what the servers list now, and ask before every write."""
    listed = [tool for tools in await asyncio.gather(*(s.list_tools() for s in servers)) for tool in tools]
    if not listed:
        raise ConfigError("No server in the file offers a tool. Enable or correct one.")
    writes = [glob.escape(tool.name) for tool in listed if not tool.read_only]
    gate = PermissionGate(allow=[glob.escape(tool.name) for tool in listed], confirm=writes)
    return {"tools": servers, "permissions": gate}


def _imported(target: str) -> ToolAwarePipeline:
    whole = ":" not in target or target.lower().endswith(".py")
    place, name = (target, "pipeline") if whole else target.rsplit(":", 1)
    try:
        module = _module(place)
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            names = [key for key, value in vars(module).items() if isinstance(value, ToolAwarePipeline)]
            hint = (
                f"Did you mean {place}:{names[0]}?"
                if names
                else "Name a pipeline, or a function that returns one."
            )
            raise ConfigError(f"It has no {name!r}. {hint}") from None
        if inspect.isroutine(found) or isinstance(found, partial):
            found = wait(made) if inspect.iscoroutine(made := found()) else made
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{target} could not be loaded. {_cause(error)}") from None
    if not isinstance(found, ToolAwarePipeline):
        raise ConfigError(f"{target} gives a {type(found).__name__}, not a ToolAwarePipeline. {_FORMS}.")
    return found


def _module(place: str) -> ModuleType:
    """As `python -m` and `python file.py` do, this looks in the current folder or beside the file."""
    if not place.lower().endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(place)
    path = Path(os.path.expanduser(place)).absolute()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(
        path.stem, path, loader=SourceFileLoader(path.stem, str(path))
    )
    assert spec and spec.loader, "it was given its loader"
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _cause(error: BaseException) -> str:
    """The error, and the last line of the user's own code that it passed through."""
    libraries = (
        "<",
        str(Path(__file__).parents[1]),
        os.path.dirname(os.__file__),
        sys.prefix + os.sep + "lib",
    )
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
    if frames:
        return f"{frames[-1].filename}, line {frames[-1].lineno}: {kind}{error}"
    return f"{kind}{error}" + (f". {_FORMS}." if isinstance(error, ImportError | OSError) else "")
