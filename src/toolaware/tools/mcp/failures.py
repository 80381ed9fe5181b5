"""Why a request did not reach a server, or was not let in."""

from mcp.client import oauth
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from toolaware._support import web
from toolaware.errors import ToolError
from toolaware.tools.mcp.endpoint import Endpoint


class Unavailable(ToolError):
    """The server could not be reached or refused the caller, so nothing ran. `detail` is for the developer."""

    detail = ""
    needs_sign_in = False
    challenge: oauth.Challenge | None = None


class Expired(Unavailable):
    """The session had ended before the request, so a new one may send it again."""


def no_token(endpoint: Endpoint, error: oauth.OAuthError) -> Unavailable:
    """Why the SDK has no token to send. The authorisation server's own words are left out: they may hold one."""
    fault = web.setup_fault(error)
    is_passing = isinstance(error, oauth.OAuthUnavailableError) and not fault
    failure = Unavailable(
        f"Signing in to MCP server {endpoint.name!r} failed.", is_passing, error.retry_after
    )
    failure.detail = fault or f"{error} ({error.reason})"
    if isinstance(error, oauth.AuthorizationRequiredError):
        failure.needs_sign_in, failure.challenge = True, error.challenge
    elif isinstance(error, oauth.PreRegistrationRequiredError):
        failure.detail = (
            f"{error.issuer} does not let clients register themselves. Register one with the redirect address "
            f"{error.redirect_uri}, and give OAuth its client_id and issuer"
        )
    return failure


def cause_of(error: BaseException) -> BaseException | None:
    """The fault of the connection behind one of the SDK's errors."""
    if isinstance(error, MCPError) and isinstance(error.error.data, Exception):
        return error.error.data
    return error.__cause__ if isinstance(error, ConnectionClosedError) else None
