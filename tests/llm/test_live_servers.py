"""Whole turns on real models behind llama.cpp's server and Ollama, at temperature 0."""

import asyncio
import json
import struct
import zlib
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated

import httpx2
import pytest
from pydantic import Field

from tests.support import model_servers
from tests.support.model_calls import ask, request
from tests.support.model_servers import CHATML, PROJECTOR, TEXT_MODEL, VISION_MODEL
from tests.support.transcripts import call, note, result, send, user
from toolaware import Attachment, Settings, ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.llm import (
    AnthropicLLM,
    ModelError,
    OpenAICompatibleLLM,
    OpenAILLM,
    ToolSpec,
    resolve,
)

pytestmark = pytest.mark.heavy

SUPPORT = Path(model_servers.__file__).parent
APIS = [(OpenAICompatibleLLM, "/v1"), (OpenAILLM, "/v1"), (AnthropicLLM, "")]
FAST = Settings(mode="fast", timeout=800, max_steps=2)
# An earlier answer is in the prompt, since servers differ most in how they take one.
HISTORY = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello."}]
# Short prompts, which a small model follows and a slow server reads soon.
PROMPTS = {
    "route_and_plan": """\
{% for message in history %}{{ role(message.role) }}{{ message.content }}{% endfor %}
{{ role("user") }}{{ user_message }}""",
    "final_composer": """\
{% for city in ("Oslo", "Cairo") %}{{ role("user") }}"{{ city }}"{{ role("assistant") }}It is in {{ city }}.{% endfor %}
{{ role("user") }}{% for step in results %}{{ step.text }}{% endfor %}""",
}


@pytest.fixture(scope="module")
def llama_cpp():
    with model_servers.llama_server(
        TEXT_MODEL, "--chat-template-file", SUPPORT / "chatml_tools.jinja"
    ) as url:
        yield url


@pytest.fixture(scope="module")
def ollama_host(tmp_path_factory):
    template = (SUPPORT / "chatml_tools.gotmpl").read_text()
    modelfiles = {
        "plain": f'FROM {TEXT_MODEL}\nTEMPLATE """{CHATML}"""',
        "tools": f'FROM plain\nTEMPLATE """{template}"""',
    }
    with model_servers.ollama(tmp_path_factory.mktemp("modelfiles"), **modelfiles) as host:
        yield host


@pytest.fixture
def ollama(ollama_host, env):
    env.setenv("OLLAMA_HOST", ollama_host)
    env.setenv("TOOL_AWARE_CONTEXT_WINDOW", "2048")
    env.setenv("TOOL_AWARE_MAX_TOKENS", "60")
    return lambda name: resolve(f"ollama:{name}")


class Watched:
    """Keeps the adapter's replies: the turn would also read a call that came as text."""

    def __init__(self, llm):
        self.llm, self.replies = llm, []

    async def generate(self, request):
        async for item in self.llm.generate(request):
            self.replies += [] if isinstance(item, str) else [item]
            yield item


async def track_a_parcel(llm, stream):
    asked = []

    @tool(name="find.parcel", read_only=True)
    def find_parcel(number: int) -> str:
        """Say where a parcel is."""
        asked.append(number)
        return "Lisbon"

    watched, gate = Watched(llm), PermissionGate(allow=["*"])
    pipeline = ToolAwarePipeline(
        llm=watched, tools=[find_parcel], permissions=gate, settings=FAST, prompts=PROMPTS
    )
    if stream:
        turn = [event async for event in pipeline.stream("Where is parcel 4172?", history=HISTORY)][-1].result
    else:
        turn = await pipeline.run("Where is parcel 4172?", history=HISTORY)
    assert (turn.status, asked) == ("completed", [4172]), watched.replies
    assert "Lisbon" in turn.reply
    assert [call.name for call in watched.replies[0].tool_calls] == ["find.parcel"]
    assert all(reply.input_tokens and reply.output_tokens for reply in watched.replies)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "path"), APIS)
async def test_a_tool_turn_through_each_api_of_llama_cpp(llama_cpp, kind, path, stream):
    llm = kind("smollm2", base_url=llama_cpp + path, api_key="none", max_tokens=60, tool_calling="native")
    await track_a_parcel(llm, stream)


@pytest.mark.parametrize(("kind", "path"), APIS)
async def test_llama_cpp_refuses_what_the_model_cannot_read(llama_cpp, kind, path):
    llm = kind("smollm2", base_url=llama_cpp + path, api_key="none", max_tokens=1)
    for attachment in (square(0, 0, 0), Attachment(data=b"%PDF-1.7", media_type="application/pdf")):
        with pytest.raises(ModelError) as caught:
            await ask(llm, attachments=(attachment,))
        assert caught.value.code == "attachments_unsupported", caught.value
    with pytest.raises(ModelError) as caught:
        await ask(llm, "word " * 3000)
    assert (caught.value.code, llm.context_window) == ("context_length", 2048)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_turn_through_ollama(ollama, stream):
    await track_a_parcel(ollama("tools"), stream)


@pytest.mark.parametrize("stream", [False, True])
async def test_ollama_never_cuts_a_prompt_or_drops_an_image_in_silence(ollama, stream):
    for code, options in (
        ("context_length", {"text": "word " * 3000}),
        ("context_length", {"system": "word " * 3000}),
        ("attachments_unsupported", {"attachments": (square(0, 0, 0),)}),
    ):
        with pytest.raises(ModelError) as caught:
            await ask(ollama("plain"), stream=stream, **options)
        assert caught.value.code == code, caught.value


