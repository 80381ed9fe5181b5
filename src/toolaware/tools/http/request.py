"""From arguments to a request. The developer fixes where it goes; arguments only fill it in."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, urlsplit

from toolaware._support.spelling import plain_name
from toolaware.errors import ConfigError, ToolError
from toolaware.tools.http import multipart, styles
from toolaware.tools.http.styles import Slot

if TYPE_CHECKING:
    import httpx2

CONNECT_SECONDS = 10.0
MERGE_PATCH = "merge-patch+json"

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def query_keys(url: str) -> set[str]:
    """The names that a URL's own query string has taken, in lower case."""
    return {key.lower() for key, _ in parse_qsl(urlsplit(url).query, keep_blank_values=True)}


def slash_names(given: Collection[str]) -> set[str]:
    """The `allow_slashes` keyword, checked."""
    if isinstance(given, str) or not isinstance(given, Collection):
        raise ConfigError('allow_slashes takes the names of placeholders in the path, such as ["id"].')
    return set(given)


def fits_header(value: str) -> bool:
    return value.isascii() and value.isprintable() and value == value.strip()


def _refuse_bound(slot: Slot, value: Any, fixed: Mapping[str, Any]) -> None:
    """A schema that leaves the keys open must not let a model choose what the application binds."""
    value = styles.decoded(slot, value)
    for key, item in value.items() if isinstance(value, dict) else ():
        name = plain_name(key if plain_name(key) in fixed else key.partition("[")[0])  # a form's `owner[]`
        if name in fixed and styles.text(item) != styles.text(fixed[name]):
            raise ToolError(
                f"The key {key!r} is another parameter's name, which the application sets. Leave it out."
            )
        _refuse_bound(slot.fields.get(key, slot), item, fixed)
    for item in value if isinstance(value, list | tuple) else ():
        _refuse_bound(slot, item, fixed)


@dataclass(frozen=True, repr=False)
class Template:
    """A request with a slot for each argument. `media` is the body's type, if it has one."""

    method: str
    url: str
    slots: Mapping[str, Slot]
    media: str | None
    body_required: bool = True
    bound: Collection[str] = ()  # the arguments whose keys no other value may set differently
    others: Slot | None = None  # for each argument that has no slot, if the body takes further fields

    @cached_property
    def _taken(self) -> set[str]:
        """The names that the keys of an object must not stand in for."""
        return query_keys(self.url) | {slot.key.lower() for slot in self.slots.values()}

    def fill(self, args: Mapping[str, Any], own: Mapping[str, str], writes: bool) -> "httpx2.Request":
        """The request for these arguments, under the developer's `own` headers. Raises `ToolError`."""
        import httpx2

        given = [(slot, args[name]) for name, slot in self.slots.items() if name in args]
        fixed = {plain_name(self.slots[name].key): args[name] for name in self.bound}
        for name, slot in self.slots.items():
            if fixed and name not in self.bound:
                _refuse_bound(slot, args.get(name), fixed)
        if self.others:
            rest = {name: value for name, value in args.items() if name not in self.slots}
            _refuse_bound(self.others, rest, fixed)
            given += [(replace(self.others, key=name), value) for name, value in rest.items()]
        headers = httpx2.Headers({"Accept-Encoding": "gzip", "User-Agent": "toolaware"})
        for slot, value in given:
            if slot.place == "header" and value is not None:
                if not fits_header(line := styles.in_header(slot, value)):
                    raise ToolError(
                        f"{slot.key!r} must be one line of ASCII text, with no space at its ends."
                    )
                headers[slot.key] = line
        try:
            content, media = self._body(given) or (None, "")
            headers.update(own)
            # The developer may name a dialect of JSON or a form's charset. Only `media` has the boundary.
            stated = httpx2.Headers(own).get("Content-Type", "").lower()
            mislabels = media.startswith(styles.FORM) and not stated.startswith(styles.FORM)
            if media and (not stated or mislabels or media.startswith("multipart/")):
                headers["Content-Type"] = media
            address = self._address(args)
            is_form = (self.media or "").startswith((styles.FORM, "multipart/"))
            for slot, value in given:
                if is_form or slot.place not in ("body", "field"):
                    styles.refuse_unsent(slot, value, self._taken, writes)
            timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS).as_dict()
            return httpx2.Request(
                self.method,
                address,
                headers=headers,
                content=content,
                extensions={"timeout": timeout},
            )
        except (httpx2.InvalidURL, UnicodeError):
            raise ToolError("The arguments do not fit in a request. Give shorter, plain text.") from None

    def _address(self, args: Mapping[str, Any]) -> str:
        entries = [(slot, args.get(name)) for name, slot in self.slots.items()]
        in_url = {slot.key: (slot, value) for slot, value in entries if slot.place == "url"}
        path, _, fixed = self.url.partition("?")
        path = PLACEHOLDER.sub(lambda match: styles.in_path(*in_url[match[1]], self._taken), path)
        fixed = PLACEHOLDER.sub(lambda match: quote(styles.plain(*in_url[match[1]]), safe=""), fixed)
        query = "&".join(filter(None, (fixed, self._form([e for e in entries if e[0].place == "query"]))))
        return f"{path}?{query}" if query else path

    def _body(self, given: Sequence[tuple[Slot, Any]]) -> tuple[str | bytes, str] | None:
        given = [(slot, value) for slot, value in given if slot.place in ("body", "field")]
        if not self.media or not (given or self.body_required):
            return None
        if self.media.startswith("multipart/"):
            return multipart.encode(self.media, given, self._taken)
        if self.media.startswith(styles.FORM):
            return self._form(given), self.media
        whole = [value for slot, value in given if slot.place == "body"]
        return json.dumps(whole[0] if whole else {s.key: v for s, v in given}, default=str), self.media

    def _form(self, given: Sequence[tuple[Slot, Any]]) -> str:
        return "&".join(entry for slot, value in given for entry in styles.in_form(slot, value, self._taken))
