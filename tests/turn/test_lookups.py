import pytest

from tests.support.chats import FIND_TOOLS, READ_RESULT, Chat, Model, fillers, made, offered
from tests.support.turns import KEY, assert_replays
from toolaware import Document
from toolaware.guards import Redactor

PAGE = "lorem ipsum " * 800 + "the code is zebra-7 at https://example.com/z " + "dolor sit " * 800
page = made("page", lambda: PAGE)


def find(query):
    return [(FIND_TOOLS, {"query": query})]


def read(step, **how):
    return [(READ_RESULT, {"step": step, **how})]


async def test_a_found_tool_is_offered_and_stays_so_in_the_conversation(any_chat):
    chat = any_chat([*fillers(60), made("zoo.feed", lambda: "fed", "Feed the giraffe.")])
    turn = await chat.say("Do the thing", find("giraffe"), [("zoo.feed", {})])
    assert ["zoo.feed" in offered(call) for call in chat.planners[:2]] == [False, True]
    assert (turn.status, [step.result for step in turn.trace.steps]) == ("completed", ["fed"])
    await assert_replays(chat.pipeline, turn)
    await chat.say("Thanks")
    await chat.say("Once more")
    assert "zoo.feed" in offered(chat.planners[0])


async def test_look_ups_are_offered_only_where_something_is_left_out(chat_in_each_mode):
    chat = chat_in_each_mode(fillers(48))
    await chat.say("Hi")
    assert offered(chat.planners[0]) == [*sorted(tool.name for tool in fillers(48)), "toolaware.ask_user"]


async def test_a_search_finds_no_forbidden_tool(chat_in_each_mode):
    chat = chat_in_each_mode(
        [*fillers(60), made("zoo.feed", lambda: 1, "Feed the giraffe.")], gate={"allow": ["filler.*"]}
    )
    await chat.say("Do the thing", find("giraffe"))
    assert "No tool matches" in chat.planners[1].text
    assert not any("zoo.feed" in call.text or "zoo.feed" in offered(call) for call in chat.model.calls)


async def test_no_look_up_reaches_a_document_or_a_secret(chat_in_each_mode):
    chat = chat_in_each_mode(
        [made("page", lambda: {"a": PAGE, "password": "hunter2-xq", "b": PAGE})], context_tokens=3000
    )
    lookups = [*read("s1", find="password"), *read("d1"), *read("t0.s1"), *find("handbook")]
    await chat.say(
        "Read it", [("page", {})], lookups, documents=[Document("Leave is thirty days", title="handbook")]
    )
    assert "Matches: 1." in chat.planners[2].text and "no result of that name" in chat.planners[2].text
    assert not any("thirty" in call.text or "hunter2" in call.text for call in chat.planners)
    assert "thirty" in chat.last


async def test_a_result_is_read_on_from_an_offset(chat_in_each_mode):
    chat = chat_in_each_mode([page], context_tokens=3000)
    await chat.say("Read it", [("page", {})], read("s1", offset=9590))
    assert "zebra-7" not in chat.planners[1].text and "zebra-7" in chat.planners[2].text


async def test_a_piece_of_a_result_holds_no_piece_of_a_masked_address():
    people = made("people", lambda: " ".join(f"quentin{n}@zanzibar.example.com" for n in range(600)))
    chat = Chat([people], mode="fast", context_tokens=3000, redactor=Redactor(mask_for_model=True))
    await chat.say(
        "Who?", [("people", {})], [call for n in range(3) for call in read("s1", offset=9000 + n * 11)]
    )
    assert "[offset " in chat.last and "quentin" not in chat.last and "example.com" not in chat.last


@pytest.mark.parametrize("turns_between", [0, 3])
async def test_an_earlier_result_is_read_and_its_links_survive(any_chat, turns_between):
    chat = any_chat([page, made("other", lambda: "word " * 3000)], context_tokens=3000)
    await chat.say("Read it", [("page", {})])
    for _ in range(turns_between):
        await chat.say("Another", [("other", {})])
    chat.model.reply = "See https://example.com/z"
    turn = await chat.say("What was the code?", read("t1.s1", find="ZEBRA"))
    assert 'step "t1.s1"' in chat.planners[0].text and "zebra-7" not in chat.planners[0].text
    assert "zebra-7" in chat.last
    assert (turn.status, turn.reply) == ("completed", chat.model.reply)
    await assert_replays(chat.pipeline, turn)


async def test_what_is_read_from_an_earlier_turn_counts_as_that_tools_output(any_chat):
    fetched = []
    fetch = made("web.fetch", lambda url: fetched.append(url), url="string")
    object.__setattr__(fetch, "open_world", True)
    chat = any_chat([page, fetch], context_tokens=3000)
    await chat.say("Read it", [("page", {})])
    assert (await chat.say("Fetch a", [("web.fetch", {"url": "a"})])).status == "completed"
    turn = await chat.say("Go on", read("t1.s1", find="zebra"), [("web.fetch", {"url": "zebra-7"})])
    assert (turn.status, fetched) == ("needs_approval", ["a"])


async def test_findings_outlast_a_pause_in_a_database(chat_in_each_mode, tmp_path):
    notes = []
    save = made("zoo.note", lambda text: notes.append(text), "Note for the giraffe.", False, text="string")
    store = {"store": f"sqlite:///{tmp_path}/turns.db", "secret_key": KEY}
    chat = chat_in_each_mode([*fillers(60), page, save], context_tokens=4000, **store)
    async with chat.pipeline:
        lookups = read("s1", find="zebra") + find("giraffe")
        turn = await chat.say("Read the page", [("page", {})], lookups, [("zoo.note", {"text": "7"})])
        turn = await chat.approve(turn)
        assert (turn.status, notes, "zebra-7" in chat.last) == ("completed", ["7"], True)
        await assert_replays(chat.pipeline, turn)


async def test_a_turn_on_a_model_with_a_small_window_replays(chat_in_each_mode):
    chat = chat_in_each_mode([page], model=Model(context_window=4096))
    turn = await chat.say("Read it", [("page", {})], read("s1", find="zebra"))
    assert "zebra-7" not in chat.planners[1].text and "zebra-7" in chat.planners[2].text
    await assert_replays(chat.pipeline, turn)


async def test_look_ups_end_with_the_rounds(chat_in_each_mode):
    chat = chat_in_each_mode(fillers(60), max_rounds=2)
    turn = await chat.say("Do the thing", find("a"), find("b"), find("c"))
    assert (turn.error.code, len(chat.planners), turn.reply[:5]) == ("round_limit", 2, "Done.")
