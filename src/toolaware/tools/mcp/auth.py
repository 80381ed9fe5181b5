"""The two ways to get a server's tokens, as the host states them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from toolaware.errors import ConfigError
from toolaware.tools.mcp.endpoint import is_web_address


@dataclass(frozen=True)
class OAuth:
    """Each user signs in to the server for themselves. The SDK does discovery, registration, PKCE and refresh.

    Args:
        callback_url: Where the browser comes back to, with one more path segment that names the authorisation
            server. HTTPS, or HTTP on loopback.
        scopes: By default those that the server suggests. A call that is refused for want of one asks for a new
            sign-in.
        about: What the server is for, which the model is told while it lists no tools.
        client_name: The name under which the client registers itself.
        client_id: A client that you registered with `issuer`. Where one is needed, the log's
            `mcp_sign_in_failed` has the redirect address to register.
        client_secret: That client's secret.
        issuer: Its authorisation server.
        client_metadata_url: Your Client ID Metadata Document, for servers that take one.

    Each user has their own tools: see `pipeline.tools_for(user)`. Before signing in, those are what the server
    lists with no credentials, and the read `name.sign_in`. A turn with no user cannot sign in.

    A sign-in address is valid for 30 minutes, and only its user can finish it, in any browser. People who share a
    user id share the sign-in. Whoever reads its `state` in that time, and gets the user to open a link, could
    attach their own account. So no model, audit or span gets it; the reply and the user's conversation have it
    whole. A typed "yes" signs nobody in. To have the step try again, resume with `answers={request.id: {}}`.

    `finish_sign_in` gives the `state` `signed_in`, `declined` (the step is declined), `failed` (the turn waits,
    with a new address) or `unknown`. A failure is logged as `sign_in_failed`.

    Tokens are kept in the store under AES-256-GCM, for 180 days from the last refresh. They need `secret_key`,
    even with `plaintext_checkpoints`. A revoked token pauses the turn for a new sign-in. Erasing a user deletes
    their tokens, but only `sign_out` revokes them.

    One process at a time refreshes an expired token, and the request that got a 401 is sent again. A token that the
    server echoes becomes `[hidden]`, even with `redact=False`. Every turn reads one record from the store for each
    such server.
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
