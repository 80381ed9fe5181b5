"""Whatever a provider or its SDK reports, as a `ModelError` that says whether to try again."""

import re
from collections.abc import Mapping
from json import JSONDecodeError
from typing import Any

from toolaware._support import web
from toolaware.errors import ModelError

MAX_MESSAGE = 1000

_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_(error|hard_limit)|spend_limit|credit balance is too low"
)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|valid API key")  # Gemini says so with a 400
_TOO_LONG = re.compile(
    r"context.length.exceeded|exceeds? (the )?(available )?context (length|size|window|limit)"
    r"|(prompt|input) is too long|input token count .{0,20}exceeds"
)
# As vLLM, SGLang, llama.cpp and OpenAI state the limit that a request has passed.
_WINDOW = re.compile(
    r"(?:context (?:length|size) (?:is only |is |of |\()|max_model_len=(?:\w+=)?)(\d{3,9})\b"
)
# As Ollama, vLLM, llama.cpp and OpenRouter refuse native tool calling.
_NO_TOOLS = re.compile(
    r"does not support tools|requires --enable-auto-tool-choice|tools param requires --jinja|support tool use"
)
_ABOUT_A_FILE = re.compile(
    r"(?<![a-z-])(image|vision|multi-?modal|pdf|document|file)s?(?![a-z-])"
    r"|content(\[\])?\.type|content.{0,20} string",
    re.I,
)
_CANNOT_READ = re.compile(
    r"not support|unsupported|missing data|unknown format|failed to (load|decode)", re.I
)
# An error inside a 200 has no status of its own, only a type or a code.
_STATUS_OF_KIND = (
    (re.compile(r"rate_limit|throttl|resource_exhausted|too_many"), 429),
    (re.compile(r"authentication|permission|api_key|accessdenied"), 401),
    (re.compile(r"overload|server|api_error|timeout|unavailable|internal|modelstreamerror"), 503),
)
# An older SDK raises a plain ValueError for an error inside a Bedrock stream.
_BEDROCK_FRAME = re.compile(r"Bad response code.*?':exception-type': '(\w+)'")


class Reported(Exception):
    """An error that a provider has put inside an answer."""

    def __init__(self, body: Any) -> None:
        self.body = body


def fields(error: Exception) -> dict[str, Any]:
    """The provider's own account of an error, if it gave one."""
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else None
    return body if isinstance(body, dict) else {}


def window_in(message: str) -> int | None:
    return int(found[1]) if (found := _WINDOW.search(message)) else None


def bad_output(message: str) -> ModelError:
    """For an answer that the provider has thrown away. The next may be sound."""
    return ModelError(message, code="bad_output", retryable=True)


def attachments_unsupported(reason: str) -> ModelError:
    remedy = "Use a model that reads this type of file, or send its content as text."
    return ModelError(f"it cannot read an attachment. {remedy} {reason}", code="attachments_unsupported")


def tools_unsupported(reason: str) -> ModelError:
    remedy = 'Set tool_calling to "schema", or leave it unset.'
    return ModelError(f"it has no tool calling of its own. {remedy} {reason}", code="tools_unsupported")


def refuses_attachments(error: ModelError) -> bool:
    """Whether this error, for a request with attachments, is about them. Local servers say so with a 500."""
    message = str(error)
    is_refusal = error.code == "model_error" or (
        message.startswith("HTTP 500") and _CANNOT_READ.search(message)
    )
    return bool(
        is_refusal and (message.startswith(("HTTP 413", "HTTP 415")) or _ABOUT_A_FILE.search(message))
    )


def unavailable(message: str) -> ModelError:
    return ModelError(message, code="model_unavailable", retryable=True)


def reported(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a provider's own report, whether it came as an HTTP status or inside a 200."""
    error = body.get("error", body) if isinstance(body, dict) else body
    message = f"HTTP {status}: {error}"
    if status == 200:
        status = _status_inside(error)
    if status == 402 or _NO_CREDIT.search(message):
        return ModelError(message, code="model_rate_limited")
    if status in (401, 403) or _BAD_KEY.search(message):
        return ModelError(message, code="model_auth")
    if _NO_TOOLS.search(message):
        return tools_unsupported(message)
    if status != 429 and (window_in(message) or _TOO_LONG.search(message)):
        remedy = "Set context_window to the server's true limit, lower max_tokens, or use a larger model."
        return ModelError(f"the prompt does not fit. {remedy} {message}", code="context_length")
    if status in (408, 409, 429) or status >= 500:
        code = "model_rate_limited" if status == 429 else "model_unavailable"
        return ModelError(message, code=code, retryable=True, retry_after=web.retry_after(headers or {}))
    return ModelError(message)


def is_broken_connection(error: Exception, sdk: Any) -> bool:
    # By name, since an SDK may be built on httpx or on httpx2.
    is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    # JSON that does not parse is what a cut in the middle of an event leaves.
    return is_transport or isinstance(error, sdk.APIConnectionError | JSONDecodeError)


def translate(error: Exception, sdk: Any) -> ModelError:
    """The error for an exception out of `sdk`, the `openai` or the `anthropic` module."""
    if isinstance(error, ModelError):
        return error
    if isinstance(error, Reported):
        return reported(error.body)
    if is_broken_connection(error, sdk):
        return unavailable(f"{type(error).__name__}: {error} ({error.__cause__!r})")
    if isinstance(error, sdk.APIStatusError):
        return reported(error.body or error.message, error.status_code, error.response.headers)
    if isinstance(error, sdk.APIError):
        return reported(error.body or error.message)
    if kind := _BEDROCK_FRAME.match(str(error)):
        return reported({"type": kind[1], "message": str(error)})
    return ModelError(f"the call failed or its answer was not in the API's format ({error!r})")


def _status_inside(error: Any) -> int:
    fields = error if isinstance(error, dict) else {"type": error}
    if re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
        return int(fields["code"])
    kind = " ".join(str(fields.get(name)) for name in ("type", "code", "status")).lower()
    return next((status for pattern, status in _STATUS_OF_KIND if pattern.search(kind)), 400)
