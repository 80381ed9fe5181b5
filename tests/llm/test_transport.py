"""How the SDKs' requests travel: certificates, proxies, names, broken connections and a program's end."""

import asyncio
import base64
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import private_network
from tests.support.model_calls import ask, request
from tests.support.wire import KEY, Answer, Wire
from toolaware.errors import ModelError
from toolaware.llm import OpenAICompatibleLLM, OpenAILLM, transport

each_sdk = pytest.mark.parametrize("provider", ["openai", "anthropic"])


async def reply(llm, *args, **options):
    return (await ask(llm, *args, **options))[1].text


def address_of(server):
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    private_network.forget_proxies(monkeypatch)


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A model behind a certificate of a private authority, which is trusted."""
    root, own = private_network.certificates(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(root))
    with Wire("Hello", tls=private_network.server_tls(own)) as wire:
        yield wire


@each_sdk
async def test_calls_share_a_connection_over_tls(private, provider):
    llm = private.llm(provider)
    assert [await reply(llm), await reply(llm, stream=True), await reply(llm)] == ["Hello"] * 3
    assert private.connections == 1


@each_sdk
async def test_an_unknown_authority_gets_no_request(private, provider, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ModelError, match="CERTIFICATE_VERIFY_FAILED"):
        await reply(private.llm(provider))
    assert private.requests == []


async def test_a_certificate_for_another_host_gets_no_request(private):
    with pytest.raises(ModelError, match="mismatch"):
        await reply(private.llm("openai", base_url=private.url.replace("127.0.0.1", "localhost")))
    assert private.requests == []


@each_sdk
async def test_a_call_goes_through_the_proxy_unless_its_host_is_exempt(private, provider, monkeypatch):
    with private_network.proxy() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await reply(private.llm(provider)), proxy.seen) == ("Hello", [])
        monkeypatch.delenv("NO_PROXY")
        llm = private.llm(provider)
        assert (await reply(llm), proxy.seen) == ("Hello", [private.url])
        await llm.aclose()


async def test_a_name_is_looked_up_off_the_hosts_executor_and_each_address_is_tried(monkeypatch):
    private_network.name_hosts(monkeypatch)
    executor = ThreadPoolExecutor()
    executor.shutdown()  # so that it refuses all work
    asyncio.get_running_loop().set_default_executor(executor)
    with Wire("Hello") as wire, socket.socket() as deaf:
        deaf.bind(("127.0.0.2", int(wire.url.rpartition(":")[2])))
        assert await reply(wire.llm("openai", base_url=wire.url.replace("127.0.0.1", "shop.test"))) == "Hello"


async def test_a_lookup_that_hangs_is_an_outage(monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: go_on.wait(30) and [])
    monkeypatch.setattr(transport, "LOOKUP_SECONDS", 0.05)
    with pytest.raises(ModelError, match="ConnectTimeout") as caught:
        await reply(OpenAILLM("m", base_url="http://hung.test/v1", api_key=KEY))
    go_on.set()
    assert (caught.value.code, caught.value.retryable) == ("model_unavailable", True)


async def test_a_login_in_the_address_becomes_a_header():
    with Wire("Hello", check=False) as wire:
        await reply(wire.llm("compatible", base_url=wire.url.replace("//", "//ada:pw@")))
    assert wire.requests[0].headers["authorization"] == f"Basic {base64.b64encode(b'ada:pw').decode()}"


@pytest.mark.filterwarnings("error")
async def test_a_large_request_and_a_long_header_pass():
    with Wire(Answer("Hello", headers={"x-trace": "t" * 30_000})) as wire:
        assert await reply(wire.llm("openai"), text := "word " * 500_000) == "Hello"
    assert wire.requests[0].body["input"][-1]["content"][0]["text"] == text


async def test_a_slow_reader_gets_all_that_came_before_a_break():
    go_on, gone = asyncio.Event(), asyncio.Event()

    def chunk(delta, finish="null"):
        event = f'data: {{"choices": [{{"delta": {{"content": "{delta}"}}, "finish_reason": {finish}}}]}}\n\n'
        return b"%x\r\n%s\r\n" % (len(event), event.encode())

    async def serve(reader, writer):
        await reader.readuntil(b'"stream":true}')
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + chunk("Hello"))
        await go_on.wait()
        writer.write(chunk(" there", '"stop"'))
        writer.write_eof()
        await reader.read()
        writer.close()
        gone.set()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        llm = OpenAICompatibleLLM("m", base_url=address_of(server), api_key=KEY)
        pieces = llm.generate(request(stream=True))
        assert await anext(pieces) == "Hello"
        go_on.set()
        await asyncio.wait_for(gone.wait(), 30)
        assert [item async for item in pieces][-1].text == "Hello there"


async def test_an_answer_that_is_not_http_is_an_outage_that_names_no_key():
    async def serve(reader, writer):
        await reader.readuntil(b"}")
        writer.write(b"SSH-2.0-OpenSSH\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        llm = OpenAILLM("m", base_url=address_of(server), api_key=KEY)
        with pytest.raises(ModelError) as caught:
            await reply(llm)
    assert caught.value.code == "model_unavailable"
    assert KEY not in str(caught.value) and "[key]" not in str(caught.value)


@pytest.mark.heavy
def test_a_program_that_closes_nothing_ends_in_silence():
    program = """
import asyncio, gc, sys
from toolaware import ToolAwarePipeline
from toolaware.llm import OpenAILLM

def chat():
    return ToolAwarePipeline(llm=OpenAILLM("m", base_url=sys.argv[1], api_key="key"))

kept = chat()
print(kept.run_sync("Hi").reply, chat().run_sync("Hi").reply, asyncio.run(chat().run("Hi")).reply)
gc.collect()
print(asyncio.new_event_loop().run_until_complete(kept.run("Hi")).reply)
"""
    with Wire("Hello", check=False) as wire:
        done = subprocess.run([sys.executable, "-c", program, wire.url], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["Hello"] * 4, "")
