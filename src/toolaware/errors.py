"""Every exception that crosses the library's edge."""

from collections.abc import Iterator
from contextlib import contextmanager

__all__ = [
    "ConfigError", "EngineUnavailable", "ModelError", "NotReplayable", "OutcomeUnknown", "ScriptError",
    "StoreUnavailable", "ToolError", "UnknownConversation", "UnknownTurn",
]  # fmt: skip


class ConfigError(Exception):
    """The program is set up wrongly. The message names the remedy."""


class Undecryptable(ConfigError):
    """No key of this process opens a stored turn."""


class UnknownTurn(LookupError):
    """No such turn for this user: it never existed, has expired, or is somebody else's."""


class UnknownConversation(LookupError):
    """No such conversation for this user: it never existed, was erased, or is somebody else's."""


class EngineUnavailable(Exception):
    """The turn could not be handed over, and nothing of it was started. The call is safe to repeat."""


class StoreUnavailable(Exception):
    """The store could not be read, so nothing was done. The call is safe to repeat."""


class NotReplayable(Exception):
    """The record does not hold all that the turn depended on. `cause` says what is missing.

    A turn cannot be replayed if:

    - it has no audit, its record has gaps or damage, or it still runs (a paused turn replays up to its pause);
    - a result was cut in the audit, or a redaction detector failed;
    - it was cancelled, lost its worker, could not store its pause, raised a `ConfigError`, or ran out of time
      outside a model call or a step;
    - a tool paused it for a sign-in or a question;
    - `llm` would need an attachment, of which the audit holds only a hash;
    - no `pipeline` is given, and it ran a phase of your own, or `llm` wants tools where it used none.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"This turn cannot be replayed. {self.cause}"


class ToolError(Exception):
    """A tool's failure, in words meant for the model and the user. The model may then correct its call.

    Raise it from a write only if nothing was changed. A read that is `retryable` is tried again by code, after
    `retry_after` seconds if that is given.

    A failure is mended when a new call of that tool succeeds, or for a read also another read in the next round.
    It then stays in the trace, but does not make the turn `degraded`.
    """

    def __init__(self, message: str, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.retryable = retryable
        self.retry_after = retry_after


class OutcomeUnknown(ToolError):
    """The request went out and no answer came back, so a write may or may not have happened."""


class ModelError(Exception):
    """A model call gave no usable answer.

    `code` becomes `TurnResult.error.code`. The message goes to the audit, redacted, and never to the user.
    """

    def __init__(
        self,
        message: str,
        *,
        code: str = "model_error",
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after


class Filtered(ModelError):
    """The provider refused the prompt itself, as it will any other that holds the same words."""


class ScriptError(AssertionError):
    """A scripted model was used in a way that its test did not expect. No fallback hides it."""


class NoScript(ScriptError):
    """A scripted model was called in a phase for which it has no answer left."""


# The only exceptions that a turn lets through; every other one becomes part of its result.
NEVER_HIDDEN = (ConfigError, ScriptError)


def code_of(error: BaseException, otherwise: str) -> str:
    """The code under which a turn reports this error."""
    if isinstance(error, ModelError):
        return error.code
    return "timeout" if isinstance(error, TimeoutError) else otherwise


def innermost(error: BaseException) -> BaseException:
    """The first real exception inside any groups that task groups have put around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into a `ConfigError` that names the extra."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"{feature} needs the '{extra}' extra ({error}). Install toolaware[{extra}]."
        ) from error
