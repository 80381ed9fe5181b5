"""A server's questions, in the middle of a call and as a result that wants input."""

import asyncio

import pytest

from tests.support.mcp_account_server import CALLBACK, FOLDER, browse, notes_server
from tests.support.mcp_servers import eventually
from tests.support.turns import codes, pipeline, plan, scripted
from toolaware.store import MemoryStore
from toolaware.tools import MCPServer, OAuth

pytestmark = pytest.mark.heavy

FILE = ("notes.file", {"text": "memo"})
EVERY_ERA = pytest.mark.parametrize("notes", ["modern", "legacy", "sse"], indirect=True)
MID_CALL = pytest.mark.parametrize("notes", ["legacy"], indirect=True)


@pytest.fixture
def notes(request):
    with notes_server(getattr(request, "param", "modern"), protected=False) as notes:
        yield notes


def chat(notes, llm=None, server=None, **keywords):
    source = MCPServer("notes", url=notes.url, **{"elicitation": True, **(server or {})})
    return pipeline(llm or scripted(FILE), [source], **keywords)


async def answer(app, turn, values, user="ada"):
    assert turn.pending, turn.trace
    return await app.resume(turn.correlation_id, user=user, answers={turn.pending[0].request.id: values})


@EVERY_ERA
async def test_the_question_reaches_the_user_as_the_servers_and_the_write_runs_once(notes):
    async with chat(notes) as app:
        paused = await app.run("File it", user="ada")
        request = paused.pending[0].request
        assert (request.source, request.message, request.form) == ("notes", "Where does memo go?", FOLDER)
        assert paused.reply.startswith("`notes` has a question for you.")
        assert (await answer(app, paused, {"folder": "c"})).error.code == "invalid_answer"
        turns = await asyncio.gather(*(answer(app, paused, {"folder": "b"}) for _ in range(2)))
    assert {(turn.status, turn.trace.steps[0].result) for turn in turns} == {("completed", "filed")}
    assert (notes.begun, notes.done) == (["memo"], [("memo", {"folder": "b"})])


@EVERY_ERA
async def test_two_users_each_get_their_own_question(notes):
    def file_it(request):
        return plan(("notes.file", {"text": "ada's" if "of ada" in request.text else "bob's"}))

    async with chat(notes, scripted(selector=file_it)) as app:
        ada, bob, more = await asyncio.gather(
            *(app.run(f"That of {u}", user=u, conversation_id=n) for n, u in enumerate(("ada", "bob", "ada")))
        )
        asked = [turn.pending[0].request.message for turn in (ada, bob, more)]
        assert asked == ["Where does ada's go?", "Where does bob's go?", "Where does ada's go?"]
        await answer(app, bob, {"folder": "b"}, "bob")
        await answer(app, ada, {"folder": "a"})
    assert notes.done == [("bob's", {"folder": "b"}), ("ada's", {"folder": "a"})]


@EVERY_ERA
async def test_a_typed_no_goes_back_and_stops_the_next_write(notes):
    async with chat(notes, scripted(FILE, ("notes.save", {"text": "Filed"}))) as app:
        await app.run("File it", user="ada", conversation_id="c")
        for _ in range(2):
            turn = await app.run("no", user="ada", conversation_id="c", correlation_id="the no")
    assert (notes.heard, notes.done, codes(turn)) == (["decline"], [], [None, "dependency_failed"])


@EVERY_ERA
async def test_a_page_to_visit_is_shown_by_its_true_host(notes):
    notes.question = {"message": "Connect your drive.", "url": "https://drіve.example/a b?x=<1>"}
    async with chat(notes) as app:
        paused = await app.run("File it", user="ada")
        assert "<https://xn--drve-m9d.example/a%20b?x=%3C1%3E>" in paused.reply
        assert (await answer(app, paused, {})).trace.steps[0].result == "filed"
        for url in ("javascript:alert(1)", "http://plain.example/", "https://drive.example@evil.example/"):
            notes.question["url"] = url
            assert codes(await app.run("File it", user="ada")) == ["tool_error"]
    assert notes.heard == ["accept"]


@MID_CALL
async def test_a_call_that_is_refused_until_a_page_was_visited_is_sent_again_only_on_the_users_word(notes):
    async with chat(notes, scripted(("notes.pay", {}))) as app:
        first, second = [await app.run("Pay", user="ada", conversation_id=name) for name in "ab"]
        notes.has_paid = True
        assert first.pending[0].request.url == "https://pay.example/card"
        assert (codes(await answer(app, first, None)), notes.done) == (["declined"], [])
        assert (codes(await answer(app, second, {})), notes.done) == ([None], ["paid"])


