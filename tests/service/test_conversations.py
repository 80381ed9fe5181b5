import asyncio
import json

import pytest

from tests.support.stores import FlakyStore
from tests.support.turns import KEY, NEEDS_TOOLS, NO_TOOLS, codes, pipeline, plan, prompt, scripted
from toolaware import Agent, ConfigError, Tool, UnknownConversation, UnknownTurn, tool
from toolaware.notices import declines
from toolaware.phases import SummarizingBroker
from toolaware.store import MemoryStore

ADA = {"user": "ada", "conversation_id": "c"}


@pytest.fixture
def done():
    return []


@pytest.fixture(params=["memory", "sqlite"])
async def chat_with(request, tmp_path, done):
    @tool(read_only=True)
    def meetings():
        return {"items": [{"id": "m1"}, {"id": "m2"}], "password": "hunter2-hunter2"}

    @tool
    def cancel(id: str):
        done.append(id)

    @tool
    def send(to: str, body: str, about: str = ""):
        done.append((to, body, about))

    store = None if request.param == "memory" else f"sqlite:///{tmp_path}/t.db"
    made = []

    def make(llm, **keywords):
        made.append(pipeline(llm, [meetings, cancel, send], store=store, secret_key=KEY, **keywords))
        return made[-1]

    yield make
    for chat in made:
        await chat.aclose()


async def test_history_is_loaded_and_each_reply_is_saved_with_its_facts(chat_with):
    llm = scripted(("meetings", {}), composer=["You have two.", "Welcome."], price=(1, 1))
    chat = chat_with(llm)
    turn = await chat.run("My meetings?", agent="planner", **ADA)
    question, reply = await chat.conversations.messages("c", user="ada")
    assert (question.content, reply.content, reply.untrusted) == ("My meetings?", "You have two.", True)
    assert (reply.agent_id, reply.model, reply.correlation_id) == ("planner", "scripted", turn.correlation_id)
    assert reply.cost_usd == turn.usage.cost_usd > 0
    assert reply.tool_results[0].result == {"items": [{"id": "m1"}, {"id": "m2"}], "password": "[SECRET_1]"}
    await chat.run("Thanks", **ADA)
    assert "You have two." in prompt(llm, "composer")


async def test_a_conversation_belongs_to_its_user(chat_with):
    llm = scripted()
    chat = chat_with(llm)
    await chat.run("Private", **ADA)
    llm.calls.clear()
    turn = await chat.run("Show me", user="bob", conversation_id="c")
    assert (turn.status, turn.error.code, llm.calls) == ("blocked", "unknown_conversation", [])
    for attempt in (chat.conversations.messages("c", user="bob"), chat.conversations.erase("bob", "c")):
        with pytest.raises(UnknownConversation):
            await attempt
    assert len(await chat.conversations.messages("c", user="ada")) == 2


async def test_concurrent_turns_lose_nothing_and_each_reply_follows_its_question(chat_with):
    chat = chat_with(scripted())
    await asyncio.gather(*(chat.run(f"Question {n}", **ADA) for n in range(20)))
    messages = await chat.conversations.messages("c", user="ada")
    assert {message.content for message in messages[::2]} == {f"Question {n}" for n in range(20)}
    assert [m.correlation_id for m in messages[::2]] == [m.correlation_id for m in messages[1::2]]


BODY = "Running late, start at 3 without me"


@pytest.mark.parametrize(
    ("given", "status", "sent"),
    [({}, "needs_input", []), ({"body": "At 4"}, "completed", [("bob", "At 4", "")])],
)
async def test_after_a_question_the_model_sees_its_call_and_only_what_it_writes_again_is_sent(
    chat_with, done, given, status, sent
):
    plans = [plan(("send", {"body": BODY, "about": "Today"})), plan(("send", {"to": "bob", **given}))]
    llm = scripted(selector=plans)
    chat = chat_with(llm)
    assert (await chat.run("Mail that I am late", **ADA)).status == "needs_input"
    llm.calls.clear()
    assert ((await chat.run("To bob", **ADA)).status, done) == (status, sent)
    calls = [item.arguments for item in llm.calls[0].transcript if item.kind == "call"]
    assert calls == [{"body": BODY, "about": "Today"}]


