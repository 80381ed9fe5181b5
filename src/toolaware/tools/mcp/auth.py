"""The two ways to get a server's tokens, as the host states them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from toolaware.errors import ConfigError
from toolaware.tools.mcp.endpoint import is_web_address


@dataclass(frozen=True)
class OAuth:
    """Each user signs in to the server for themselves.

    Their browser comes back to `callback_url`, with one more part added to its path that names the authorisation
    server. The client registers itself under `client_name`, unless it has a `client_id` from `issuer` or a
    `client_metadata_url`. `about` tells the model what the server is for, while it lists no tools.
    """

    callback_url: str
    _: KW_ONLY
    scopes: Sequence[str] | None = None
    client_name: str = "toolaware"
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    client_metadata_url: str | None = None
    about: str = ""

    def __post_init__(self) -> None:
        _check(self, "callback_url", "issuer")
        if not self.callback_url or set(self.callback_url) & set("?#{}"):
            raise ConfigError(
                "OAuth: callback_url takes no query or placeholder. Pass one like 'https://app.example/api/chat/sign-in'."
            )
        if self.client_secret and not self.client_id:
            raise ConfigError("OAuth: client_secret goes with client_id. Pass both.")
        if self.client_id and not self.issuer:
            raise ConfigError("OAuth: a client_id is sent only to the server that gave it out. Pass issuer=.")
        metadata = self.client_metadata_url
        if metadata is not None and not (
            is_web_address(metadata) and metadata.startswith("https:") and urlsplit(metadata).path.strip("/")
        ):
            raise ConfigError("OAuth: client_metadata_url must be an https:// address with a path.")


@dataclass(frozen=True, kw_only=True)
class ClientCredentials:
    """The application signs in as itself, for all of its users. The secret is sent only to `issuer`."""

    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check(self, "issuer")
        if not (self.issuer and self.client_id and self.client_secret):
            raise ConfigError("ClientCredentials: issuer, client_id and client_secret must not be empty.")


def _check(auth: OAuth | ClientCredentials, *addresses: str) -> None:
    kind, scopes = type(auth).__name__, auth.scopes or ()
    for name in addresses:
        if (url := getattr(auth, name)) is not None and not is_private_enough(url):
            raise ConfigError(f"{kind}: {name} must be an https:// address, or http:// on this machine.")
    if isinstance(scopes, str) or not all(isinstance(s, str) and s.split() == [s] for s in scopes):
        raise ConfigError(f"{kind}: scopes takes a list of single words, such as ['notes:read'].")
    if not all(isinstance(value, str | None) for value in (auth.client_id, auth.client_secret)):
        raise ConfigError(f"{kind}: client_id and client_secret must be text.")


def is_private_enough(url: str) -> bool:
    """Whether a credential may travel to this address."""
    if not is_web_address(url):
        return False
    parts = urlsplit(url)
    try:
        return parts.scheme == "https" or ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return f".{parts.hostname}".endswith(".localhost")
