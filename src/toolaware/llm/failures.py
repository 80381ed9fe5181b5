"""Whatever a provider or its SDK reports, as a `ModelError` that says whether to try again."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from toolaware._support import web
from toolaware.errors import ModelError

MAX_MESSAGE = 1000

_NO_CREDIT = re.compile(
    r"insufficient.(quota|balance)|billing_(error|hard_limit)|spend(ing)?.limit|credit.balance|usage_limit_"
    r"|API usage limits|exceeded_current_quota|exceeds the service quota|key limit exceeded",
    re.I,
)
OVERLOADED = re.compile(
    r"\bHTTP (498|529)\b|overload|capacity|high (demand|traffic|load)|heavy load|\bbusy\b|slow.down"
    r"|too many (connections|concurrent|requests)|queue is full|insufficient_system_resource",
    re.I,
)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|valid API key")  # Gemini says so with a 400
_TOO_LONG = re.compile(
    r"context.length.exceeded|exceeds? (the )?(available )?context (length|size|window|limit)"
    r"|(prompt|input) is too long|input token count .{0,20}exceeds|input tokens exceeded|prompt_too_long"
    r"|max(imum)? (context|prompt) length|reduce the length of the messages|number of tokens allowed"
    r"|exceeded model token limit|`inputs` tokens \+",
    re.I,
)
# As vLLM, SGLang, llama.cpp, OpenAI and Mistral state the limit that a request has passed.
_WINDOW = re.compile(
    r"(?:context (?:length|size) (?:is only |is |of |\()|max_model_len=(?:\w+=)?"
    r"|with (?=\d+ maximum context length))(\d{3,9})\b"
)
_ABOUT_THE_LIMIT = re.compile(
    r"max(imum)?.?(completion|output|new)?.?tokens|(completion|output) tokens|or completion|token limit", re.I
)
_PAST_THE_QUOTA = re.compile(r"request too large.{0,200}tokens", re.I)  # the output limit counts against it
_FILTER_KINDS = re.compile(r"content_filter|(content|bio|cyber|misalignment)_policy|data_inspection_failed")
_FILTER_WORDS = re.compile(r"(input|prompt) was flagged|blocked by content filter|content exists risk", re.I)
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
    (re.compile(r"unavailable|modelnotready"), 503),
    (re.compile(r"server|api_error|timeout|internal|modelstreamerror"), 500),
)
# An older SDK raises a plain ValueError for an error inside a Bedrock stream.
_BEDROCK_FRAME = re.compile(r"Bad response code.*?':exception-type': '(\w+)'")


class Reported(Exception):
    """An error that a provider has put inside an answer."""

    def __init__(self, body: Any) -> None:
        self.body = body


def account(error: Exception) -> Any:
    """All that the provider said of an error. An SDK's `body` and text may each hold only a part."""
    with suppress(AttributeError, ValueError, RuntimeError):  # no response, no JSON, or inside a stream
        return _unwrapped(json.loads(error.response.text, object_hook=_without_echo))  # type: ignore[attr-defined]
    return _unwrapped(getattr(error, "body", None)) or str(error)


def fields(error: Exception) -> dict[str, Any]:
    """That account, if it has named parts."""
    return said if isinstance(said := account(error), dict) else {}


def _unwrapped(body: Any) -> Any:
    if isinstance(body, list) and len(body) == 1:  # Gemini's form
        body = body[0]
    if not (isinstance(body, dict) and isinstance(body.get("error"), dict)):
        return body
    return {key: value for key, value in body.items() if key != "error"} | body["error"]


def _without_echo(part: dict[str, Any]) -> dict[str, Any]:
    """A server may quote the request, whose words must not be taken for its own."""
    return part | dict.fromkeys(part.keys() & {"input", "flagged_input"}, "[the request]")


