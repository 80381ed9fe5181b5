"""How a tool pauses its turn for something that only the user can give."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

from pydantic import JsonValue

from toolaware._support.json_values import CUT_NOTE, as_json
from toolaware.dto.base import DTO
from toolaware.dto.requests import UserRequest
from toolaware.errors import ConfigError, ToolError
from toolaware.tools.schema import ArgumentSchema

MAX_REQUEST_CHARS = 50_000  # of a message and its form together, and of an answer
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S+")


class Asked(DTO):
    """A request, and how its step goes on.

    `begun`: the call is still open at the other end, so a write may yet take effect. `hears_decline`: the tool
    is called again after a decline too. `stands_in`: the tool only holds the place of others until the answer.
    """

    request: UserRequest
    state: JsonValue = None
    begun: bool = False
    hears_decline: bool = False
    stands_in: bool = False


class NeedsUser(ToolError):
    """Raise it before anything is done, to have the user fill in `form`, a JSON Schema, or visit `url`.

    The turn pauses. If the user accepts, the tool is called again with the same arguments, and `ctx.answer` has
    their values and `state`. If they decline, it is not.
    """

    def __init__(
        self,
        message: str,
        *,
        form: Mapping[str, Any] | None = None,
        url: str | None = None,
        state: JsonValue = None,
    ) -> None:
        """Raises `ValueError` for a request that could not be shown or answered."""
        super().__init__(message)
        if len(as_json([message, form])) > MAX_REQUEST_CHARS:
            raise ValueError(f"a message and its form may have {MAX_REQUEST_CHARS:,} characters")
        try:
            shown = ArgumentSchema("form", form or {}).shown if form is not None or url is None else None
        except ConfigError:
            raise ValueError("the form is not a valid JSON Schema of an object") from None
        request = UserRequest(kind="form" if url is None else "link", message=message, url=url, form=shown)
        self.asked = Asked(request=request, state=state)

    def on_behalf_of(self, source: str, *, sign_in: bool = False, **how: bool) -> Self:
        """For a source of tools: say whose request it is, and set the flags of `Asked`."""
        changes = {"source": source} | ({"kind": "sign_in", "message": ""} if sign_in else {})
        self.asked = self.asked.model_copy(
            update={"request": self.asked.request.model_copy(update=changes), **how}
        )
        return self


def answer_problems(request: UserRequest, values: Mapping[str, Any]) -> list[str]:
    """Why these values do not answer the request. Only the fields that it names may be sent."""
    if len(text := as_json(values)) > MAX_REQUEST_CHARS or CUT_NOTE.search(text):
        return [f"an answer must be JSON, within {MAX_REQUEST_CHARS:,} characters"]
    schema = ArgumentSchema("form", request.form or {})
    unknown = [f"{name!r} was not asked for" for name in values if name not in schema.shown["properties"]]
    return (
        unknown
        or [problem.message for problem in schema.problems(values)]
        or [
            f"{name}: {value!r} is not a {part['format']!r}"
            for name, value in values.items()
            if isinstance(part := schema.shown["properties"][name], dict)
            and not _has_format(value, part.get("format"))
        ]
    )


def _has_format(value: Any, name: Any) -> bool:
    """The two formats of a form that the validator leaves unchecked."""
    try:
        if name == "date-time" and isinstance(value, str):
            return datetime.fromisoformat(value.upper()).tzinfo is not None
    except ValueError:
        return False
    return name != "uri" or not isinstance(value, str) or bool(_URI.fullmatch(value))
