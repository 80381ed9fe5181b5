"""What a released version stored opens whole in this one. The files beside this one are never written again."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.turns import scripted
from toolaware import Settings, ToolAwarePipeline, tool
from toolaware.guards import PermissionGate
from toolaware.integrations.data_protection import DataProtectionTools
from toolaware.testing import replay

KEY, NOW = "k" * 32, datetime(2027, 1, 4, 9, tzinfo=UTC)
TOKEN = "enc14cn2l75fdjaqwqch74wrflf2ehm6ha46n3gyfsv4rolw3avfynkw6vghwmsjbdfqxexq"


def build(path, outbox, llm):
    @tool(read_only=True)
    def latest() -> dict:
        return {"from": "bob@example.com"}

    def send(to: str) -> None:
        outbox.append(to)

    return ToolAwarePipeline(
        llm=llm,
        tools=[latest, send],
        permissions=PermissionGate(allow=["*"]),
        store=f"sqlite:///{path}",
        settings=Settings(secret_key=KEY),
        clock=lambda: NOW,
    )


@pytest.fixture
def path(tmp_path):
    """Ada's submitted turn "read" has ended, and her turn "answer" waits for approval, in conversation "c"."""
    with closing(sqlite3.connect(tmp_path / "turns.db")) as database:
        database.executescript(Path(__file__).with_name("test_released_version_1.sql").read_text())
    return tmp_path / "turns.db"


async def test_an_ended_turn_keeps_its_result_events_audit_and_messages(path):
    async with build(path, [], scripted()) as pipeline:
        turn = await pipeline.poll("read", user="ada")
        assert (turn.status, turn.trace.steps[0].result) == ("completed", {"from": "bob@example.com"})
        assert "".join([e.delta or "" async for e in pipeline.watch("read", user="ada")]) == turn.reply
        assert [row.correlation_id for row in (await pipeline.records.find(tool="latest")).turns] == [
            "read",
            "answer",
        ]
        assert (await replay(await pipeline.audit("read"))).same
        messages = await pipeline.conversations.messages("c", user="ada")
    assert [(m.role, m.untrusted) for m in messages] == [("user", False), ("assistant", True)] * 2


async def test_a_paused_turn_resumes_with_the_arguments_that_were_shown(path):
    outbox = []
    async with build(path, outbox, scripted()) as pipeline:
        turn = await pipeline.run("yes", user="ada", conversation_id="c")
    assert (turn.correlation_id, turn.status, outbox) == ("answer", "completed", ["bob@example.com"])


def test_a_protected_text_is_read_back():
    tools = {each.name: each for each in DataProtectionTools(secret_key=KEY)}
    assert tools["data.unprotect"](text=TOKEN) == "Project Falcon"
