"""A server's definitions as `Tool`s, under the host's options."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from toolaware.dto.people import names
from toolaware.errors import ConfigError, OutcomeUnknown, ToolError
from toolaware.tools.binding import bound_among, bound_below
from toolaware.tools.context import ToolContext
from toolaware.tools.masks import mask
from toolaware.tools.mcp import results
from toolaware.tools.mcp.catalogue import Catalogue
from toolaware.tools.tool import Tool, ToolOptions
from toolaware.tools.wording import SourceOptions, Wording

if TYPE_CHECKING:
    from mcp import types


class Definitions:
    """Raises `ValueError` or `ConfigError` for a bad option, so that it does not show later as a skipped tool."""

    def __init__(
        self,
        name: str,
        call: "Callable[[types.Tool, bool, dict[str, Any], ToolContext], Awaitable[Any]]",
        warn: Callable[..., None],
        read_only: Sequence[str] | bool,
        trust_annotations: bool,
        include_tools: Sequence[str],
        exclude_tools: Sequence[str],
        options: SourceOptions,
    ) -> None:
        self._name, self._call, self._warn = name, call, warn
        self._trust_annotations, self._options = trust_annotations, options
        self._read_only = _globs("read_only", ("*",) if read_only is True else read_only or ())
        self._include = _globs("include_tools", include_tools)
        self._exclude = _globs("exclude_tools", exclude_tools)
        if unknown := options.keys() - SourceOptions.__optional_keys__:
            raise ValueError(f"there is no option {min(unknown)!r}. Remove it")
        self._wording = Wording(self._name, options)
        Tool(f"{self._name}.*", handler=call, **self._wording.options(options, "*"))

    def adopt(
        self,
        catalogue: Catalogue,
        definitions: "list[types.Tool]",
        malformed: list[str],
        with_resources: bool,
    ) -> None:
        """An unchanged definition keeps its `Tool`, so that a registry indexes only what is new."""
        from toolaware.tools.mcp import resources

        known: dict[str, Tool] = {}
        tools: dict[str, Tool] = {}
        skipped = [
            (name, "its definition breaks the MCP schema") for name in filter(self._is_wanted, malformed)
        ]
        offered = [(definition, False) for definition in definitions if self._is_wanted(definition.name)]
        offered += [(resources.LIST, True), (resources.READ, True)] if with_resources else []
        for definition, is_resource in offered:
            try:
                key = repr((definition, is_resource))
                if definition.name in tools:
                    raise ConfigError("an earlier tool has the same name")
                known[key] = tools[definition.name] = catalogue.known.get(key) or self._tool(
                    definition, is_resource
                )
            except (ConfigError, RecursionError) as error:
                skipped.append((definition.name, str(error)))
        if skipped != catalogue.skipped:  # a server may be listed for every turn
            for name, reason in skipped:
                self._warn("mcp_tool_skipped", tool=name[:200], error=reason)
        catalogue.known, catalogue.skipped = known, skipped
        if tuple(tools.values()) != catalogue.tools:
            catalogue.tools = tuple(tools.values())
            for name in self._options.get("bind", {}):
                if not any(bound_among(tool.bind, [name]) for tool in catalogue.tools):
                    self._warn("mcp_bind_unused", error=f"no tool has an argument {name!r}")
            for key in self._wording.unused(tool.name for tool in catalogue.tools):
                self._warn(
                    "mcp_wording_unused",
                    error=f"title, preview or untrusted names {key!r}, which fits no tool",
                )

    def _is_wanted(self, tool: str) -> bool:
        return _matches(tool, self._include) and not _matches(tool, self._exclude)

    def _tool(self, definition: "types.Tool", is_resource: bool) -> Tool:
        if not definition.name.strip():
            raise ConfigError("it has no name")
        if definition.execution and definition.execution.task_support == "required":
            raise ConfigError("it runs only as an MCP task, which is not supported")
        claimed = definition.annotations is not None and definition.annotations.read_only_hint is True
        read_only = (
            is_resource or (claimed and self._trust_annotations) or _matches(definition.name, self._read_only)
        )

        masks = _with_prose(self._options.get("masks", {}))

        # Servers do name their own arguments `ctx` and `context`.
        async def call(*, _toolaware_context: ToolContext | None = None, **args: Any) -> Any:
            context = _toolaware_context or ToolContext()
            try:
                return await self._call(definition, is_resource, args, context)
            except OutcomeUnknown as error:
                if read_only and error.retryable:  # a read that got a 5xx has plainly failed
                    raise ToolError(error.message, True, error.retry_after) from None
                raise
            except ToolError as error:
                lines = error.message.split("\n")  # a structured result is one of them
                if (shown := mask(lines, masks, context.user.roles)) != lines:
                    raise ToolError("\n".join(shown)) from None
                raise

        options: ToolOptions = {
            "open_world": True,
            "output_schema": results.value_schema(definition.output_schema),
        }
        title = definition.title or (definition.annotations.title if definition.annotations else None)
        options.update(self._wording.options(self._options, definition.name, title))
        options["masks"] = masks
        arguments, bind = definition.input_schema.get("properties"), options.get("bind", {})
        if nested := bound_below(bind, definition.input_schema):
            raise ConfigError(f"bind cannot fill {nested} inside a nested value, so a model could choose it")
        options["bind"] = bound_among(bind, arguments if isinstance(arguments, dict) else ())
        return Tool(
            f"{self._name}.{definition.name}",
            definition.description or definition.title or "",
            definition.input_schema,
            call,
            read_only,
            origin=f"mcp:{self._name}",
            **options,
        )


def _with_prose(masks: Mapping[str, Sequence[str]]) -> Mapping[str, Sequence[str]]:
    """Text beside a structured result may tell any of its fields, so it is for those who may see them all."""
    if not masks:
        return masks
    roles = set.intersection(*(set(names(allowed)) for allowed in masks.values()))
    return {results.BESIDE: sorted(roles), **masks}


def _globs(keyword: str, given: Sequence[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        raise ValueError(f"{keyword} takes a list of globs. Pass [{given!r}]")
    return tuple(given)


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)