async def test_after_a_question_a_reference_reaches_that_turns_result(chat_with, done):
    first = plan(("meetings", {}), ("send", {"body": "Hi", "about": "{{s1.items[1].id}}"}))
    second = plan(("send", {"to": "bob", "body": "Hi", "about": "{{prev.s1.items[1].id}}"}))
    chat = chat_with(scripted(selector=[first, second]))
    statuses = [
        (await chat.run(message, **ADA)).status for message in ("Mail about the second", "Bob", "yes")
    ]
    assert (statuses, done) == (["needs_input", "needs_approval", "completed"], [("bob", "Hi", "m2")])


@pytest.fixture
async def asked(chat_with):
    """A conversation in which "cancel the second one" waits for approval."""
    rounds = [plan(("meetings", {})), plan(("cancel", {"id": "{{prev.s1.items[1].id}}"}))]
    llm = scripted(router=[NEEDS_TOOLS, NEEDS_TOOLS, NO_TOOLS, NO_TOOLS], selector=rounds)
    chat = chat_with(llm)
    await chat.run("My meetings?", **ADA)
    paused = await chat.run("Cancel the second one", **ADA)
    assert '{"id":"m2"}' in prompt(llm, "router")
    assert paused.pending[0].args == {"id": "m2"}
    return chat, paused


@pytest.mark.parametrize("answer", ["yes", " Yes! ", "APPROVE."])
async def test_a_typed_yes_approves_once(asked, done, answer):
    chat, paused = asked
    turn = await chat.run(answer, **ADA)
    assert (turn.status, turn.correlation_id) == ("completed", paused.correlation_id)
    await chat.run(answer, **ADA)
    assert done == ["m2"]
    assert [m.role for m in await chat.conversations.messages("c", user="ada")] == ["user", "assistant"] * 4


@pytest.mark.parametrize("answer", ["no", "yes, but the first one", "yes?"])
async def test_any_other_message_ends_the_request_and_is_answered(asked, done, answer):
    chat, paused = asked
    turn = await chat.run(answer, **ADA)
    assert (turn.status, turn.reply) == ("completed", "Done.")
    assert codes(await chat.resume(paused.correlation_id, user="ada", approve=["s1"])) == [
        "declined" if declines(answer) else "not_run"
    ]
    await chat.run("yes", **ADA)
    assert done == []


async def test_somebody_elses_yes_approves_nothing(asked, done):
    chat, paused = asked
    assert (await chat.run("yes", user="bob", conversation_id="c")).status == "blocked"
    assert ((await chat.poll(paused.correlation_id, user="ada")).status, done) == ("needs_approval", [])


@pytest.mark.parametrize("mode", ["full", "fast"])
@pytest.mark.heavy
async def test_a_late_turn_costs_what_an_early_one_does_and_the_mark_survives_summaries(chat_with, mode):
    llm = scripted(broker="A gist. " * 50, composer="A long reply. " * 20)
    chat = chat_with(llm, mode=mode, broker=SummarizingBroker(600, wait=mode == "full"))
    await chat.run("My meetings?", llm=scripted(("meetings", {})), **ADA)
    sizes = []
    for n in range(10, 50):
        llm.calls.clear()
        await chat.run(f"Question {n}", llm=llm, **ADA)
        await asyncio.sleep(0.02 * (mode == "fast"))
        sizes.append(sum(len(call.text) for call in llm.calls))
    assert min(sizes[-5:]) <= max(sizes[5:10])
    assert (await chat.conversations.get("c", user="ada")).summary_seq > 70
    assert (
        await chat.run("Cancel", llm=scripted(("cancel", {"id": "m1"})), **ADA)
    ).status == "needs_approval"


async def test_the_conversation_keeps_the_model_last_chosen_over_the_agents(chat_with):
    models = {name: scripted(composer=name) for name in ("small", "big")}
    chat = chat_with(scripted(), models=models)
    agent = Agent("a", llm=scripted(composer="agent's"))
    replies = [
        (await chat.run("Hi", agent=agent, llm=llm, **ADA)).reply
        for llm in (None, "small", None, "big", None)
    ]
    assert replies == ["agent's", "small", "small", "big", "big"]


