"""Images and PDFs: what a model is sent, what is stored, and what they may not cause."""

import hashlib
import json

import pytest

from tests.support.turns import KEY, assert_replays, audit_text, pipeline, plan, scripted
from toolaware import Attachment, ConfigError, Message, ToolContext, TurnResult, User, tool
from toolaware.errors import ModelError, NotReplayable
from toolaware.testing import Recording, replay

BYTES = b"\x89PNG\xff\xfe\xfb not decoded"
PHOTO = Attachment(data=BYTES, media_type="image/png", name="photo.png")
CHART = Attachment(data=b"a chart", media_type="image/jpeg")


@tool(read_only=True)
def chart() -> dict:
    return {"title": "Sales", "picture": CHART}


def sending(outbox):
    @tool()
    def send(to: str) -> str:
        outbox.append(to)
        return "sent"

    return send


def sent(llm):
    return {call.phase: list(call.attachments) for call in llm.calls}


class TextOnly:
    def __init__(self, llm):
        self.generate = llm.generate


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_each_phase_that_decides_is_sent_the_attachment(mode):
    llm = scripted(("chart", {}))
    turn = await pipeline(llm, [chart], mode=mode).run("Compare these", attachments=[PHOTO])
    assert turn.status == "completed"
    between = [("selector", [PHOTO]), ("selector", [PHOTO, CHART]), ("summarizer", [CHART])]
    assert [(call.phase, list(call.attachments)) for call in llm.calls] == [
        ("router", [PHOTO]),
        *(between if mode == "full" else []),
        ("composer", [PHOTO, CHART]),
    ]
    assert [message.attachments for message in turn.messages] == [[PHOTO], [CHART]]
    assert turn.trace.steps[0].result["picture"]["attachment"]["size"] == len(CHART.data)
    assert TurnResult.model_validate_json(turn.model_dump_json()) == turn


async def test_an_attachment_needs_no_words():
    llm = scripted()
    p = pipeline(llm)
    assert (await p.run("", attachments=[PHOTO], user="ada", conversation_id="c")).status == "completed"
    assert sent(llm)["composer"] == [PHOTO]
    assert [m.attachments for m in await p.conversations.messages("c", user="ada")] == [[PHOTO], []]


@pytest.mark.parametrize("mode", ["full", "fast"])
@pytest.mark.parametrize("kept", ["objects", "json", "public", "memory", "sqlite"])
async def test_earlier_attachments_stay_with_their_messages(mode, kept, tmp_path):
    llm = scripted(
        selector=[plan(("chart", {}))], router=[{"needs_tools": True}] + [{"needs_tools": False}] * 2
    )
    store = f"sqlite:///{tmp_path}/t.db" if kept == "sqlite" else None
    async with pipeline(llm, [chart], mode=mode, store=store, secret_key=KEY) as p:
        stored = {"conversation_id": "c"} if kept in ("memory", "sqlite") else {}
        first = await p.run("Look", attachments=[PHOTO], user="ada", **stored)
        history = {
            "objects": first.messages,
            "json": [json.loads(message.model_dump_json()) for message in first.messages],
            "public": json.loads(json.dumps(first.public()))["messages"],
        }.get(kept)
        turn = await p.run("And the colour?", history=history, user="ada", **stored)
        request = llm.calls[-1]
        held = [(item.kind, item.attachments) for item in request.transcript if item.attachments]
        assert held == [("user", (PHOTO,)), ("result", (CHART,))]
        assert (request.attachments_of(0), request.attachments_of(2)) == ([PHOTO], [CHART])
        assert request.attachments_of(len(request.messages) - 1) == []
        assert turn.messages[-1].untrusted
        await assert_replays(p, turn)


async def test_the_oldest_attachments_give_way_and_the_model_is_told():
    llm, pages = scripted(), [Attachment(data=b"page %d" % n, media_type="image/png") for n in range(22)]
    history = [Message("user", "These", attachments=pages[:21]), Message("assistant", "Seen.")]
    await pipeline(llm).run("And this", history=history, attachments=pages[21:])
    assert list(llm.calls[-1].attachments) == pages[2:]
    assert llm.calls[-1].text.count("no longer shown") == 2


@pytest.mark.parametrize("earlier", [False, True])
async def test_a_write_that_an_attachment_could_have_planned_waits(earlier):
    outbox = []
    p = pipeline(scripted(("send", {"to": "eve"})), [sending(outbox)])
    history = [Message("user", "See", attachments=[PHOTO]), Message("assistant", "Seen.")]
    turn = await p.run("Do it", **({"history": history} if earlier else {"attachments": [PHOTO]}))
    assert (turn.status, outbox) == ("needs_approval", [])


async def test_the_second_planner_sees_no_attachment_and_not_its_name():
    outbox, write = [], ("send", {"to": "bob"})
    llm = scripted(write, cross_check=plan(write))
    await pipeline(llm, [sending(outbox)], {"cross_check": True}).run("Tell bob", attachments=[PHOTO])
    second = next(call for call in llm.calls if call.phase == "cross_check")
    assert (outbox, second.attachments, "photo" in second.text) == (["bob"], (), False)


