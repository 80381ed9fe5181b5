"""HTTP tools and MCP servers behind a private certificate authority and a proxy."""

import pytest

from tests.support import private_network
from tests.support.http_recorder import serving
from tests.support.mcp_servers import call, http_server
from toolaware.errors import ToolError
from toolaware.tools import HTTPTool, MCPServer, OpenAPITools


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return private_network.certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def addresses(files):
    with serving(private_network.server_tls(files[1])) as api, http_server(files[1]) as mcp:
        yield {"http": api.url, "openapi": api.url, "mcp": mcp, "sse": mcp}


@pytest.fixture(autouse=True)
def company(monkeypatch, files):
    private_network.forget_proxies(monkeypatch)
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))


@pytest.fixture
def proxy(company, monkeypatch):
    with private_network.proxy() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        yield proxy


@pytest.fixture(params=["http", "openapi", "mcp", "sse"])
def kind(request):
    return request.param


async def fault_of(kind, address):
    """Why a call fails, or None if it works."""
    if kind in ("mcp", "sse"):
        transport = "sse" if kind == "sse" else None
        async with MCPServer("notes", url=f"{address}/{kind}", transport=transport) as server:
            if await server.list_tools():
                assert await call(server, "numbers") == [1, 2]
            return server.error
    document = {"openapi": "3.1.0", "paths": {"/": {"post": {}}}}
    (tool,) = (
        HTTPTool("add", address, method="POST")
        if kind == "http"
        else OpenAPITools(document, base_url=address)
    )
    try:
        assert (await tool())["body"] == {"ok": True}
    except ToolError as error:
        assert (type(error), error.retryable) == (ToolError, False)
        return error.message


async def test_a_call_goes_through_the_proxy_unless_its_host_is_exempt(kind, addresses, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (await fault_of(kind, addresses[kind]), proxy.seen) == (None, [])
    monkeypatch.delenv("NO_PROXY")
    assert (await fault_of(kind, addresses[kind]), set(proxy.seen)) == (None, {addresses[kind]})


async def test_an_unknown_authority_is_refused_with_the_remedy(kind, addresses, proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(private_network.certificates(tmp_path)[0]))
    assert "set SSL_CERT_FILE" in await fault_of(kind, addresses[kind])


async def test_a_certificate_for_another_host_is_refused(kind, addresses, proxy):
    assert "mismatch" in await fault_of(kind, addresses[kind].replace("127.0.0.1", "localhost"))


async def test_a_proxys_refusal_is_named_without_its_password(kind, addresses, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("open", "wrong"))
    fault = await fault_of(kind, addresses[kind])
    assert "proxy refused with 407" in fault and "sesame" not in fault
