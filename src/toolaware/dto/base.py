"""What all DTOs share."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, AnyStr, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import PydanticSerializationError, PydanticUndefined

T = TypeVar("T")

PIECE = 12 * 2**16
_NOT_SCANNED = ("attachments", "transcript")  # bytes, and what lost its secrets when it was made
_MODEL_WORDS = ("reply", "delta", "output", "output_source")
ATOMS = frozenset((str, int, float, bool, type(None)))


class Model(BaseModel):
    """A turn makes and copies some hundred of these, so both are kept cheap."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        """Pydantic would deep-copy each empty default, which costs more than all else in making one."""
        for field in cls.model_fields.values():
            if field.default in ([], {}) and field.json_schema_extra is None:
                field.json_schema_extra = {"default": field.default}
                field.default, field.default_factory = PydanticUndefined, type(field.default)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        if deep or self.__pydantic_extra__ is not None or self.__pydantic_private__ is not None:
            return super().model_copy(update=update, deep=deep)
        copy, put = object.__new__(type(self)), object.__setattr__
        put(copy, "__dict__", {**self.__dict__, **(update or {})})
        put(copy, "__pydantic_fields_set__", {*self.__pydantic_fields_set__, *(update or ())})
        put(copy, "__pydantic_extra__", None)
        put(copy, "__pydantic_private__", None)
        return copy


class DTO(Model):
    """Frozen, and equal to itself after a trip through JSON."""

    model_config = ConfigDict(frozen=True)


def copied(value: T) -> T:
    """As `deepcopy` of a value with no cycle, and several times quicker for JSON and DTOs."""
    copy: Any = value
    if type(value) is dict:
        copy = {key: item if type(item) in ATOMS else copied(item) for key, item in copy.items()}
    elif type(value) is list:
        copy = [item if type(item) in ATOMS else copied(item) for item in copy] if copy else []
    elif isinstance(value, DTO):
        copy = value.model_copy()
        copy.__dict__.update(copied(value.__dict__))
    elif type(value) not in ATOMS:
        copy = deepcopy(value)
    return copy  # type: ignore[no-any-return]


def json_text(model: BaseModel, **options: Any) -> str:
    try:
        return model.model_dump_json(**options)
    except PydanticSerializationError:  # a lone surrogate
        return valid_text(json.dumps(model.model_dump(mode="json", **options), ensure_ascii=False))


def from_json(text: str | bytes) -> Any:
    """Calls Python for each object, so that a thread which reads megabytes lets the event loop run between them."""
    return json.loads(text, object_hook=lambda fields: fields) if len(text) > 50_000 else json.loads(text)


def as_plain(model: BaseModel, **options: Any) -> Any:
    """As `model_dump(mode="json")`, which would hold the interpreter for the whole of a large value."""
    return from_json(json_text(model, **options))


def in_pieces(data: AnyStr) -> Iterator[AnyStr]:
    """Pieces that base64 can take one by one, either way."""
    return (data[at : at + PIECE] for at in range(0, len(data), PIECE))


class SecretStripper(Protocol):
    """What `SecretFilter` needs of a turn's vault."""

    def strip_secrets(self, value: Any) -> Any: ...

    def strip_known(self, value: Any) -> Any: ...


class SecretFilter:
    """Lets `public()` use the redactor of the turn that made an object, without being part of its value."""

    def __init__(self, vault: SecretStripper | None = None) -> None:
        self.vault = vault

    def strip(self, content: dict[str, Any]) -> dict[str, Any]:
        """The JSON fields of a result or an event, less secrets. In a model's words nothing is guessed."""
        if self.vault is None:
            return content
        words = {name: content[name] for name in _MODEL_WORDS if name in content}
        messages = content.get("messages", [])
        rest = {**content, **dict.fromkeys(words)}
        if messages:
            rest["messages"] = list(map(_to_scan, messages))
        stripped = self.vault.strip_secrets(rest)  # first, since a model may repeat what this finds
        for message, clean in zip(messages, stripped.get("messages", ()), strict=True):
            if message["role"] == "assistant":
                clean["content"] = self.vault.strip_known(message["content"])
            clean |= {name: message[name] for name in _NOT_SCANNED if name in message}
        return {**stripped, **{name: self.vault.strip_known(value) for name, value in words.items()}}

    def strip_words(self, text: str) -> str:
        """A model's words, less secrets."""
        return text if self.vault is None else str(self.vault.strip_known(text))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SecretFilter)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SecretFilter":
        return self

    def __reduce__(self) -> tuple[type["SecretFilter"], tuple[()]]:
        return SecretFilter, ()


def _to_scan(message: dict[str, Any]) -> dict[str, Any]:
    """The message less a model's words, and less what needs no scan."""
    fields = {name: value for name, value in message.items() if name not in _NOT_SCANNED}
    return {**fields, "content": ""} if message["role"] == "assistant" else fields


def valid_text(text: str) -> str:
    """`text` with lone surrogates replaced, so that it can be encoded."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