def is_filtered(error: dict[str, Any]) -> bool:
    """Whether these fields are a content filter's verdict."""
    if _FILTER_KINDS.search(_kind(error)):
        return True
    if isinstance(metadata := error.get("metadata"), dict) and "flagged_input" in metadata:
        return True
    return bool(_FILTER_WORDS.search(str(error.get("message"))))


def refuses_limit(message: str, status: int) -> bool:
    """Whether the request may pass with a lower output limit."""
    if _PAST_THE_QUOTA.search(message):
        return True
    return status in (400, 402, 413, 416, 422) and bool(_ABOUT_THE_LIMIT.search(message))


def is_too_long(message: str) -> bool:
    return bool(window_in(message) or _TOO_LONG.search(message))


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


def is_unknown_path(error: ModelError) -> bool:
    """A 404 is also the answer for an unknown model, and then says so."""
    said = str(error)
    return said.startswith(("HTTP 404", "HTTP 405")) and not re.search("model|deployment", said, re.I)


def unavailable(message: str) -> ModelError:
    return ModelError(message, code="model_unavailable", retryable=True)


def reported(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a provider's own report, whether it came as an HTTP status or inside a 200."""
    error = _unwrapped(body)
    message = f"HTTP {status}: {error}"
    if status == 200:
        status = _status_inside(error)
    if status == 402 or _NO_CREDIT.search(message):
        return ModelError(message, code="model_rate_limited")
    if status in (401, 403) or _BAD_KEY.search(message):
        return ModelError(message, code="model_auth")
    if _NO_TOOLS.search(message):
        return tools_unsupported(message)
    if status != 429 and is_too_long(message):
        remedy = "Set context_window to the server's true limit, lower max_tokens, or use a larger model."
        return ModelError(f"the prompt does not fit. {remedy} {message}", code="context_length")
    # From the API itself: a gateway with nothing behind it sends text.
    if status == 503 and isinstance(error, dict):
        message = f"it is overloaded. {message}"
    if status in (408, 409, 429, 498) or status >= 500 or OVERLOADED.search(_kind(error)):
        code = "model_rate_limited" if status == 429 else "model_unavailable"
        return ModelError(message, code=code, retryable=True, retry_after=web.retry_after(headers or {}))
    return ModelError(message)


def is_broken_connection(error: Exception, sdk: Any) -> bool:
    # By name, since an SDK may be built on httpx or on httpx2.
    is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    # JSON that does not parse is what a cut in the middle of an event leaves.
    return is_transport or isinstance(error, sdk.APIConnectionError | json.JSONDecodeError)


def translate(error: Exception, sdk: Any) -> ModelError:
    """The error for an exception out of `sdk`, the `openai` or the `anthropic` module."""
    if isinstance(error, ModelError):
        return error
    if isinstance(error, Reported):
        return reported(error.body)
    if "ReadTimeout" in (type(error).__name__, type(error.__cause__).__name__):
        return unavailable("the server went silent. If the model needs longer, raise the timeout setting.")
    if is_broken_connection(error, sdk):
        return unavailable(f"{type(error).__name__}: {error} ({error.__cause__!r})")
    if isinstance(error, sdk.APIStatusError):
        return reported(account(error), error.status_code, error.response.headers)
    if isinstance(error, sdk.APIError):
        return reported(account(error))
    if kind := _BEDROCK_FRAME.match(str(error)):
        return reported({"type": kind[1], "message": str(error)})
    return ModelError(f"the call failed or its answer was not in the API's format ({error!r})")


def _status_inside(error: Any) -> int:
    fields = error if isinstance(error, dict) else {"type": error}
    if re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
        return int(fields["code"])
    otherwise = 503 if OVERLOADED.search(str(error)) else 400
    return next((status for pattern, status in _STATUS_OF_KIND if pattern.search(_kind(fields))), otherwise)


def _kind(error: Any) -> str:
    names = ("type", "code", "status", "error") if isinstance(error, dict) else ()
    return " ".join(str(error.get(name)) for name in names).lower()