async def test_conversations_are_listed_exported_and_erased(asked):
    chat, paused = asked
    await chat.run("Other", user="ada", conversation_id="d")
    await chat.run("Bob's", user="bob", conversation_id="e")
    assert [conversation.id for conversation in await chat.conversations.list("ada")] == ["d", "c"]
    exported = json.loads(json.dumps(await chat.conversations.export("ada")))
    assert [len(conversation["messages"]) for conversation in exported] == [2, 4]

    assert await chat.conversations.erase("ada", audit=True) == 2
    assert await chat.conversations.list("ada") == await chat.audit(paused.correlation_id) == []
    with pytest.raises(UnknownTurn):
        await chat.resume(paused.correlation_id, user="ada", approve=["s1"])
    assert len(await chat.conversations.export("bob")) == 1


async def test_a_tool_knows_its_conversation():
    where = Tool("where", handler=lambda id: id, bind={"id": lambda ctx: ctx.conversation_id})
    turn = await pipeline(scripted(("where", {})), [where]).run("Go", **ADA)
    assert turn.trace.steps[0].result == turn.conversation_id == "c"


@pytest.mark.parametrize("method", ["load_turns", "paused_turns", "drop_messages"])
def test_a_store_that_lacks_a_method_is_refused_at_once(method):
    with pytest.raises(ConfigError, match=f"lacks {method}"):
        pipeline(scripted(), store=FlakyStore(lacks=[method]))


class Flaky(MemoryStore):
    """Fails in the methods named in `down`."""

    down = ()

    def __getattribute__(self, name):
        if name != "down" and name in self.down:
            raise OSError("down")
        return super().__getattribute__(name)


async def test_an_exchange_that_could_not_be_saved_says_so():
    store = Flaky()
    chat = pipeline(scripted(), store=store)
    store.down = ["append_messages"]
    events = [event async for event in chat.stream("Hi", **ADA)]
    turn = events[-1].result
    assert (turn.status, turn.error.code) == ("degraded", "conversation_not_saved")
    assert (
        "".join(event.delta or "" for event in events)
        == turn.reply
        == turn.public()["messages"][-1]["content"]
    )
    assert turn.reply.endswith("could not be saved.")


async def test_a_turn_that_began_in_an_outage_is_saved_at_its_end_but_only_for_the_owner():
    store = Flaky()
    chat = pipeline(scripted(), store=store)
    store.down = ["get_conversation"]
    mine, theirs = await chat.run("Mine", **ADA), await chat.run("Theirs", user="bob", conversation_id="c")
    store.down = []
    assert (mine.error.code, "not be saved" in mine.reply, "not be saved" in theirs.reply) == (
        "store_unavailable",
        False,
        True,
    )
    assert [message.content for message in await chat.conversations.messages("c", user="ada")] == [
        "Mine",
        mine.reply,
    ]


async def test_a_retried_yes_does_not_approve_the_next_question(chat_with, done):
    llm = scripted(("cancel", {"id": "m1"}), ("meetings", {}), ("cancel", {"id": "{{s2.items[1].id}}"}))
    chat = chat_with(llm, gate={"confirm": ["cancel"]})
    await chat.run("Cancel both", **ADA)
    for _ in range(2):
        assert [step.id for step in (await chat.run("yes", correlation_id="y", **ADA)).pending] == ["s3"]
    assert (await chat.run("yes", correlation_id="y", user="bob")).error.code == "duplicate_id"
    assert done == ["m1"]


async def test_a_yes_heeds_its_own_agent_and_model(asked, done):
    chat, _ = asked
    assert (await chat.run("yes", agent=Agent("a", active=False), **ADA)).error.code == "inactive_agent"
    assert done == []
    assert (await chat.run("yes", llm=scripted(composer="Local."), **ADA)).reply == "Local."


@pytest.mark.parametrize("name", ["new", "bobs", "", "a" * 1000])
async def test_a_turn_that_may_start_no_conversation_runs_only_in_the_users_own(name):
    chat = pipeline(llm := scripted())
    await chat.run("Hi", user="bob", conversation_id="bobs")
    llm.calls.clear()
    with pytest.raises(UnknownConversation):
        await chat.run("Hi", user="ada", conversation_id=name, start_conversation=False)
    assert (llm.calls, await chat.conversations.list("ada")) == ([], [])
    turn = await chat.run("Hi", user="bob", conversation_id="bobs", start_conversation=False)
    assert turn.status == "completed"
