"""What the library's HTTP clients share: those of models, MCP servers and HTTP tools."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssl import SSLContext

_WORD = re.compile(r'[^\s"<>]+')
_OF_A_SIGN_IN = re.compile(r"\b(client_id|code|code_challenge\w*)=")
_STATE = re.compile(r"(?<=[?&]state=)[\w.~%-]+")
OWN_STATE = "toolaware-sign-in-"  # how the `state` of each sign-in that this library begins starts
_OWN_STATE = re.compile(rf"{OWN_STATE}[\w-]*")


def without_own_states(text: str) -> str:
    """For a model, which may have to pass on the sign-in address that a tool gave, but never one of ours."""
    return _OWN_STATE.sub("hidden", text)


def without_states(value: Any) -> Any:
    """`value` less the `state` of each sign-in address. With it, a reader could make a link that ends the sign-in."""
    return _without_states(value) if "state=" in repr(value) else value


def _without_states(value: Any) -> Any:
    def hidden(word: re.Match[str]) -> str:
        return _STATE.sub("hidden", word[0]) if _OF_A_SIGN_IN.search(word[0]) else word[0]

    if isinstance(value, str):
        return _WORD.sub(hidden, value) if "state=" in value else value
    if isinstance(value, dict):
        return {key: _without_states(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_states, value))
    return value


def retry_after(headers: Mapping[str, Any]) -> float | None:
    """The seconds that a response asks its client to wait: as a number, an HTTP date or `Retry-After-Ms`."""
    from email.utils import parsedate_to_datetime

    given = {str(name).lower(): str(value).strip() for name, value in headers.items()}
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", given.get(name, "")):
            return float(given[name]) / per_second
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(given.get("retry-after", "")).timestamp() - time.time(), 0.0)
    return None


def tls_context() -> "SSLContext":
    """Trusts the authorities that `SSL_CERT_FILE` or `SSL_CERT_DIR` names, or else the system's."""
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _tls_context(*_variables: str | None) -> "SSLContext":
    """Made once for each setting: loading a file of certificates is most of what a new client costs."""
    import httpx2

    return httpx2.create_ssl_context()


def setup_fault(error: BaseException | None) -> str | None:
    """The cause and remedy of a failed connection, if trying again cannot help."""
    from ssl import SSLCertVerificationError

    import httpx2

    while error:
        if isinstance(error, SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}). "
                "For a private authority, set SSL_CERT_FILE"
            )
        if isinstance(error, httpx2.ProxyError) and str(error)[:3] in ("403", "407"):
            return f"the proxy refused with {str(error)[:3]}. Check HTTPS_PROXY and NO_PROXY"
        error = error.__cause__ or error.__context__
    return None
