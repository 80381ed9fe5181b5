"""Settings, from keywords or from `TOOL_AWARE_*` environment variables."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from toolaware.errors import ConfigError

MIN_KEY_LENGTH = 32
_ENABLED = "TOOL_AWARE_TURN_ENABLED"


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _long_enough(key: SecretStr) -> SecretStr:
    if len(key.get_secret_value()) < MIN_KEY_LENGTH:
        raise ValueError(f"a key needs {MIN_KEY_LENGTH} characters or more; try secrets.token_urlsafe(32)")
    return key


Key = Annotated[SecretStr, AfterValidator(_long_enough)]
Commas = BeforeValidator(_split)


class Settings(BaseSettings):
    """docs/configuration.md describes each field. Times are in seconds, and lists are comma-separated."""

    model_config = SettingsConfigDict(
        env_prefix="TOOL_AWARE_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        defer_build=True,
        populate_by_name=True,
    )

    enabled: bool = Field(default=True, validation_alias=AliasChoices(_ENABLED))
    mode: Literal["full", "fast"] = "fast"
    always_compose: bool = False

    model: str | None = None
    router_model: str | None = None
    candidate_model: str | None = None
    summary_model: str | None = None
    composer_model: str | None = None
    base_url: str | None = None
    api_key: SecretStr | None = None
    retry_parse: bool = True
    max_cost_usd: Annotated[float, Field(ge=0)] | None = None

    max_steps: PositiveInt = 10
    max_rounds: PositiveInt = 24
    max_tools: PositiveInt = 48
    context_tokens: PositiveInt = 32_000
    max_parallel_tools: PositiveInt = 8
    timeout: PositiveFloat = 60.0
    tool_timeout: PositiveFloat = 30.0
    enabled_tools: Annotated[list[str] | None, NoDecode, Commas] = None

    audit: bool = True
    audit_earlier_chars: PositiveInt = 8_000
    redact: bool = True
    secret_key: Key | None = None
    old_secret_keys: Annotated[list[Key], NoDecode, Commas] = []
    plaintext_checkpoints: bool = False
    approval_ttl: PositiveFloat = 7 * 24 * 3600.0
    result_ttl: PositiveFloat = 24 * 3600.0
    digest_ttl: PositiveFloat = 180 * 24 * 3600.0
    lease: PositiveFloat = 15.0
    auditor_roles: Annotated[list[str], NoDecode, Commas] = ["auditor"]

    image_hosts: Annotated[list[str], NoDecode, Commas] = []
    link_hosts: Annotated[list[str], NoDecode, Commas] = []
    locale: str = "en"
    tools_footer: bool = False
    trace_url: str | None = None

    def __init__(self, **values: Any) -> None:
        if "enabled" in values:  # older pydantic-settings lets a keyword win only under the variable's name
            values[_ENABLED] = values.pop("enabled")
        try:
            super().__init__(**values)
        except ValidationError as error:
            # The error's own text would repeat the values, and one of them may be a key.
            faults = "; ".join(f"{_spell(str(e['loc'][0]))}: {e['msg']}" for e in error.errors())
            raise ConfigError(f"Invalid settings. {faults}.") from None


def _spell(name: str) -> str:
    return name if name.isupper() else f"{name} (TOOL_AWARE_{name.upper()})"
