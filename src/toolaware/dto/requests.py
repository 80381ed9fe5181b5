"""What a tool needs from the user before it can go on, and what they say to it."""

import re
from typing import Any, Literal, Self

from pydantic import ConfigDict, model_validator

from toolaware.dto.base import DTO

MAX_URL_CHARS = 8_000
# No login before the host, which could pass for it, and nothing that would end a link in markdown or HTML.
_ADDRESS = re.compile(
    r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d+)?(?:[/?#][\w!#$%&'()*+,./:;=?@\[\]~-]*)?", re.A | re.I
)


class FormField(DTO):
    """One field of a form. `choices` has the values that it offers, or that its items do, by their titles."""

    name: str
    title: str
    description: str = ""
    type: str | None = None
    required: bool = False
    choices: dict[str, Any] = {}


class UserRequest(DTO):
    """`source` asks the user to sign in at `url`, to fill in `form`, a JSON Schema, or to visit the link `url`.

    `message` and `form` are the source's own words, and so untrusted.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    id: str = ""
    kind: Literal["sign_in", "form", "link"]
    source: str = ""
    message: str = ""
    url: str | None = None
    form: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_what_its_kind_needs(self) -> Self:
        if (self.form is None, self.url is None) != (self.kind != "form", self.kind == "form"):
            raise ValueError("a request has either a form or a url")
        if self.url is not None and not (len(self.url) <= MAX_URL_CHARS and _ADDRESS.fullmatch(self.url)):
            raise ValueError(
                f"url must be a percent-encoded http(s) address of at most {MAX_URL_CHARS:,} characters, with no login"
            )
        return self

    def fields(self) -> list[FormField]:
        """The form, as a page or a terminal would ask for it."""
        form = self.form or {}
        parts = {
            name: part if isinstance(part, dict) else {} for name, part in form.get("properties", {}).items()
        }
        return [
            FormField(
                name=name,
                title=str(part.get("title") or name),
                description=str(part.get("description") or ""),
                type=part["type"] if isinstance(part.get("type"), str) else None,
                required=name in form.get("required", ()),
                choices=_choices(part["items"] if isinstance(part.get("items"), dict) else part),
            )
            for name, part in parts.items()
        ]


def _choices(part: dict[str, Any]) -> dict[str, Any]:
    options = [each for each in part.get("oneOf") or part.get("anyOf") or () if isinstance(each, dict)]
    pairs = [(each.get("title", each["const"]), each["const"]) for each in options if "const" in each]
    values, names = part.get("enum", ()), part.get("enumNames")
    titles = names if isinstance(names, list) and len(names) == len(values) else values
    pairs = pairs or list(zip(titles, values, strict=True))
    titled = {str(title): value for title, value in pairs}
    return titled if len(titled) == len(pairs) else {str(value): value for _, value in pairs}


class UserAnswer(DTO):
    """`values` fit the form that was asked for. `state` is what the tool left with its request."""

    accepted: bool
    values: dict[str, Any] = {}
    state: Any = None
