"""Secrets and personal data are planted wherever they can enter a turn, and looked for wherever it leaves text.

The model is scripted, and spoken to by the real SDK over HTTP. The MCP server and the database are real.
"""

import base64
import json
import logging
import re

import pytest
import structlog

from tests.support.mcp_servers import http_server
from tests.support.turns import KEY, NEEDS_TOOLS, pipeline
from tests.support.wire import KEY as PROVIDER_KEY
from tests.support.wire import Answer, Wire
from toolaware import Message, ToolContext, ToolError, tool
from toolaware.guards import Redactor
from toolaware.tools.mcp import MCPServer

SPOKEN = ("message", "history", "arguments")
FROM_TOOLS = ("result", "error", "exception", "progress")
PLACES = (*SPOKEN, *FROM_TOOLS, "document", "metadata", "deps", "header", "provider")
SECRETS = {place: "gh" + "p_" + (place + "Zq7" * 12)[:36] for place in PLACES}
# Only its name, or where it stands, says that each of these is a secret.
SECRETS |= {"header": "plain-words-of-a-header", "field": "Tr0ub4dor-horse", "provider key": PROVIDER_KEY}
PEOPLE = {place: f"canary.{place}@example.org" for place in PLACES if place != "header"}
PEOPLE["card"] = "4111 1111 1111 1111"
CANARIES = {("secret", p): v for p, v in SECRETS.items()} | {("person", p): v for p, v in PEOPLE.items()}
KINDS = ["plain", "paused", "submitted", "stored"]


def planted(place):
    return f"{SECRETS[place]} of {PEOPLE[place]}"


