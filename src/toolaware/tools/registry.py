"""The tools that a pipeline knows: its own, and those that its sources list."""

import asyncio
import logging
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from types import MappingProxyType, MethodType
from typing import Any, Literal, TypeAlias, TypeVar, cast

from toolaware._support import event_loop
from toolaware._support.logs import log
from toolaware._support.lru import LRU
from toolaware.errors import ConfigError
from toolaware.tools.context import ToolContext
from toolaware.tools.first_words import FirstWords
from toolaware.tools.foreign import adopt
from toolaware.tools.personal import PersonalSource
from toolaware.tools.search import Embedder, ToolSearch
from toolaware.tools.tool import OthersTool, Tool, ToolSource, from_foreign, tool

RESERVED_PREFIX = "toolaware."
PATIENCE_SECONDS = 1.0
MAX_USERS = 10_000  # whose own tools' first descriptions are kept

Registrable: TypeAlias = Tool | ToolSource | OthersTool | Callable[..., Any] | Iterable["Registrable"]
Item = TypeVar("Item", bound=Registrable)


class ToolRegistry:
    """Tools by name, with search. Any thread may change it while turns run.

    `len`, `in`, iteration and `get` see what `snapshot` does: the enabled tools. A name that is taken, or starts
    with `toolaware.`, is a `ConfigError`; if a source lists one, it is skipped with a warning.

    The search is BM25 over a tool's name, description and parameters. It splits `camelCase` and `snake_case`,
    ignores case and accents, and reduces words to English stems. Chinese, Japanese, Korean and Thai match by
    characters. It reads 2,000 characters of a query, and 4,000 of each field.

    Args:
        embedder: Adds similarity of meaning to that score. `"local"` is all-MiniLM-L6-v2, an English model that
            the first search downloads; it sets `ORT_DISABLE_TELEMETRY=1` unless you have set that. Or pass a
            function, sync or async, from up to 64 texts to their vectors; it sees queries unredacted. Tools are
            embedded by the first search that meets them, so with many, search once at start-up. If it fails, that
            search goes by words, and logs `embedder_failed`.
    """

    def __init__(self, tools: Registrable = (), embedder: Embedder | Literal["local"] | None = None) -> None:
        self._lock = threading.Lock()
        self._tools: dict[str, Tool] = {}
        self._disabled: set[str] = set()
        self._changed: frozenset[str] = frozenset()
        self._first_by_user: LRU[FirstWords] = LRU(MAX_USERS, weight=lambda *_: 0)
        self._sources: dict[int, _Listing] = {}
        self._views: tuple[Mapping[str, Tool], Mapping[str, Tool]] | None = None
        self._search = ToolSearch(lambda: self._current()[0], embedder)
        self.searches_by_meaning = embedder is not None
        self.register(tools)

    def register(self, item: Item, /, *more: Registrable) -> Item:
        """Add tools, functions, sources or iterables of them: all, or none. Works as a decorator."""
        found = list(_flatten((item, *more)))
        with self._lock:
            added: dict[str, Tool] = {}
            for new in found:
                if isinstance(new, Tool):
                    old = self._tools.get(new.name) or added.setdefault(new.name, new)
                    if old is not new:
                        raise ConfigError(
                            f"Two tools are named {new.name!r}: {_describe(old)} and {_describe(new)}. "
                            "Give one another name with @tool(name=...), or unregister the first."
                        )
            self._tools.update(added)
            for source in found:
                if not isinstance(source, Tool):
                    self._sources.setdefault(id(source), _Listing(source))
            self._views = None
        return item

    def unregister(self, name: str) -> None:
        """Remove a tool, if it is here. A source's tool returns when its list changes; `disable` lasts."""
        with self._lock:
            if self._tools.pop(name, None):
                self._views = None

    def disable(self, name: str) -> None:
        """Hide the tool of this name until `enable`, also if it is yet to be registered or listed."""
        with self._lock:
            if name in self._tools and name not in self._disabled:
                self._views = None
            self._disabled.add(name)

    def enable(self, name: str) -> None:
        """Offer a disabled tool again."""
        with self._lock:
            if name in self._tools and name in self._disabled:
                self._views = None
            self._disabled.discard(name)

    def snapshot(self) -> Mapping[str, Tool]:
        """The enabled tools in order of registration: read-only, and the same object until a change."""
        return self._current()[1]

    def get(self, name: str) -> Tool | None:
        """The enabled tool of this name."""
        return self.snapshot().get(name)

    def __len__(self) -> int:
        return len(self.snapshot())

    def __contains__(self, name: object) -> bool:
        return name in self.snapshot()

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.snapshot().values())

    @property
    def is_empty(self) -> bool:
        """Whether there is no tool, not even a disabled one, and no source that could list one."""
        return not self._tools and not self._sources

    @property
    def has_unlisted_source(self) -> bool:
        return any(listing.tools is None for listing in self._listings())

    def sources(self) -> list[ToolSource]:
        return [listing.source for listing in self._listings()]

    def personal_sources(self) -> list[PersonalSource]:
        """Those whose tools differ by user. Only a turn's own view, `for_turn`, has their tools."""
        return [listing.personal for listing in self._listings() if listing.personal]

    def for_turn(self) -> "ToolRegistry":
        """What one turn goes by. It is this registry, unless a source is personal."""
        return _TurnRegistry(self, self._first_by_user) if self._sources and self.personal_sources() else self

    def source_of(self, name: str) -> ToolSource | None:
        """The source that listed this tool, if one did."""
        return next((listing.source for listing in self._listings() if name in listing.names), None)

    def home_of(self, name: str) -> object:
        """Equal for the tools of one server, API or source, and for plain functions with one part before a dot."""
        origin = getattr(self._tools.get(name) or self.get(name), "origin", None)
        return (
            ("origin", origin)
            if origin
            else id(source)
            if (source := self.source_of(name)) is not None
            else name.partition(".")[:2]
        )

    def is_disabled(self, name: str) -> bool:
        return name in self._disabled

    def changed(self) -> frozenset[str]:
        """The tools that a source now describes in other words than it first did, or that a server has added since."""
        return self._changed

    async def search(self, query: str, k: int = 5, *, among: Container[str] | None = None) -> list[Tool]:
        """Up to `k` enabled tools that match, best first. `among` narrows the names before the cut."""
        if self._sources:
            await self._refresh([listing for listing in self._listings() if listing.tools is None])
        enabled = self.snapshot()
        if k <= 0 or not enabled:
            return []
        names = await self._search.best(query, k, lambda n: n in enabled and (among is None or n in among))
        return [enabled[name] for name in names]

    async def refresh(self, timeout: float | None = None) -> None:
        """Ask every source for its tools. One that fails loses its own; one that is late keeps its last."""
        if self._sources:
            await self._refresh(self._listings(), timeout)

    async def refresh_for(self, ctx: ToolContext, timeout: float | None = None) -> None:
        """`refresh` at the start of this user's turn. A source that has been listed before holds it only briefly."""
        if listings := self._listings():
            new = [listing for listing in listings if listing.tools is None]
            again = [self._refresh_briefly(each, timeout) for each in listings if each not in new]
            await asyncio.gather(self._refresh(new, timeout), *again)

    async def aclose(self) -> None:
        """Close every source, also if one of them fails to."""
        closing = (listing.source.aclose() for listing in self._listings())
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(outcome, BaseException):
                log(logging.WARNING, "tool_source_not_closed", error=type(outcome).__name__)

    def _current(self) -> tuple[Mapping[str, Tool], Mapping[str, Tool]]:
        """All tools, and the enabled ones. Search indexes all, so that a switch costs no embedding."""
        with self._lock:
            if self._views is None:
                enabled = {name: each for name, each in self._tools.items() if name not in self._disabled}
                self._views = dict(self._tools), MappingProxyType(enabled)
            return self._views

    def _listings(self) -> "list[_Listing]":
        with self._lock:
            return list(self._sources.values())

    async def _refresh(self, listings: "list[_Listing]", timeout: float | None = None) -> None:
        listings = [listing for listing in listings if not listing.personal]
        answers = await asyncio.gather(*(listing.ask(timeout) for listing in listings))
        # In order of registration, so that a clash is not settled by which server answered first.
        for listing, tools in zip(listings, answers, strict=True):
            if tools is not listing.tools:
                for name in self._replace(listing, tools):
                    log(logging.WARNING, "tool_skipped", tool=name, reason="its name is taken or reserved")

    async def _refresh_briefly(self, listing: "_Listing", timeout: float | None) -> None:
        """A slow answer still counts, for later turns."""
        refreshing = event_loop.detach(self._refresh([listing], timeout))
        await asyncio.wait([refreshing], timeout=PATIENCE_SECONDS)
        if refreshing.done():
            refreshing.result()

    def _replace(self, listing: "_Listing", tools: Sequence[Tool]) -> list[str]:
        """Swap a source's tools for a new list, and return the names that it may not have."""
        with self._lock:
            owned = {old.name for old in listing.tools or () if self._tools.get(old.name) is old}
            owned &= listing.names
            accepted: dict[str, Tool] = {}
            skipped = []
            for new in tools:
                taken = new.name in accepted or (new.name in self._tools and new.name not in owned)
                if taken or new.name.startswith(RESERVED_PREFIX):
                    skipped.append(new.name)
                else:
                    accepted[new.name] = new
            if accepted != {name: self._tools[name] for name in owned}:
                for name in owned - accepted.keys():
                    del self._tools[name]
                self._tools.update(accepted)
                self._views = None
            listing.tools, listing.names = tools, set(accepted)
            self._changed = self._changed - owned | listing.first.changed(accepted.values())
        return skipped


