"""What all DTOs share."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict


class DTO(BaseModel):
    """Frozen, and equal to itself after a trip through JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class SecretFilter:
    """Lets `public()` use the redactor of the turn that made an object, without being part of its value."""

    def __init__(self, strip: Callable[[Any], Any] | None = None) -> None:
        self.strip = strip

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SecretFilter)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SecretFilter":
        return self

    def __reduce__(self) -> tuple[type["SecretFilter"], tuple[()]]:
        return SecretFilter, ()


def valid_text(text: str) -> str:
    """`text` with lone surrogates replaced, so that it can be encoded."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