def found(*texts):
    """The canaries in these texts or bytes, also inside base64 that starts at any offset."""
    data = b"\n".join(text if isinstance(text, bytes) else str(text).encode() for text in texts)
    runs = [run[at:] for run in re.findall(rb"[\w+/-]{24,}", data) for at in range(4)]
    data += b"\n".join(base64.urlsafe_b64decode(run[: len(run) // 4 * 4]) for run in runs)
    return {name for name, value in CANARIES.items() if value.encode() in data}


def canaries(kind, *places):
    return {name for name in CANARIES if name[0] == kind and (not places or name[1] in places)}


@tool(read_only=True)
def look(text: str, ctx: ToolContext) -> dict:
    ctx.progress(planted("progress"))
    return {"text": planted("result"), "password": SECRETS["field"], "paid": PEOPLE["card"]}


@tool(read_only=True)
def refuse() -> None:
    raise ToolError(planted("error"))


@tool(read_only=True)
def crash() -> None:
    raise ValueError(planted("exception"))


@tool
def send(text: str) -> str:
    return text


def provider(request):
    """Calls every tool once, fails the summary with an error that quotes its key, and repeats what it is shown."""
    if request.tools and "function_call_output" not in json.dumps(request.body):
        text = {"text": planted("arguments")}
        reads = [("refuse", {}), ("crash", {}), ("notes.whoami", {}), ("notes.fail", {})]
        return Answer(calls=[("look", text), ("send", text), *reads])
    if "short_summary" in json.dumps(request.body):
        return Answer(status=400, error={"message": f"{planted('provider')} with {PROVIDER_KEY}"})
    if "needs_tools" in request.text:
        return NEEDS_TOOLS
    return " and ".join(value for value in CANARIES.values() if value in request.text)


@pytest.fixture(scope="module")
def address():
    with http_server() as address:
        yield address


@pytest.fixture(params=["structlog"])
def logs(request, caplog):
    caplog.set_level(logging.DEBUG, logger="toolaware")
    if request.param == "stdlib":
        yield lambda: [record.getMessage() for record in caplog.records if record.name == "toolaware"]
        return
    with structlog.testing.capture_logs() as lines:
        yield lambda: lines
    structlog.reset_defaults()


async def exercise(kind, address, folder, **settings):
    """One turn of this kind, and the canaries in each place that it left text."""
    disk, public = [], []

    def look_at_disk():
        disk.extend(file.read_bytes() for file in folder.iterdir())

    async def drain(events):
        async for event in events:
            public.append(event.public())
        public.append("".join(each.get("delta", "") for each in public if isinstance(each, dict)))
        look_at_disk()
        return event.result

    notes = MCPServer(
        "notes",
        url=f"{address}/mcp",
        headers=lambda ctx: {"Authorization": ctx.deps["header"]},
        read_only=True,
    )
    deps = {"header": f"Bearer {SECRETS['header']}", "session": planted("deps")}
    options = {
        "user": "ada",
        "deps": deps,
        "history": [Message("user", planted("history")), Message("assistant", "Noted.")],
        "trust_history": True,
        "metadata": {"note": planted("metadata")},
        "documents": [planted("document")],
        "conversation_id": "chat" if kind == "stored" else None,
    }
    gate = {"confirm": ["send"] * (kind != "plain"), "trust": ["*"]}
    settings = {"store": f"sqlite:///{folder}/turns.db", "secret_key": KEY, "mode": "full", **settings}
    with Wire(provider) as wire:
        async with pipeline(
            wire.llm("openai"), [look, refuse, crash, send, notes], gate, **settings
        ) as subject:
            if kind == "submitted":
                turn = await drain(
                    subject.watch(await subject.submit(planted("message"), **options), user="ada")
                )
            else:
                turn = await drain(subject.stream(planted("message"), **options))
            if kind != "plain":
                assert turn.pending[0].secret_args == (["text"] if settings.get("redact", True) else [])
                turn = await drain(
                    subject.resume_stream(turn.correlation_id, user="ada", approve=["s2"], deps=deps)
                )
            assert [step.success for step in turn.trace.steps] == [True, True, False, False, True, False]
            audit = [event.model_dump_json() for event in await subject.audit(turn.correlation_id)]
            public.append((await subject.poll(turn.correlation_id, user="ada")).public())
    look_at_disk()
    calls = [item for r in wire.requests for item in r.body["input"] if item.get("type") == "function_call"]
    rest = [
        r.body | {"input": [item for item in r.body["input"] if item not in calls]} for r in wire.requests
    ]
    return {
        "audit": found(*audit),
        "prompts": found(*map(json.dumps, rest)),
        "own calls": found(*calls),
        "browser": found(*public),
        "disk": found(*disk),
        "trace": found(turn.trace.model_dump_json()),
    }


@pytest.mark.parametrize(
    ("kind", "logs"), [*((kind, "structlog") for kind in KINDS), ("paused", "stdlib")], indirect=["logs"]
)
@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_each_canary_goes_only_where_it_may(kind, mode, address, tmp_path, logs):
    seen = await exercise(kind, address, tmp_path, mode=mode)
    assert "[EMAIL_" in str(logs())
    assert found(logs()) == seen["audit"] == set()
    people = canaries("person", *SPOKEN, "result", "error", "document", "card")
    assert seen["prompts"] - canaries("secret", "message", "history") == people
    assert seen["own calls"] == found(planted("arguments"))  # they go back as the model wrote them
    assert seen["browser"] == people | canaries("person", "progress")
    assert seen["disk"] == (people if kind == "stored" else set())
    assert seen["trace"] >= canaries("secret", "arguments", "result", "field", "error", "header")


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_with_mask_for_model_the_provider_sees_no_canary(mode, address, tmp_path):
    seen = await exercise("stored", address, tmp_path, mode=mode, redactor=Redactor(mask_for_model=True))
    assert seen["prompts"] == seen["own calls"] == set()


@pytest.mark.parametrize("logs", ["structlog", "stdlib"], indirect=True)
async def test_the_search_finds_them_with_redaction_off(address, tmp_path, logs):
    seen = await exercise("paused", address, tmp_path, redact=False)
    never_recorded = {name for name in CANARIES if name[1] in ("deps", "progress", "provider key")}
    assert seen["audit"] == seen["disk"] == set(CANARIES) - never_recorded
    assert found(logs()) >= canaries("secret", "provider", "error")
    assert seen["prompts"] & seen["browser"] >= canaries("secret", "result", "field", "header")


async def test_the_search_finds_them_in_a_journal_that_is_not_encrypted(address, tmp_path):
    seen = await exercise("paused", address, tmp_path, secret_key=None, plaintext_checkpoints=True)
    assert seen["disk"] >= canaries("secret", *SPOKEN, "result")
    assert not seen["disk"] & canaries("secret", "deps")


def test_the_search_reads_base64():
    assert found(b"aes1:x" + base64.urlsafe_b64encode(planted("deps").encode() + b"....")) == {
        ("secret", "deps"),
        ("person", "deps"),
    }