class _TurnRegistry(ToolRegistry):
    """The shared tools and one user's own, which no other turn can see. A name that both have is the shared tool's."""

    def __init__(self, shared: ToolRegistry, first_by_user: LRU[FirstWords]) -> None:
        super().__init__()
        self._first_by_user = first_by_user
        self._shared, self._own = shared, ToolRegistry()
        self._merged: tuple[object, object, Mapping[str, Tool]] = None, None, {}

    async def refresh_for(self, ctx: ToolContext, timeout: float | None = None) -> None:
        self._own = ToolRegistry(_ForUser(source, ctx) for source in self._shared.personal_sources())
        await asyncio.gather(self._shared.refresh_for(ctx, timeout), self._own.refresh(timeout))
        first = self._first_by_user.get(ctx.user.id) or self._first_by_user.put(ctx.user.id, FirstWords())
        self._changed = first.changed(self._own, or_added=False)  # a sign-in adds tools
        for name in filter(self._shared.__contains__, self._own.snapshot()):
            log(logging.WARNING, "tool_skipped", tool=name, reason="its name is taken or reserved")

    def snapshot(self) -> Mapping[str, Tool]:
        shared, own = self._shared.snapshot(), self._own.snapshot()
        if self._merged[0] is not shared or self._merged[1] is not own:
            added = {
                name: each for name, each in own.items() if name not in shared and not self.is_disabled(name)
            }
            self._merged = shared, own, MappingProxyType({**shared, **added})
        return self._merged[2]

    def __contains__(self, name: object) -> bool:
        return name in self.snapshot() and not self.is_disabled(str(name))

    @property
    def is_empty(self) -> bool:
        return False

    def sources(self) -> list[ToolSource]:
        return self._shared.sources()

    def source_of(self, name: str) -> ToolSource | None:
        return (self._shared if name in self._shared else self._own).source_of(name)

    def is_disabled(self, name: str) -> bool:
        return self._shared.is_disabled(name)

    def changed(self) -> frozenset[str]:
        return self._shared.changed() | self._changed

    async def search(self, query: str, k: int = 5, *, among: Container[str] | None = None) -> list[Tool]:
        """The best of each kind by turns, since the scores of two indexes cannot be compared."""
        visible = self.snapshot()
        own = {t.name for t in self._own if visible.get(t.name) is t and (among is None or t.name in among)}
        ranked = await self._own.search(query, k, among=own), await self._shared.search(query, k, among=among)
        return [each for pair in zip_longest(*ranked) for each in pair if each][: max(k, 0)]