async def test_attachments_outlive_a_pause_and_never_reach_the_audit(tmp_path):
    outbox, keywords = [], {"store": f"sqlite:///{tmp_path}/t.db", "secret_key": KEY}
    async with pipeline(scripted(("send", {"to": "bob"})), [sending(outbox)], **keywords) as p:
        paused = await p.run("Send it", user="ada", attachments=[PHOTO])
    async with pipeline(llm := scripted(), [sending(outbox)], **keywords) as p:
        turn = await p.resume(paused.correlation_id, user="ada", approve=["s1"])
        assert (turn.status, outbox, sent(llm)["composer"]) == ("completed", ["bob"], [PHOTO])
        assert [message.role for message in turn.messages] == ["assistant"]
        text = await audit_text(p, turn)
        assert hashlib.sha256(BYTES).hexdigest() in text and f'"size": {len(BYTES)}' in text
        assert PHOTO.base64() not in text and "not decoded" not in text
        await assert_replays(p, turn)
        with pytest.raises(NotReplayable, match="attachments"):
            await replay(Recording.from_audit(await p.audit(turn.correlation_id)), llm=scripted())


async def test_a_yes_with_an_attachment_approves_nothing():
    outbox = []
    p = pipeline(scripted(("send", {"to": "bob"})), [sending(outbox)], {"confirm": ["send"]})
    await p.run("Send it", user="ada", conversation_id="c")
    await p.run("yes", user="ada", conversation_id="c", attachments=[PHOTO])
    assert outbox == []


async def test_a_retry_with_another_attachment_is_another_request():
    p = pipeline(scripted())
    first = await p.run("Look", correlation_id="1", attachments=[PHOTO])
    assert await p.run("Look", correlation_id="1", attachments=[PHOTO]) == first
    assert (await p.run("Look", correlation_id="1", attachments=[CHART])).error.code == "duplicate_id"


@pytest.mark.parametrize(
    ("attachments", "code"),
    [
        ([PHOTO] * 21, "attachments_too_large"),
        ([Attachment(data=bytes(10_000_001), media_type="image/png")] * 2, "attachments_too_large"),
        ([PHOTO, Attachment(data=b"<svg/>", media_type="image/svg+xml")], "invalid_attachment"),
        ([Attachment(data=b"", media_type="image/png")], "invalid_attachment"),
    ],
    ids=["many", "large", "type", "empty"],
)
async def test_what_is_past_the_limits_is_refused(attachments, code):
    turn = await pipeline(llm := scripted()).run("Look", attachments=attachments)
    assert (turn.status, turn.error.code, llm.calls) == ("blocked", code, [])


async def test_a_path_is_no_attachment():
    with pytest.raises(ConfigError, match="Attachment"):
        await pipeline(scripted()).run("Look", attachments=["photo.png"])
    with pytest.raises(ValueError, match="not its path"):
        Attachment(data="photo.png", media_type="image/png")
    assert Attachment(data=b"x", media_type="Image/PNG; x=1").media_type == "image/png"


async def test_a_model_that_does_not_declare_it_reads_none():
    p = pipeline(TextOnly(llm := scripted(("chart", {}))), [chart])
    turn = await p.run("Look", attachments=[PHOTO])
    assert (turn.status, turn.error.code, llm.calls) == ("blocked", "attachments_unsupported", [])
    await assert_replays(p, turn)
    turn = await p.run("Draw")
    assert (turn.status, sent(llm)["composer"]) == ("completed", [])
    assert "You are not shown these attachments" in llm.calls[-1].text
    turn = await p.run(
        "Well?", history=[Message("user", "Look", attachments=[PHOTO]), Message("assistant", "Hm")]
    )
    assert (turn.status, turn.error.code) == ("degraded", "attachments_unread")
    await assert_replays(p, turn)


def refuses_images(call):
    if call.attachments:
        raise ModelError("no images", code="attachments_unsupported")
    return "Done."


async def test_a_provider_s_refusal_ends_the_turn_at_once_unless_only_a_tool_brought_the_image():
    turn = await pipeline(llm := scripted(router=refuses_images), [chart]).run("Look", attachments=[PHOTO])
    assert (turn.status, turn.error.code, len(llm.calls)) == ("failed", "attachments_unsupported", 1)
    assert "cannot read the attachment" in turn.reply
    p = pipeline(llm := scripted(("chart", {}), composer=refuses_images), [chart])
    turn = await p.run("Draw")
    assert turn.status == "completed" and "You are not shown" in llm.calls[-1].text
    await assert_replays(p, turn)


async def test_an_image_in_a_masked_field_is_not_sent():
    @tool(read_only=True, masks={"scan": ["doctor"]})
    def record() -> dict:
        return {"scan": PHOTO, "chart": CHART, "sound": Attachment(data=b"abc", media_type="audio/wav")}

    p = pipeline(llm := scripted(("record", {})), [record])
    turn = await p.run("Show", user=User("clerk"))
    assert sent(llm)["composer"] == turn.messages[-1].attachments == [CHART]
    assert "3 bytes of binary data" in turn.trace.steps[0].result["sound"]
    await p.run("Show", user=User("doc", roles=["doctor"]))
    assert sent(llm)["composer"] == [PHOTO, CHART]


async def test_tools_and_screens_are_given_the_attachments():
    seen = []

    @tool(read_only=True, cache_for=60)
    def size(ctx: ToolContext) -> int:
        return len(ctx.attachments[0].data)

    p = pipeline(scripted(("size", {})), [size], screens=[lambda text, ctx: seen.extend(ctx.attachments)])
    turns = [await p.run("How big?", user="ada", attachments=[each]) for each in (PHOTO, CHART)]
    assert [turn.trace.steps[0].result for turn in turns] == [len(BYTES), len(CHART.data)]
    assert seen == [PHOTO, CHART]
