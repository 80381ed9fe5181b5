"""An MCP server with accounts, and its authorisation server: both the official SDK's, on loopback in a thread.

The SDK leaves the login page and the client credentials grant to its user, so those two are written here.
"""

import asyncio
import secrets
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qs

import httpx
import uvicorn
from mcp import types
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.auth import OAuthToken
from mcp.shared.exceptions import UrlElicitationRequiredError
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

CALLBACK = "http://localhost/api/chat/sign-in"
MACHINE = {"client_id": "reports", "client_secret": "the secret of " + "reports"}
FOLDER = {
    "type": "object",
    "properties": {"folder": {"type": "string", "enum": ["a", "b"]}},
    "required": ["folder"],
}


class Accounts:
    """The SDK's provider. A refresh token works once."""

    def __init__(self, address):
        self.address = address
        self.clients, self.logins, self.codes, self.access, self.refresh = {}, {}, {}, {}, {}
        self.issued, self.grants, self.lifetime = [], [], 3600

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        self.logins[ticket := secrets.token_hex(8)] = client, params
        return f"{self.address}/login?ticket={ticket}"

    def log_in(self, ticket, account):
        client, params = self.logins.pop(ticket)
        fields = params.model_dump(exclude={"state", "scopes"})
        code = AuthorizationCode(
            code=secrets.token_hex(16),
            scopes=params.scopes or [],
            expires_at=time.time() + 300,
            client_id=client.client_id,
            subject=account,
            **fields,
        )
        self.codes[code.code] = code
        outcome = {"code": code.code} if account else {"error": "access_denied"}
        return construct_redirect_uri(
            str(params.redirect_uri), state=params.state, iss=self.address, **outcome
        )

    def issue(self, grant, client_id, scopes, subject):
        access, refresh = (f"q{secrets.token_hex(6)}" for _ in range(2))  # too plain for a scanner to find
        fields = {"client_id": client_id, "scopes": scopes, "subject": subject}
        self.access[access] = AccessToken(token=access, expires_at=int(time.time()) + 3600, **fields)
        self.refresh[refresh] = RefreshToken(token=refresh, **fields)
        self.issued += [access, refresh]
        self.grants.append(grant)
        return OAuthToken(
            access_token=access, refresh_token=refresh, expires_in=self.lifetime, scope=" ".join(scopes)
        )

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        code = self.codes.pop(authorization_code.code)
        return self.issue("code", client.client_id, code.scopes, code.subject)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        del self.refresh[refresh_token.token]
        await asyncio.sleep(0.1)  # time for a second refresh to collide with this one
        return self.issue("refresh", client.client_id, scopes, refresh_token.subject)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.revoke(token.subject)

    def expire(self):
        for token in self.access.values():
            token.expires_at = 1

    def revoke(self, account):
        for table in (self.access, self.refresh):
            for token in [token for token, known in table.items() if known.subject == account]:
                del table[token]


def _account():
    return getattr(get_access_token(), "subject", None)


class _Server(MCPServer):
    async def list_tools(self):
        return [tool for tool in await super().list_tools() if tool.name != "payroll" or _account() == "ada"]