class _ForUser:
    """A personal source as one user's turn sees it."""

    def __init__(self, source: PersonalSource, ctx: ToolContext) -> None:
        self._source, self._ctx = source, ctx

    async def list_tools(self) -> Sequence[Tool]:
        return await self._source.tools_for(self._ctx)

    async def aclose(self) -> None: ...


class _Listing:
    """A source, its last answer, and the names in that answer that were accepted."""

    def __init__(self, source: ToolSource) -> None:
        self.source = source
        self.personal = source if isinstance(source, PersonalSource) and source.is_personal else None
        self.tools: Sequence[Tool] | None = None
        self.names: set[str] = set()
        self.first = FirstWords()

    async def ask(self, timeout: float | None) -> Sequence[Tool]:
        try:
            async with asyncio.timeout(timeout) as waiting:
                tools = await self.source.list_tools()
        except ConfigError:
            raise
        except Exception as error:
            kind = type(self.source).__name__
            log(logging.WARNING, "tool_source_failed", source=kind, error=type(error).__name__)
            return (self.tools or ()) if waiting.expired() else ()
        if tools is not self.tools and not (
            isinstance(tools, Sequence) and all(isinstance(each, Tool) for each in tools)
        ):
            raise ConfigError(
                f"{type(self.source).__name__}.list_tools() must return a list of Tool objects. "
                "Make one of a function, or of another library's tool, with tool()."
            )
        return tools


