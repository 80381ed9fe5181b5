"""What an adapter says of another library's tool."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import ValidationError

from toolaware._support.json_schema import location
from toolaware.dto.attachments import Attachment
from toolaware.errors import ConfigError
from toolaware.tools.context import ToolContext
from toolaware.tools.schema import Problem
from toolaware.tools.signature import returned_by

NO_TURN = ToolContext()  # for a tool that is called directly
# The adapters take the result out of these, so their schemas are not the result's.
_WRAPPERS = re.compile(r"\b(?:ToolReturn|BinaryContent|BinaryImage|ToolOutput\w+|ToolMessage)\b")
_DATA_URL = re.compile(r"data:([^,]{1,200});base64,")


class Objection(NamedTuple):
    """A tool's own word on a call before it runs: a person must approve it, or with `refusal` it must not run."""

    refusal: str | None = None


class Foreign:
    """`handler` takes the arguments, bound ones too, as keywords. `options` are its settings under our names."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    handler: Callable[..., Any]
    options: dict[str, Any]
    function: Callable[..., Any] | None = None  # the one whose return type describes the result
    read_only = False
    always_asks = False
    may_object = False
    may_be_off = False
    needs_bound: Collection[str] = ()  # hidden parameters that only the host can fill
    takes_bound: Collection[str] = ()  # those, and the ones that have a default
    runs_alone = False

    @cached_property
    def returns(self) -> tuple[dict[str, Any] | None, set[str]]:
        """The schema of its result, and the names that its return type marks as `Untrusted`."""
        if self.function is None:
            return None, set()
        schema, marked = returned_by(self.function)
        is_unwrapped = _WRAPPERS.search(str(inspect.signature(self.function).return_annotation))
        return None if is_unwrapped else schema, marked

    async def is_on(self, ctx: ToolContext) -> bool:
        """Whether it is enabled in this turn. Asked only if it `may_be_off`."""
        return True

    async def objection(self, args: dict[str, Any], ctx: ToolContext) -> Objection | None:
        """Asked only if it `may_object`."""
        return None

    def validate(self, args: Mapping[str, Any]) -> object:
        """Raises `ValidationError` where the library's own validation would."""
        return None

    def problems(self, args: Mapping[str, Any], bound: Collection[str]) -> list[Problem]:
        """What its own validators find, apart from the arguments that code has yet to fill."""
        try:
            self.validate(args)
        except ValidationError as error:
            shown = self.parameters.get("properties", {})
            faults = (e for e in error.errors() if not _is_unfilled(e, shown, bound))
            return [Problem(f"{location(e['loc'])}: {e['msg']}", e["input"]) for e in faults]
        except Exception as error:
            return [Problem(f"checking the arguments raised {type(error).__name__}")]
        return []

    def check_options(self, bound: Collection[str], read_only: bool) -> None:
        known = [*self.parameters.get("properties", {}), *self.takes_bound]
        if (unknown := sorted(set(bound) - set(known))) and not self.parameters.get("additionalProperties"):
            raise ConfigError(f"bind names {unknown}, but {self.name}() takes only {known}.")
        if missing := sorted(set(self.needs_bound) - set(bound)):
            raise self.cannot_keep(
                f"has the injected parameter `{missing[0]}`",
                f"Fill it with tool(their_tool, bind={{{missing[0]!r}: lambda ctx: ...}}).",
            )
        if self.runs_alone and read_only:
            raise self.cannot_keep("is sequential, and reads run at the same time", "Pass read_only=False.")

    def cannot_keep(self, what: str, remedy: str) -> ConfigError:
        return ConfigError(f"Tool {self.name!r} {what}, which toolaware cannot provide for. {remedy}")


def attachment(data: str, media_type: str | None = None, name: str | None = None) -> Attachment | None:
    """The file in a data URL, or in base64 of a known type. `None` for all else: no address is fetched."""
    if found := _DATA_URL.match(data):
        data, media_type = data[found.end() :], found[1]
    try:
        return Attachment.model_validate({"data": data, "media_type": media_type, "name": name})
    except ValidationError:
        return None


def _is_unfilled(fault: Mapping[str, Any], shown: Collection[str], bound: Collection[str]) -> bool:
    if fault["type"] != "missing" or len(fault["loc"]) != 1:
        return False
    return fault["loc"][0] in bound or fault["loc"][0] not in shown