async def test_enums_dates_and_bounds_are_in_the_prompt_that_ollama_makes(ollama, ollama_host, env):
    class Size(Enum):
        SINGLE, DOUBLE = "single", "double"

    @tool
    def book(day: date, size: Size, nights: Annotated[int, Field(ge=1, le=14)] = 2):
        """Book a room."""

    env.setenv("TOOL_AWARE_MAX_TOKENS", "1")
    bodies, send = [], httpx2.AsyncClient.send

    async def copying(client, request, **options):
        bodies.append(request.content)
        return await send(client, request, **options)

    env.setattr(httpx2.AsyncClient, "send", copying)
    await ask(ollama("tools"), tools=(ToolSpec("book", book.description, book.parameters),))
    only_render = bodies[-1].removesuffix(b"}") + b', "_debug_render_only": true}'
    answer = httpx2.post(f"http://{ollama_host}/api/chat", content=only_render, timeout=600, trust_env=False)
    prompt = answer.json()["_debug_info"]["rendered_template"].replace("\\", "")
    for rule in ('["single","double"]', "YYYY-MM-DD", '"maximum":14', '"minimum":1', '"default":2'):
        assert rule in prompt


async def read_a_round(llm):
    """A longer argument and a longer result each make a longer prompt, so the server has shown both."""
    spec = ToolSpec("find.parcel", "Say where a parcel is.", {"properties": {"number": {"type": "integer"}}})
    for tools in ((spec,), ()):
        sizes = []
        for number, place in ((1, "Lisbon"), (41724172, "Lisbon"), (41724172, "Lisbon, at the old harbour")):
            items = [user("Where is it?"), call("c1", spec.name, number=number), result("c1", place)]
            reply = await send(llm, [*items, note("It is noon.")], tools=tools)
            sizes.append(reply.input_tokens)
        assert sizes == sorted(set(sizes))


@pytest.mark.parametrize(("kind", "path"), APIS)
async def test_llama_cpp_takes_a_call_and_its_result(llama_cpp, kind, path):
    await read_a_round(
        kind("smollm2", base_url=llama_cpp + path, api_key="none", max_tokens=1, tool_calling="native")
    )


async def test_ollama_takes_a_call_and_its_result(ollama, env):
    env.setenv("TOOL_AWARE_MAX_TOKENS", "1")
    await read_a_round(ollama("tools"))


async def cancel_midway(llm):
    begun = asyncio.Event()

    async def read():
        async for _ in llm.generate(request("Count to a thousand.", stream=True)):
            begun.set()

    reading = asyncio.create_task(read())
    await asyncio.wait_for(begun.wait(), 300)
    assert reading.cancel()
    await asyncio.wait([reading])


@pytest.mark.parametrize(("kind", "path"), APIS)
async def test_llama_cpp_stops_writing_a_stream_that_is_cancelled(llama_cpp, kind, path):
    params = {"ignore_eos": True}
    await cancel_midway(
        kind("smollm2", base_url=llama_cpp + path, api_key="none", max_tokens=1900, params=params)
    )
    async with httpx2.AsyncClient(timeout=300, trust_env=False) as http:
        while busy := [
            slot for slot in (await http.get(f"{llama_cpp}/slots")).json() if slot["is_processing"]
        ]:
            assert busy[0]["next_token"][0]["n_decoded"] < 500
            await asyncio.sleep(0.2)


async def test_ollama_stops_writing_a_stream_that_is_cancelled(ollama, env):
    endless = {"type": "array", "items": {"type": "integer"}, "minItems": 900}
    env.setenv("TOOL_AWARE_PARAMS", json.dumps({"format": endless, "num_predict": 1900}))
    await cancel_midway(ollama("plain"))
    env.setenv("TOOL_AWARE_PARAMS", '{"num_predict": 1}')
    # It serves one call at a time, and the first would take minutes.
    await asyncio.wait_for(ask(ollama("plain")), 30)


async def book_a_room(llm):
    @tool(name="rooms.book")
    def book(day: date):
        """Book a hotel room."""

    spec = ToolSpec(book.name, book.description, book.parameters)
    _, reply = await ask(
        llm, "Reserve a room on Sunday\n(Sunday is from 2030-05-05 to 2030-05-05)", tools=(spec,)
    )
    call = reply.tool_calls[0]
    # The server holds the form. So small a model does not copy the year reliably.
    assert (call.name, date.fromisoformat(call.arguments["day"]).strftime("%m-%d")) == ("rooms.book", "05-05")


async def test_a_model_with_no_tool_calling_gets_its_tools_on_ollama(ollama):
    await book_a_room(ollama("plain"))


async def test_a_model_with_no_tool_calling_gets_its_tools_on_llama_cpp():
    with model_servers.llama_server(TEXT_MODEL) as url:
        await book_a_room(OpenAICompatibleLLM("smollm2", base_url=f"{url}/v1", max_tokens=60))


def square(*colour):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head, rows = struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0), (b"\0" + bytes(colour) * 64) * 64
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", head)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return Attachment(data=png, media_type="image/png")


async def test_a_turn_with_an_image():
    with model_servers.llama_server(VISION_MODEL, "--mmproj", PROJECTOR) as url:
        llm = OpenAICompatibleLLM("smolvlm", base_url=f"{url}/v1", max_tokens=20)
        prompts = {"final_composer": "{{ user_message }}\nAnswer with one word."}
        pipeline = ToolAwarePipeline(llm=llm, settings=FAST, prompts=prompts)
        turn = await pipeline.run("What color is this image?", attachments=[square(0, 160, 0)])
    assert "green" in turn.reply.lower()
