"""One operation of an OpenAPI document: its address, and an argument for each parameter and field."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from toolaware._support.json_schema import Json
from toolaware.errors import ConfigError
from toolaware.tools.http.document import OpenAPIDocument, member
from toolaware.tools.http.endpoint import CREDENTIAL, Headers
from toolaware.tools.http.multipart import FILE
from toolaware.tools.http.request import MERGE_PATCH, PLACEHOLDER, query_keys
from toolaware.tools.http.schemas import Schemas
from toolaware.tools.http.styles import FORM, Place, Slot

TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

_PLACES: dict[str, Place] = {"path": "url", "query": "query", "querystring": "query", "header": "header"}
_QUERY_STYLES = ("form", "spaceDelimited", "pipeDelimited", "deepObject")
# The first is the default. Documents often say "form" for "simple" and the reverse, which mean the same.
_STYLES = {"url": ("simple", "label", "matrix", "form"), "header": ("simple", "form")}
# Headers that could change where a request goes, what it does, or whose it seems to be.
_RESERVED_HEADER = re.compile(
    r"host|accept(-encoding)?|content-(type|length|encoding)|transfer-encoding|connection|upgrade|forwarded"
    r"|x-(forwarded|original|rewrite|real)-.*|x-(http-)?method.*",
    re.I,
)
_IDEMPOTENCY = re.compile(r"[\w-]*idempoten(cy|ce)[-_](key|token)", re.I | re.ASCII)
_COMBINED = ("anyOf", "oneOf", "allOf")
_TYPED = {"type", "enum", "const", "properties", "items", "contentEncoding", *_COMBINED}


class Argument(NamedTuple):
    slot: Slot
    schema: Any
    required: bool


class Others(NamedTuple):
    """The fields that a body takes beyond those it names. None may have a name in `but`."""

    slot: Slot
    schema: Any
    but: Collection[str]


@dataclass(frozen=True, repr=False)
class OperationReader:
    """Reads operations under one developer's choices. Whatever cannot be used is a `ConfigError`."""

    document: OpenAPIDocument
    schemas: Schemas
    base_url: str
    headers: Headers
    bound: Collection[str]

    def declared(self, *holders: Json) -> dict[tuple[str, str], Json]:
        """The parameters of a path and of its operation, by place and name. The later one wins."""
        found = {}
        for holder in holders:
            for index, node in enumerate(member(holder, "parameters", list, [])):
                node = self.document.follow(node, f"parameters[{index}]")
                if node.get("in") not in (*_PLACES, "cookie") or not member(node, "name", str, ""):
                    raise ConfigError(
                        f"parameters[{index}] needs `name`, and `in`: {', '.join(_PLACES)} or cookie."
                    )
                found[node["in"], node["name"]] = node
        return found

    def url(self, path: str, declared: Collection[tuple[str, str]]) -> str:
        """Documents tell two operations on one path apart by a `#label` or by a fixed `?query`."""
        if not path.startswith("/"):
            raise ConfigError("a path must start with /.")
        path = re.sub(r"\{[?&][^{}]*\}", "", path)  # RFC 6570's list of the query's parameters
        path, _, own = path.partition("#")[0].replace(" ", "%20").partition("?")
        base, _, query = self.base_url.partition("?")
        entries = [query]
        for entry in own.split("&"):
            key, equals, value = entry.partition("=")
            stands_for_parameter = ("query", key) in declared and equals and re.fullmatch(r"(\{.*\})?", value)
            if not stands_for_parameter and key.lower() not in query_keys(self.base_url):
                entries.append(entry)
        query = "&".join(filter(None, entries))
        return base.rstrip("/") + path + (query and f"?{query}")

    def parameters(self, url: str, declared: dict[tuple[str, str], Json]) -> Iterator[Argument]:
        in_url = PLACEHOLDER.findall(url)
        implied: dict[tuple[str, str], Json] = {
            ("path", key): {"schema": {"type": "string"}} for key in in_url
        }
        for (place, key), node in (implied | declared).items():
            if place == "cookie" or (place == "path" and key not in in_url):
                continue
            if key not in self.bound and self._is_developers(url, place, key):
                continue
            if place == "header" and not TOKEN.fullmatch(key):
                raise ConfigError(f"{key!r} cannot be the name of a header.")
            slot, schema = self._parameter(place, key, node)
            if "description" in node:
                schema = {**schema, "description": member(node, "description", str, "")}
            # A function may supply any header, so a model is never made to ask for one.
            supplied = place == "header" and callable(self.headers)
            required = place == "path" or (member(node, "required", bool, False) and not supplied)
            yield Argument(slot, schema, required)

    def idempotency(self, declared: dict[tuple[str, str], Json]) -> dict[str, bool]:
        """The required headers that name one attempt at a write, and whether each must be a UUID."""
        return {
            key: self.document.follow(_schema(node), "schema").get("format") == "uuid"
            for (place, key), node in declared.items()
            if place == "header"
            and _IDEMPOTENCY.fullmatch(key)
            and node.get("required")
            and key not in self.bound
        }

    def _parameter(self, place: str, key: str, node: Json) -> tuple[Slot, Json]:
        content = member(node, "content", dict, {})
        if not content:
            if place == "querystring":
                raise ConfigError(f"parameter {key!r} is the whole query string, and so needs `content`.")
            return _styled(_PLACES[place], key, node), _schema(node)
        media = next(iter(content))
        holder = self.document.follow(content[media], f"content.{media}")
        if place == "querystring" and media.lower().startswith(FORM):
            return self._whole_form("query", key, holder, multipart=False)
        style = "bare" if place == "querystring" else "content"
        media = "application/json" if "*" in media else media.lower()
        return Slot(_PLACES[place], key, style, media=media), _schema(holder)

    def _is_developers(self, url: str, place: str, key: str) -> bool:
        """Whether a parameter is a credential or is already fixed, and so is not a model's to give."""
        if (place, key.lower()) in self.document.api_keys:
            return True
        if place == "header":
            fixed = () if callable(self.headers) else map(str.lower, self.headers)
            return key.lower() in fixed or bool(CREDENTIAL.search(key) or _RESERVED_HEADER.fullmatch(key))
        return place == "query" and key.lower() in query_keys(url)

    def body(self, body: Json) -> tuple[str | None, list[Argument], Others | None]:
        """The body's media type and arguments: each field of a plain object, else one named `body`."""
        content, needed = member(body, "content", dict, {}), member(body, "required", bool, False)
        if not content:
            return None, [], None
        forms = (kind for start in (FORM, "multipart/") for kind in content if kind.lower().startswith(start))
        as_json = _json_media(
            {kind: node for kind, node in content.items() if not self._is_bytes(kind, node)}
        )
        named = as_json or next(forms, None)
        if named is None:
            raise ConfigError(f"its body is {', '.join(content)}, not JSON, a form or multipart.")
        holder = self.document.follow(content[named] or {}, f"content.{named}")
        is_json, multipart = named == as_json, named.lower().startswith("multipart/")
        media = ("application/json" if "*" in named else named) if is_json else named.lower()
        schema = _schema(holder)
        properties, required, rest = self.schemas.fields(schema)

        def field(key: str, part: Any) -> tuple[Slot, Any]:
            return (Slot("field", key), part) if is_json else self._field(key, part, holder, multipart)

        if fields := [
            field(key, part) for key, part in properties.items() if not self.schemas.is_read_only(part)
        ]:
            others = Others(*field("", rest), {*properties, *self.bound}) if rest else None
            return (
                media,
                [Argument(slot, part, needed and slot.key in required) for slot, part in fields],
                others,
            )
        if is_json:
            return media, [Argument(Slot("body", "body"), schema, needed)], None
        whole = self.document.follow(schema, "schema")
        if whole.get("additionalProperties") is False and not any(key in whole for key in _COMBINED):
            return media, [], None
        return media, [Argument(*self._whole_form("body", "body", holder, multipart), needed)], None

    def _is_bytes(self, media: str, holder: Any) -> bool:
        """Whether a range such as */* stands for a file, and not for JSON."""
        if "*" not in media:
            return False
        schema = self.document.follow(
            _schema(self.document.follow(holder or {}, f"content.{media}")), "schema"
        )
        return schema.get("format") == "binary"

    def _whole_form(self, place: Place, key: str, holder: Json, multipart: bool) -> tuple[Slot, Json]:
        """A form as one argument, whose keys are its fields."""
        fields = {
            name: self._field(name, {"type": "string"}, holder, False)[0]
            for name in member(holder, "encoding", dict, {})
        }

        def visit(given: Any) -> Json:
            node = dict(self.document.follow(given, "a schema"))
            if node.get("type", "object") not in ("object", "null") or "itemSchema" in holder:
                raise ConfigError("its form or multipart body has no named fields.")
            for keyword in set(node).intersection(_COMBINED):
                node[keyword] = [visit(part) for part in member(node, keyword, list, [])]
            for name, part in member(node, "properties", dict, {}).items():
                fields[name], part = self._field(name, part, holder, multipart)
                node["properties"] = {**node["properties"], name: part}
            return node

        schema = {"type": "object", **visit(_schema(holder))}
        return Slot(place, key, "spread", fields=fields), schema

    def _field(self, key: str, schema: Any, holder: Json, multipart: bool) -> tuple[Slot, Any]:
        """One field of a form, by its entry in `encoding`."""
        encoding = member(member(holder, "encoding", dict, {}), key, dict, {})
        if {"style", "explode", "allowReserved"} & set(encoding):
            slot = _styled("field", key, encoding)
        else:
            slot = Slot("field", key, "parts", media=member(encoding, "contentType", str, "").lower())
        if not multipart:
            return slot, schema
        for name, header in member(encoding, "headers", dict, {}).items():
            always_sent = name.lower() in ("content-type", "content-disposition")
            if self.document.follow(header, name).get("required") and not always_sent:
                raise ConfigError(f"its part {key!r} needs the header {name}, and parts are sent without.")
        kinds: set[str] = set()
        with_files = self._with_files(schema, slot, kinds)
        if "file" not in kinds:
            return slot, schema
        # Where the field may also be ordinary text, such as a URL, only the object stands for a file.
        return replace(slot, style="parts", files=(dict,) if "text" in kinds else (dict, str)), with_files

    def _with_files(self, schema: Any, slot: Slot, kinds: set[str], in_list: bool = False) -> Any:
        """`schema` with a file argument wherever it has binary data. Adds "file" and "text" to `kinds`."""
        if isinstance(schema, bool):
            return schema
        node = dict(self.document.follow(schema, "a schema"))
        is_text = "string" in str(node.get("type"))  # one type, or a list of them
        opaque = "contentMediaType" in node or (
            slot.media and not re.match(r"text/|.*(json|xml)", slot.media)
        )
        binary = node.get("format") == "binary" or (is_text and opaque and "contentEncoding" not in node)
        # Since OpenAPI 3.1, raw bytes are a schema with no type. It still allows any other value.
        untyped = not _TYPED & set(node) and slot.style == "parts" and "json" not in slot.media
        if binary or untyped:
            kinds.add("file")
            other = {"type": "string", "description": "The file's text."} if binary else {}
            return {"anyOf": [FILE, other], **{key: node[key] for key in ("description",) if key in node}}
        if is_text:
            kinds.add("text")
        if "items" in node and not in_list:
            node["items"] = self._with_files(node["items"], slot, kinds, in_list=True)
        for keyword in _COMBINED:
            if keyword in node:
                parts = [self._with_files(part, slot, kinds, in_list) for part in node.pop(keyword)]
                node["anyOf" if keyword == "oneOf" else keyword] = parts  # text may now fit two of them
        return node

    def returns(self, operation: Json) -> Json:
        """The schema of the first successful JSON response, if there is one."""
        for status, response in sorted(member(operation, "responses", dict, {}).items()):
            if status.startswith("2"):
                content = member(self.document.follow(response, f"responses.{status}"), "content", dict, {})
                if media := _json_media(content):
                    holder = self.document.follow(content[media] or {}, f"content.{media}")
                    return self.document.follow(_schema(holder), "schema")
        return {}


def _schema(holder: Json) -> Json:
    return {} if holder.get("schema") is True else member(holder, "schema", dict, {})


def _styled(place: Place, key: str, node: Json) -> Slot:
    known = _STYLES.get(place, (*_QUERY_STYLES, "simple"))
    style = member(node, "style", str, known[0])
    if style not in known and _schema(node).get("type") in ("string", "integer", "number", "boolean"):
        style = known[0]  # a misplaced style that has no items to separate
    if style not in known:
        raise ConfigError(f"{key!r} has the style {style!r}, which OpenAPI does not define in that place.")
    explode = member(node, "explode", bool, style == "form")
    return Slot(place, key, style, explode, reserved=member(node, "allowReserved", bool, False))


def _json_media(content: Json) -> str | None:
    pattern = re.compile(r"(application/([^;]*\+)?json|(\*|application)/\*)\s*(;.*)?", re.I)
    kinds = filter(pattern.fullmatch, content)
    return min(kinds, key=lambda kind: ("*" in kind, MERGE_PATCH not in kind.lower()), default=None)