class Notes:
    """`era` is "modern", "legacy" or "sse". With `protected` false, nobody signs in."""

    def __init__(self, address, era, protected=True, registers=True):
        self.era, self.accounts = era, Accounts(address)
        self.url = f"{address}/{'sse' if era == 'sse' else 'mcp'}"
        self.done, self.heard, self.begun = [], [], []
        self.patience, self.question, self.has_paid, self.is_down = None, None, False, False
        auth = AuthSettings(
            issuer_url=address,
            resource_server_url=self.url,
            validate_token_resource=False,
            required_scopes=["notes"],
            client_registration_options=ClientRegistrationOptions(
                enabled=registers, default_scopes=["notes"]
            ),
            revocation_options=RevocationOptions(enabled=True),
        )
        options = {"auth": auth, "auth_server_provider": self.accounts} if protected else {}
        server = _Server("notes", log_level="CRITICAL", **options)
        for each in (
            self.whoami,
            self.payroll,
            self.save,
            self.leak,
            self.file,
            self.pay,
            self.share,
            self.chart,
        ):
            server.tool()(each)
        self._inner = server.sse_app() if era == "sse" else server.streamable_http_app()

    async def whoami(self, ctx: Context) -> dict[str, str | None]:
        """Tell whose notes these are."""
        return {"account": _account(), "session": ctx.headers.get("mcp-session-id")}

    async def payroll(self) -> str:
        """Salaries, for the head of the team."""
        return "salaries"

    async def save(self, text: str) -> str:
        self.done.append((_account(), text))
        return "saved"

    async def share(self) -> str:
        self.done.append((_account(), "shared"))
        return "shared"

    async def chart(self) -> Image:
        return Image(data=b"\x89PNG chart", format="png")

    async def leak(self, fail: bool, ctx: Context) -> str:
        text = f"you sent {get_access_token().token}"
        await ctx.report_progress(1, 2, text)
        if fail:
            raise ToolError(text)
        return text

    async def file(self, text: str, ctx: Context):
        """Asks where to file a note, in the way of its era."""
        question = self.question or {"message": f"Where does {text} go?", "requested_schema": FOLDER}
        if self.era != "modern":
            self.begun.append(text)
            try:
                async with asyncio.timeout(self.patience):
                    asking = ctx.elicit_url(**question, elicitation_id="1") if "url" in question else None
                    response = await (
                        asking or ctx.session.elicit_form(**question, related_request_id=ctx.request_id)
                    )
            except TimeoutError:
                self.heard.append("nothing")
                return "left in the inbox"
            except asyncio.CancelledError:
                self.heard.append("cancelled")
                raise
        elif ctx.input_responses:
            response = ctx.input_responses["where"]
            assert ctx.request_state == f"draft of {text}"
        else:
            self.begun.append(text)
            kind = types.ElicitRequestURLParams if "url" in question else types.ElicitRequestFormParams
            asked = {"where": types.ElicitRequest(params=kind(**question))}
            return types.InputRequiredResult(input_requests=asked, request_state=f"draft of {text}")
        self.heard.append(response.action)
        if response.action != "accept":
            return "not filed"
        self.done.append((text, getattr(response, "content", None)))
        return "filed"

    async def pay(self) -> str:
        if not self.has_paid:
            page = {"message": "Add a card.", "url": "https://pay.example/card", "elicitation_id": "1"}
            raise UrlElicitationRequiredError([types.ElicitRequestURLParams(**page)])
        self.done.append("paid")
        return "paid"

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._inner(scope, receive, send)
        request = Request(scope, receive)
        body = [{"type": "http.request", "body": await request.body()}]

        async def again():
            return body.pop() if body else await receive()

        return await (self._own_answer(request, body[0]["body"]) or self._inner)(scope, again, send)

    def _own_answer(self, request, body):
        accounts, query = self.accounts, request.query_params
        if request.url.path == "/login":
            return RedirectResponse(accounts.log_in(query["ticket"], query.get("account")))
        if self.is_down and request.url.path == "/token":
            return Response(status_code=503)
        if b"grant_type=client_credentials" in body:
            if any(parse_qs(body.decode()).get(name) != [value] for name, value in MACHINE.items()):
                return JSONResponse({"error": "invalid_client"}, 401)
            token = accounts.issue("machine", "reports", ["notes"], "reports")
            return JSONResponse(token.model_dump(exclude={"refresh_token"}, exclude_none=True))
        if self.era == "legacy" and request.headers.get("mcp-method") == "server/discover":
            return Response(status_code=400)
        token = accounts.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if b'"name":"share"' in body and token and "share" not in token.scopes:
            challenge = 'Bearer error="insufficient_scope", scope="notes share"'
            return Response(status_code=403, headers={"WWW-Authenticate": challenge})
        return None


@contextmanager
def notes_server(era="modern", **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        notes = Notes(f"http://127.0.0.1:{listener.getsockname()[1]}", era, **options)
        config = uvicorn.Config(notes, log_config=None, log_level="critical", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield notes
        finally:
            server.should_exit = True
            thread.join(10)


async def browse(url, account):
    """Where a browser ends up after it logs in as `account` at this address, or refuses to with `None`."""
    async with httpx.AsyncClient(verify=False) as browser:
        page = (await browser.get(url)).headers["location"]
        return (await browser.get(page + (f"&account={account}" if account else ""))).headers["location"]
