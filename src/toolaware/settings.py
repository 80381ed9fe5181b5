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
    """A pipeline's settings, from keywords or from `TOOL_AWARE_` plus a field's name in capitals.

    Times are in seconds, and in a variable a list is comma-separated. `toolaware.llm.resolve` names the further
    variables that tune a spec's model.

    **Fixed limits,** in characters. A cut in text that a model reads is stated in place, as `[cut: …]`.

    - A turn is `blocked` for a message over 100,000, an id that is over 200 or not printable, or more than 20
      attachments or 20 MB of them.
    - These are cut: a history past 2,000 messages, 1,000,000, or 2,000,000 of `results`; documents past 100, or
      200,000; metadata past 20,000; a tool's result past 1,000,000, or 32 levels.
    - A step's arguments over 200,000, with references filled in, are `invalid_args`.
    - A tool's schema over 64,000 is a `ConfigError`. The tools of one call take at most half of a prompt.

    **Threads** are the library's own, never the event loop's default executor. A sync tool has up to 32, and so
    has each sync callback, or up to 128 if its calls take over 0.5 s. Further calls wait.

    **Caches** drop large entries first, and then the longest unused. Recent turns' results, conversations,
    `cache_for` results (8 MB for one user) and tools as a model is shown them have 32 MB each. Only rate counts
    and the model of each spec are not bounded in bytes, since dropping them would change what is allowed or
    used.
    """

    model_config = SettingsConfigDict(
        env_prefix="TOOL_AWARE_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        defer_build=True,
        populate_by_name=True,
    )

    enabled: bool = Field(default=True, validation_alias=AliasChoices(_ENABLED))
    """False gives one direct model call, with screens, limits and the audit. Its variable is
    `TOOL_AWARE_TURN_ENABLED`.
    """
    mode: Literal["full", "fast"] = "fast"
    """`full` gives each phase a model call of its own."""
    always_compose: bool = False
    """In `fast`, have the composer write every reply, also where no tool is needed."""

    model: str | None = None
    """A spec, for a pipeline with no `llm`."""
    router_model: str | None = None
    """A spec for the router. A phase that has a model of its own makes its own call."""
    candidate_model: str | None = None
    """A spec for the selector."""
    summary_model: str | None = None
    """A spec for the broker and the summarizer."""
    composer_model: str | None = None
    """A spec for the composer."""
    base_url: str | None = None
    """The address for `compatible:` specs."""
    api_key: SecretStr | None = None
    """The key for `compatible:` specs."""
    retry_parse: bool = True
    """Ask once more, with the error, for output that cannot be used."""
    max_cost_usd: Annotated[float, Field(ge=0)] | None = None
    """A turn's cost cap. A model that has no known price is then a `ConfigError`."""

    max_steps: PositiveInt = 10
    """The most steps in a turn."""
    max_rounds: PositiveInt = 24
    """The most rounds of calls in a turn. Unless set, it grows with `max_steps`."""
    max_tools: PositiveInt = 48
    """The most tools that a model is offered at once."""
    context_tokens: PositiveInt = 32_000
    """The most that a prompt holds."""
    max_parallel_tools: PositiveInt = 8
    """The most of a turn's tools that run at once."""
    timeout: PositiveFloat = 60.0
    """A turn's time, from the call of `run` and anew at each resume. The last quarter is kept for the reply.
    Unless set, it grows to a slow model's `turn_timeout`.
    """
    tool_timeout: PositiveFloat = 30.0
    """For each attempt of a tool that sets none."""
    enabled_tools: Annotated[list[str] | None, NoDecode, Commas] = None
    """Globs for the only tools that this deployment may use. By default, all."""

    audit: bool = True
    """False keeps no audit."""
    audit_earlier_chars: PositiveInt = 8_000
    """How much of the conversation so far each turn's audit repeats, besides the earlier results that it uses.
    A turn that is cut is marked `partial`, and still replays. 10,000,000 records every history and prompt
    whole.
    """
    redact: bool = True
    """False turns off the default redactor."""
    secret_key: Key | None = None
    """Encrypts the journals of paused and submitted turns in a database. It needs 32 characters or more.

    Use a random one, since it is not stretched. To rotate it, move it to `old_secret_keys`.
    """
    old_secret_keys: Annotated[list[Key], NoDecode, Commas] = []
    """Former keys, which only decrypt."""
    plaintext_checkpoints: bool = False
    """Store journals unencrypted, so that no key is needed."""
    approval_ttl: PositiveFloat = 7 * 24 * 3600.0
    """How long a paused turn is kept: 7 days."""
    result_ttl: PositiveFloat = 24 * 3600.0
    """How long a submitted turn's result is kept: a day."""
    digest_ttl: PositiveFloat = 180 * 24 * 3600.0
    """How long a reply is known again in a history that you keep: 180 days."""
    lease: PositiveFloat = 15.0
    """How long a silent process keeps its turn."""
    auditor_roles: Annotated[list[str], NoDecode, Commas] = ["auditor"]
    """The roles that see all users' turns."""

    image_hosts: Annotated[list[str], NoDecode, Commas] = []
    """Globs for the hosts whose images may stand in a reply."""
    link_hosts: Annotated[list[str], NoDecode, Commas] = []
    """Globs for the hosts that a reply may link to, though no result or message had the link.

    `["*"]` allows all web links. An allowed host gets any path. Of any other link, the reply keeps the label, or an
    address such as `evil[.]example/x`. Code stays as it is, and an HTML tag that has attributes is broken with a space.

    The guard works however a stream is split. It holds an open code span or tag back for about 600 characters at most,
    and splits a word of over 4,096. It is tested against markdown-it with tables, raw HTML and linkify. A client that
    links more, such as addresses inside code, needs a check of its own.
    """
    locale: str = "en"
    """The language of code's own words, for a user with no `locale`."""
    tools_footer: bool = False
    """Append the tools that were used to each reply."""
    trace_url: str | None = None
    """Append a link to the turn. `{correlation_id}` in it is filled in, or else the id is added as a last segment."""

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