@pytest.mark.parametrize("notes", ["modern", "legacy"], indirect=True)
async def test_another_worker_goes_on_where_the_protocol_lets_it_and_else_sends_nothing(notes):
    store = MemoryStore()
    async with chat(notes, store=store) as one, chat(notes, store=store, server={"idempotent": True}) as two:
        turn = await answer(two, await one.run("File it", user="ada"), {"folder": "a"})
    assert notes.begun == ["memo"]
    if notes.era == "modern":
        assert (turn.status, len(notes.done)) == ("completed", 1)
    else:
        assert (codes(turn), notes.done) == (["outcome_unknown"], [])
        assert "was not sent again" in turn.trace.steps[0].error
        assert "its outcome is unknown" in turn.reply


@MID_CALL
@pytest.mark.parametrize("how", ["timeout", "cancel", "another message"])
async def test_an_open_call_that_gets_no_answer_is_cancelled(notes, how):
    llm = scripted(selector=[plan(FILE), plan()])
    async with chat(notes, llm, {"answer_timeout": 0.01 if how == "timeout" else 600}) as app:
        paused = await app.run("File it", user="ada", conversation_id="c")
        if how == "cancel":
            await app.cancel(paused.correlation_id, user="ada")
        elif how != "timeout":
            await app.run("What time is it?", user="ada", conversation_id="c")
        await eventually(lambda: notes.heard)
        assert codes(await answer(app, paused, {"folder": "a"})) == ["outcome_unknown"]
    assert (notes.heard, notes.begun, notes.done) == (["cancelled"], ["memo"], [])


@MID_CALL
async def test_an_answer_that_the_server_no_longer_waits_for_is_said_to_be_unheard(notes):
    notes.patience = 1
    async with chat(notes) as app:
        paused = await app.run("File it", user="ada")
        await eventually(lambda: notes.heard)
        await app.tools_for("ada")
        await asyncio.sleep(0.3)
        result = (await answer(app, paused, {"folder": "a"})).trace.steps[0].result
    assert (result["result"], notes.begun) == ("left in the inbox", ["memo"])
    assert "did not get the user's answer" in result["note"]


@EVERY_ERA
async def test_nobody_is_asked_unless_the_host_allows_it(notes):
    async with chat(notes, server={"elicitation": False}) as app:
        assert codes(await app.run("File it", user="ada")) == ["tool_error"]


@pytest.mark.parametrize("era", ["modern", "legacy"])
@pytest.mark.parametrize("revoked", [False, True], ids=["expired", "revoked"])
async def test_a_token_that_lapses_in_the_middle_of_a_write_never_has_it_begun_again(era, revoked):
    with notes_server(era) as notes:
        llm = scripted(selector=[plan(("notes.sign_in", {})), plan(FILE)])
        async with chat(notes, llm, {"auth": OAuth(CALLBACK)}) as app:

            async def sign_in(turn):
                callback = await browse(turn.pending[0].request.url, "ada")
                return (await app.finish_sign_in(callback, user="ada")).turn

            paused = await sign_in(await app.run("File it", user="ada"))
            notes.accounts.revoke("ada") if revoked else notes.accounts.expire()
            turn = await answer(app, paused, {"folder": "a"})
            turn = await sign_in(turn) if revoked and era == "modern" else turn
    is_lost = revoked and era == "legacy"
    assert (codes(turn)[-1], len(notes.done)) == (("outcome_unknown", 0) if is_lost else (None, 1))
    assert notes.begun == ["memo"]


@MID_CALL
async def test_an_open_call_goes_on_with_the_credentials_that_began_it(notes):
    async with chat(notes, server={"headers": lambda ctx: {"X-Key": ctx.deps}}) as app:
        turn = await answer(app, await app.run("File it", user="ada", deps="of ada"), {"folder": "a"})
    assert (turn.status, len(notes.done)) == ("completed", 1)


async def test_a_tools_image_reaches_the_model(notes):
    async with chat(notes, llm := scripted(("notes.chart", {}))) as app:
        turn = await app.run("Show it", user="ada")
    assert [each.data for each in llm.calls[-1].attachments] == [b"\x89PNG chart"]
    assert turn.trace.steps[0].result["mime_type"] == "image/png"
