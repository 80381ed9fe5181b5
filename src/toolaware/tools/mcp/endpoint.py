"""Where a server is, and which parts of that are secret."""

import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

Headers = tuple[tuple[str, str], ...]

# Hiding a shorter value, such as the "true" of USE_TOKEN=true, would garble results.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"auth(?!or(?!i))|token|key|secret|pass|pwd|cookie|credential|sig|jwt|[-_]pat$", re.I
)
_PLACE_NAME = re.compile(r"[-_](file|path|dir|ur[il]|host)$", re.I)
_SCHEME = re.compile(r"(?:bearer|basic|token) +(\S+)", re.I)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, repr=False)
class Caller:
    """Who a session speaks for. Equal callers share one, and no others do.

    `user` is set where the session is that user's alone, and `login` names their sign-in. `auth` adds a token.
    """

    headers: Headers
    user: str | None = None
    login: str = ""
    auth: Any = field(default=None, compare=False)


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A program to start, or a URL. With `elicitation`, the server is told that it may ask the user."""

    name: str
    command: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str | None
    url: str
    connect_timeout: float
    transport: str | None
    elicitation: bool = False

    @classmethod
    def checked(
        cls, name: Any, command: Any, url: Any, env: Any, cwd: Any, connect_timeout: float, transport: Any
    ) -> Self:
        """Raises a `ValueError` that names the remedy and quotes no value."""
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise ValueError("the name must be printable text, such as 'calendar'")
        if bool(command) == bool(url):
            raise ValueError("pass either command=[...] or url=...")
        if command and not (isinstance(command, list | tuple) and all(map(_is_text, command))):
            raise ValueError("command must be a list of text, such as ['npx', '-y', 'a-server']")
        if url and not is_web_address(url):
            raise ValueError("url must be an http:// or https:// address")
        if url and (env or cwd):
            raise ValueError("env and cwd go with command=. Give a url its credentials in headers=")
        if transport not in (None, "http", "sse") or (transport and command):
            raise ValueError("transport is 'http' or 'sse', and goes with url=")
        for variable, value in (env or {}).items():
            if not _is_text(value):
                raise ValueError(f"env[{variable!r}] is {type(value).__name__}. Pass text")
        if not connect_timeout > 0:
            raise ValueError("connect_timeout must be seconds above 0")
        words = tuple(map(os.fspath, command or ()))
        variables = {variable: os.fspath(value) for variable, value in (env or {}).items()}
        return cls(name, words, variables, cwd and os.fspath(cwd), url or "", connect_timeout, transport)

    def secrets(self, headers: Headers) -> list[str]:
        """The credentials that a session with these headers gives the server, longest first."""
        url = urlsplit(self.url)
        named = [*headers, *self.env.items(), *parse_qsl(url.query)]
        for before, word in pairwise(self.command):
            flag, equals, value = word.partition("=")
            named.append((flag, value) if equals else (before if before.startswith("-") else "", word))
        # Hosted servers often carry the key as a part of the path.
        in_path = (part for part in url.path.split("/") if len(part) >= 20 and re.search(r"\d", part))
        found = {*_secret_values(named), *in_path}
        if url.username or url.password:
            login = unquote(f"{url.username}:{url.password or ''}")
            found |= {unquote(url.password or url.username or ""), b64encode(login.encode()).decode()}
        return sorted((value for value in found if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)

    def scrub(self, text: str, headers: Headers) -> str:
        for secret in self.secrets(headers):
            text = text.replace(secret, "[hidden]")
        return text


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_web_address(url: object) -> bool:
    try:
        parts = urlsplit(url if isinstance(url, str) and url.isprintable() else "")
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _secret_values(named: Iterable[tuple[str, str]]) -> Iterator[str]:
    for name, value in named:
        if _SECRET_NAME.search(name) and not _PLACE_NAME.search(name):
            yield value
        if name == "cookie":
            yield from (pair.partition("=")[2].strip() for pair in value.split(";"))
        yield from _SCHEME.findall(value)
        for password in _URL_PASSWORD.findall(value):
            yield from (password, unquote(password))


def checked_headers(headers: object) -> Headers:
    """Headers in the one form that identifies a session. A `ValueError` never quotes a value."""
    if not isinstance(headers, Mapping):
        raise ValueError(f"headers must be a dict of text, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name must be one word, such as 'Authorization'")
        if not isinstance(value, str) or not (value.isascii() and value.strip().isprintable()):
            raise ValueError(f"header {name!r} must be one line of ASCII text")
    return tuple(sorted((name.lower(), value.strip()) for name, value in headers.items()))