def _flatten(item: object) -> Iterator[Tool | ToolSource]:
    if isinstance(item, Tool):
        yield _checked(item)
    elif isinstance(item, MethodType) and isinstance(item.__func__, Tool):  # `@classmethod` since Python 3.13
        yield _checked(item.__func__.__get__(item.__self__, cast(type, item.__self__)))
    elif isinstance(item, type):
        raise ConfigError(
            f"{item.__name__} is a class. Register an instance of it, or that instance's tools."
        )
    elif isinstance(item, ToolSource):
        yield item
    elif (found := adopt(item)) is not None:
        yield from (_checked(from_foreign(each)) for each in found)
    elif isinstance(item, Mapping) and item.get("type") == "function":
        raise ConfigError("A definition has nothing to run. Pass Tool.from_openai(definition, handler).")
    elif isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping):
        for each in item:
            yield from _flatten(each)
    elif callable(item):
        yield _checked(tool(item))
    else:
        raise ConfigError(
            f"A {type(item).__name__} is not a tool. Pass a function, a Tool(name=..., parameters=..., "
            "handler=...), a source such as MCPServer, or a list of those."
        )


def _checked(new: Tool) -> Tool:
    if new.name.startswith(RESERVED_PREFIX):
        raise ConfigError(f"Names that start with {RESERVED_PREFIX!r} are reserved. Rename {new.name!r}.")
    if new.is_method and not hasattr(new.handler, "__self__"):
        raise ConfigError(
            f"Tool {new.name!r} is a method with no `self` or `cls`. Take it from an instance, "
            "or mark it @classmethod and take it from its class."
        )
    return new


def _describe(each: Tool) -> str:
    handler = (each.foreign and each.foreign.function) or each.handler
    handler = handler if hasattr(handler, "__qualname__") else type(handler)
    return f"one from {each.origin}" if each.origin else f"{handler.__module__}.{handler.__qualname__}"
