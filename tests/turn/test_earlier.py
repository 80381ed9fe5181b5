"""A turn's audit follows what is new in it, and still replays."""

import pytest

from tests.support.turns import NEEDS_TOOLS, NO_TOOLS, audit_text, codes, pipeline, plan, scripted
from toolaware import Message, Tool, ToolResult, tool
from toolaware.testing import Recording, replay

ROWS = [{"id": n, "note": f"order number {n} " * 10, "url": f"https://shop.example/{n}"} for n in range(800)]
READ = Tool("read", handler=lambda: ROWS, read_only=True)
MODES = pytest.mark.parametrize("mode", ["full", "fast"])


@tool
def save(id: int) -> str:
    return "saved"


def chat(turns):
    said = ((f"Question {n}. " + "word " * 50, f"Answer {n}. " + "word " * 50) for n in range(turns))
    return [
        Message(role, text) for pair in said for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


async def replays(p, turn):
    recording = Recording.from_audit(await p.audit(turn.correlation_id))
    for replayed in (await replay(recording), await replay(recording, pipeline=p)):
        assert replayed.same, replayed
    return replayed


async def after_a_read(*later, mode="full", **scripts):
    routes = [NEEDS_TOOLS, NEEDS_TOOLS if later else NO_TOOLS]
    llm = scripted(router=routes, selector=[plan(("read", {})), *later], **scripts)
    p = pipeline(llm, [READ, save], mode=mode)
    await p.run("List them", user="ada", conversation_id="c")
    return p, await p.run("Thanks", user="ada", conversation_id="c")


@MODES
async def test_thanks_after_a_large_result_does_not_record_it_again(mode):
    p, turn = await after_a_read(mode=mode)
    assert len(await audit_text(p, turn)) < 15_000
    assert (await replays(p, turn)).prompt_changes == []


@MODES
async def test_a_longer_history_makes_no_longer_audit(mode):
    sizes = []
    for turns in (30, 120):
        p = pipeline(scripted(("save", {"id": 1})), [save], mode=mode)
        turn = await p.run("Save it", history=[Message("system", "Be brief."), *chat(turns)])
        sizes.append(len(await audit_text(p, turn)))
        assert (await replays(p, turn)).prompt_changes == []
    assert sizes[1] < sizes[0] * 1.05


async def test_a_history_that_is_summarised_replays():
    p = pipeline(scripted(), [save])
    for turns in (400, 401):
        turn = await p.run("Thanks", history=chat(turns))
        await replays(p, turn)
    assert len(await audit_text(p, turn)) < 40_000


async def test_a_reference_to_an_earlier_result_replays():
    p, turn = await after_a_read(plan(("save", {"id": "{{prev.s1[700].id}}"})))
    assert turn.pending[0].args == {"id": 700}
    await replays(p, await p.resume(turn.correlation_id, user="ada", approve=["s1"]))


async def test_a_look_into_a_result_that_the_record_leaves_out_replays():
    found = ToolResult(step_id="s1", tool_id="read", success=True, result=ROWS[:100])
    history = [Message("user", "List"), Message("assistant", "Here.", True, [found]), *chat(30)]
    look = plan(("toolaware.read_result", {"step": "t1.s1", "find": "number 7 "}))
    p = pipeline(llm := scripted(selector=[look, plan(("save", {"id": 7}))]), [READ, save])
    turn = await p.run("Save the seventh", history=history)
    assert "Matches: 10" in llm.calls[-1].text and codes(turn) == ["awaiting_approval"]
    await replays(p, turn)


@pytest.mark.parametrize("turns_since", [0, 30])
async def test_such_a_look_replays_after_the_start_of_the_conversation_has_gone(turns_since):
    look = plan(("toolaware.read_result", {"step": "t5.s1", "find": "number 7 "}))
    p = pipeline(
        llm := scripted(selector=[plan(("read", {})), look, plan(("save", {"id": 7}))]), [READ, save]
    )
    first = await p.run("List", history=chat(2))
    turn = await p.run("Save the seventh", history=[*first.messages, *chat(turns_since)])
    assert "Matches: 10" in llm.calls[-1].text and codes(turn) == ["awaiting_approval"]
    await replays(p, turn)


async def test_a_link_from_text_that_the_record_leaves_out_replays():
    p, turn = await after_a_read(
        composer=["Here.", "See https://shop.example/700 and https://evil.example/1"]
    )
    assert "See https://shop.example/700 and" in turn.reply and " https://evil.example/1" not in turn.reply
    await replays(p, turn)


@pytest.mark.parametrize(("id", "status"), [(1, "needs_approval"), (2, "completed")])
async def test_a_cross_check_that_went_by_such_text_replays(id, status):
    write, history = ("save", {"id": id}), []
    p = pipeline(
        scripted(write, cross_check=plan(write)), [save], {"cross_check": True}, audit_earlier_chars=300
    )
    history += (await p.run("Save 1", llm=scripted(("save", {"id": 1})))).messages
    history += (await p.run("Talk", history=history, llm=scripted(composer="word " * 100))).messages
    turn = await p.run(f"Save {id}", history=history)
    assert turn.status == status
    await replays(p, turn)


async def test_a_secret_that_only_such_text_names_is_still_redacted():
    history = [Message("assistant", "Your password is Xk29vQp7zzR"), *chat(30)]
    p = pipeline(scripted())
    assert "Xk29vQp7zzR" not in await audit_text(p, await p.run("Is Xk29vQp7zzR right?", history=history))


async def test_a_model_is_shown_the_rest_if_the_caller_has_it_or_the_audit_kept_it():
    async def shown(p, **options):
        turn, llm = await p.run("Thanks", history=chat(30)), scripted()
        replayed = await replay(await p.audit(turn.correlation_id), llm=llm, **options)
        return "Question 0." in llm.calls[-1].text, any("history=" in note for note in replayed.notes)

    assert await shown(pipeline(scripted())) == (False, True)
    assert await shown(pipeline(scripted()), history=chat(30)) == (True, False)
    assert await shown(pipeline(scripted(), audit_earlier_chars=10_000_000)) == (True, False)
