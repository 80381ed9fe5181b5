"""Signing in to one server. The SDK does discovery, registration, PKCE and refresh; this keeps what it stores."""

import asyncio
import secrets
from typing import Any

import httpx2
from mcp.client import oauth

from toolaware._support.web import OWN_STATE
from toolaware.errors import StoreUnavailable
from toolaware.tools.context import Locker, ToolContext
from toolaware.tools.mcp.auth import ClientCredentials, OAuth
from toolaware.tools.mcp.endpoint import Endpoint
from toolaware.tools.mcp.http import plain_client
from toolaware.tools.personal import Callback

TOKEN_SECONDS = 180 * 24 * 3600  # from their last refresh
_LOGIN = "toolaware_login"
_BROWSER = "any"  # a sign-in is bound to its user; the library knows nothing of their browsers


def machine_auth(endpoint: Endpoint, given: ClientCredentials) -> httpx2.Auth:
    """Its tokens stay in memory, since new ones can be had at any time."""
    return oauth.ClientCredentialsAuth(endpoint.url, **vars(given), http_client_factory=plain_client)


class _Store:
    """The SDK's store. It locks a value in place while it refreshes, so processes never do that at once."""

    def __init__(self, locker: Locker) -> None:
        self._locker = locker

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return await self._locker.get(str(key))

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await self._locker.swap(str(key), expected, value, ttl or TOKEN_SECONDS)


class _Steps(oauth.OAuthSteps):
    """Names each sign-in, so that no session or list of tools outlives it: the next may be another account's."""

    async def start_authorization(self, *args: Any, **params: str | None) -> oauth.PendingAuthorization:
        """With a `state` that can be known in any text, such as a history that the host keeps."""
        pending = await super().start_authorization(*args, **params)
        state = OWN_STATE + pending.state
        return pending.model_copy(update={"state": state, "url": pending.url.replace(pending.state, state)})

    async def finish_authorization(self, *args: Any, **params: str | None) -> oauth.Tokens:
        return _named(await super().finish_authorization(*args, **params), secrets.token_hex(16))

    async def refresh(
        self, ctx: oauth.StepContext, tokens: oauth.Tokens, /, **params: str | None
    ) -> oauth.Tokens:
        return _named(await super().refresh(ctx, tokens, **params), tokens.extra[_LOGIN])


def _named(tokens: oauth.Tokens, login: str) -> oauth.Tokens:
    return tokens.model_copy(update={"extra": {**tokens.extra, _LOGIN: login}})


class SignIns:
    """Its methods raise the SDK's `OAuthError`, and take a context that has a user and `lockers`."""

    def __init__(self, endpoint: Endpoint, given: OAuth) -> None:
        self._endpoint, self._given = endpoint, given
        client = None
        if given.client_id and given.issuer:
            client = oauth.RegisteredClient(
                issuer=given.issuer, client_id=given.client_id, client_secret=given.client_secret
            )
        self._settings = oauth.ServerSettings(
            client=client,
            issuer=given.issuer,
            scopes=given.scopes,
            redirect_uri=given.callback_url.rstrip("/") + "/{issuer_hash}",
        )

    def _app(self, store: oauth.OAuthStore) -> oauth.OAuthApp:
        return oauth.OAuthApp(
            self._given.client_name,
            store=store,
            client_metadata_url=self._given.client_metadata_url,
            server_settings={self._endpoint.url: self._settings},
            steps=_Steps(),
            http_client_factory=plain_client,
        )

    def _app_of(self, ctx: ToolContext) -> oauth.OAuthApp:
        """It can reach this user's records and no others."""
        assert ctx.lockers
        return self._app(_Store(ctx.lockers(f"mcp:{self._endpoint.name}")))

    def _auth(self, ctx: ToolContext) -> oauth.UserAuth:
        return self._app_of(ctx).auth(self._endpoint.url, user_id=ctx.user.id)

    async def current(self, ctx: ToolContext) -> tuple[str, httpx2.Auth | None]:
        """The name of the user's sign-in and what sends its token, if they have one. It may have lapsed."""
        tokens = await (auth := self._auth(ctx)).get_tokens()
        return (tokens.extra[_LOGIN], auth) if tokens else ("", None)

    async def is_offered(self) -> bool:
        """Whether the server names an authorisation server."""
        auth = self._app(oauth.InMemoryOAuthStore()).auth(self._endpoint.url, user_id="nobody")
        try:
            await asyncio.wait_for(auth.discover(), self._endpoint.connect_timeout)
        except (oauth.OAuthError, TimeoutError):
            return False
        return True

    async def begin(self, ctx: ToolContext, challenge: oauth.Challenge | None) -> str:
        """The address at which the user signs in."""
        turn = {"correlation_id": ctx.correlation_id}
        return (await self._auth(ctx).start_authorization(challenge, session_id=_BROWSER, data=turn)).url

    async def finish(self, callback_url: str, ctx: ToolContext) -> Callback | None:
        """Exchange the callback's code, once however often it comes. Raises only `StoreUnavailable`."""
        try:
            done = await self._app_of(ctx).finish_authorization(
                callback_url, user_id=ctx.user.id, session_id=_BROWSER
            )
        except oauth.AuthorizationFailedError as error:
            return Callback(error.data["correlation_id"], error.reason) if error.data else None
        except oauth.OAuthError as error:
            raise StoreUnavailable(f"The sign-in could not be stored ({error.reason}). Try again.") from None
        return Callback(done.data["correlation_id"])

    async def end(self, ctx: ToolContext) -> None:
        """Delete the tokens, and ask their issuer to revoke them. Raises only `StoreUnavailable`."""
        try:
            await self._auth(ctx).delete_tokens()
        except oauth.OAuthError as error:
            raise StoreUnavailable(f"The tokens could not be deleted ({error.reason}). Try again.") from None
