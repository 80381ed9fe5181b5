"""Megabytes are searched once, and come back from the store as they went in."""

import pytest

from tests.support.turns import KEY, pipeline, scripted
from toolaware import Attachment, Tool
from toolaware.redaction.scanner import Scanner

SECRET = "sk-ant-" + "a1B2" * 8
SAVE = Tool("save", handler=lambda: "saved")


@pytest.mark.parametrize("secret", [None, SECRET])
async def test_a_large_result_is_searched_for_secrets_once_wherever_it_is_shown(monkeypatch, secret):
    rows = [{"note": f"row number {n} of many"} for n in range(3_000)] + [{"note": secret}]
    searches, scan = [], Scanner.scan

    def counting(self, text, personal=True):
        searches.extend([text] * (text == "row number 1500 of many"))
        return scan(self, text, personal)

    monkeypatch.setattr(Scanner, "scan", counting)
    p = pipeline(scripted(("read", {})), [Tool("read", handler=lambda: rows, read_only=True)])
    shown = [event.public() async for event in p.stream("Read", user="ada", conversation_id="c")]
    stored = await p.conversations.messages("c", user="ada")
    assert shown[-1]["result"]["tool_results"][0]["result"][:-1] == rows[:-1]
    assert SECRET not in str([shown, stored])
    # A secret that it has learned may stand bare in an earlier row, so then it goes through them again.
    assert len(searches) == 1 if secret is None else len(searches) <= 4


async def test_a_secret_that_a_later_step_reveals_leaves_a_large_result_that_was_clean():
    rows = [{"note": f"row number {n} of many"} for n in range(1_000)] + [{"note": "Xk29vQp7zzR"}]
    tools = [
        Tool("read", handler=lambda: rows, read_only=True),
        Tool("login", handler=lambda: {"password": "Xk29vQp7zzR"}),
    ]
    turn = await pipeline(scripted(("read", {}), ("login", {})), tools).run("Go")
    assert turn.trace.steps[0].result == rows and "Xk29vQp7zzR" not in str(turn.public())


@pytest.mark.parametrize("keys", [{"secret_key": KEY}, {"plaintext_checkpoints": True}])
async def test_what_is_stored_in_pieces_comes_back_whole(tmp_path, keys):
    text = "\U0001f600\u00e9\\\n\0\uffff" * 2_000
    image = Attachment(data=bytes(range(256)) * 4_001, media_type="image/png", name="\u65e5\u672c.png")
    tools = [Tool("read", handler=lambda: text, read_only=True), SAVE]
    llm = scripted(("read", {}), ("save", {}))
    async with pipeline(llm, tools, store=f"sqlite:///{tmp_path}/t.db", **keys) as p:
        paused = await p.run("Save \u00e9", user="ada", conversation_id="c", attachments=[image])
        assert (await p.poll(paused.correlation_id, user="ada")).messages[0].attachments == [image]
        turn = await p.resume(paused.correlation_id, user="ada", approve=["s2"])
        asked, *_, answered = await p.conversations.messages("c", user="ada")
    assert llm.calls[-1].attachments == (image,) and asked.attachments == [image]
    assert turn.trace.steps[0].result == answered.tool_results[0].result == text
