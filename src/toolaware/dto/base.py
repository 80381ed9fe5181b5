"""What all DTOs share."""

from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict

_MODEL_WORDS = ("reply", "delta")


class DTO(BaseModel):
    """Frozen, and equal to itself after a trip through JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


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
        replies = {at: message for at, message in enumerate(messages) if message["role"] == "assistant"}
        rest = {**content, **dict.fromkeys(words)}
        if replies:
            rest["messages"] = [{**m, "content": ""} if at in replies else m for at, m in enumerate(messages)]
        stripped = self.vault.strip_secrets(rest)  # first, since a model may repeat what this finds
        for at, message in replies.items():
            stripped["messages"][at]["content"] = self.vault.strip_known(message["content"])
        return {**stripped, **{name: self.vault.strip_known(value) for name, value in words.items()}}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SecretFilter)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SecretFilter":
        return self

    def __reduce__(self) -> tuple[type["SecretFilter"], tuple[()]]:
        return SecretFilter, ()


def valid_text(text: str) -> str:
    """`text` with lone surrogates replaced, so that it can be encoded."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
