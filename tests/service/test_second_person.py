"""A call that only somebody else, who has a role, can approve."""

import asyncio

import pytest

from tests.support.looping import Looping
from tests.support.turns import KEY, Clock, assert_replays, codes, pipeline
from toolaware import ConfigError, Tool, ToolContext, UnknownTurn, User
from toolaware.guards import Ask
from toolaware.store import MemoryStore
from toolaware.testing import replay
from toolaware.tools import NeedsUser

ADA, SAM, SUE = User("ada"), User("sam", ["supervisor"]), User("sue", ["supervisor", "finance"])
BIG = ("refund", {"amount": 500})


def check(user, agent, tool, args):
    return Ask("Over 200.", by="supervisor") if args.get("amount", 0) > 200 else True


@pytest.fixture
def done():
    return []


@pytest.fixture
async def worker(done):
    shared, made = MemoryStore(), []

    def make(*script, gate=None, store=shared, **keywords):
        def refund(amount, ctx: ToolContext):
            done.append((amount, ctx.user.id, ctx.deps))
            return {"receipt": "r1", "card": "visa-77"}

        tools = [
            Tool("refund", handler=refund, masks={"card": ["finance", "customer"]}, untrusted=[]),
            Tool("mail", handler=lambda: "Refund it", read_only=True),
        ]
        keywords |= {"store": store, "secret_key": KEY, "deps_factory": lambda user: f"of {user.id}"}
        made.append(pipeline(Looping(*script), tools, {"check": check, **(gate or {})}, **keywords))
        return made[-1]

    yield make
    for chat in made:
        await chat.aclose()


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_a_supervisor_on_another_worker_approves_and_sees_only_the_step(worker, done, tmp_path, kind):
    store = MemoryStore() if kind == "memory" else f"sqlite:///{tmp_path}/t.db"
    chat, other = worker(BIG, "Hello.", store=store), worker("Your private refund is done.", store=store)
    ada = User("ada", ["customer"])
    turn = await chat.run("Refund my private thing", user=ada, conversation_id="c")
    assert (turn.status, turn.pending[0].by, '"yes"' in turn.reply) == ("needs_approval", "supervisor", False)
    assert (await chat.run("yes", user=ada, conversation_id="c")).reply == "Hello."
    (waiting,) = await other.approvals(SAM)
    assert (waiting.requested_by, waiting.conversation_id, waiting.pending[0].args) == (
        "ada",
        None,
        {"amount": 500},
    )
    assert "Amount: 500" in waiting.reply and "Over 200." in waiting.reply and done == []

    seen = await other.resume(turn.correlation_id, user=SAM, approve=["s1"], deps="of sam")
    assert (seen.status, done) == ("completed", [(500, "ada", "of ada")])
    assert seen.trace.steps[0].result == {"receipt": "r1", "card": "[hidden]"}
    assert "private" not in seen.model_dump_json() + waiting.model_dump_json()
    again = await chat.resume(turn.correlation_id, user=SUE, approve=["s1"])
    assert (again.trace.steps[0].result["card"], len(done), await other.approvals(SAM)) == ("visa-77", 1, [])
    assert (await chat.conversations.messages("c", user=ada))[-1].content == "Your private refund is done."
    assert (await chat.poll(turn.correlation_id, user=ada)).reply == "Your private refund is done."
    events = await other.audit(turn.correlation_id)
    assert [e.data["approver"] for e in events if e.kind == "turn_resumed"] == [
        {"id": "sam", "role": "supervisor"}
    ]
    assert (await replay(events)).same


async def test_nobody_else_can_approve_or_learn_of_it(worker, done):
    chat, herself = worker(BIG, "Done."), User("ada", ["supervisor"])
    name = (await chat.run("Refund", user=herself)).correlation_id
    errors = set()
    for user in ("bob", User("bob", ["supervisor:other", "super*", "finance"]), User("", ["supervisor"])):
        assert await chat.approvals(user) == []
        for each in (name, "no-such-turn"):
            with pytest.raises(UnknownTurn) as error:
                await chat.resume(each, user=user, approve=["s1"])
            errors.add(str(error.value).replace(each, ""))
    assert len(errors) == 1
    assert (await chat.resume(name, user=herself, approve=["s1"])).error.code == "invalid_answer"
    edited = await chat.resume(name, user=SAM, approve=["s1"], edit={"s1": {"amount": 9}})
    assert (edited.status, edited.error.code, done) == ("needs_approval", "invalid_edit", [])
    for look in (chat.poll, chat.cancel):
        with pytest.raises(UnknownTurn):
            await look(name, user=SAM)


@pytest.mark.parametrize("second", [["s1"], []])
async def test_of_two_supervisors_who_answer_at_once_one_counts(worker, done, second):
    name = (await worker(BIG).run("Refund", user=ADA)).correlation_id
    answers = [
        worker("Done.").resume(name, user=SAM, approve=["s1"]),
        worker("Done.").resume(name, user=SUE, approve=second),
    ]
    one, other = await asyncio.gather(*answers)
    assert codes(one) == codes(other) == ([None] if done else ["declined"])
    assert len(done) <= 1


@pytest.mark.parametrize("who", [ADA, SAM])
async def test_the_user_can_withdraw_it_and_a_supervisor_decline_it(worker, done, who):
    chat = worker(BIG, "Not done.")
    name = (await chat.run("Refund", user=ADA)).correlation_id
    assert codes(await chat.resume(name, user=who)) == ["declined"]
    assert (codes(await chat.resume(name, user=SUE, approve=["s1"])), done) == (["declined"], [])
    assert await chat.approvals(SAM) == []


@pytest.mark.parametrize("stored", [True, False])
async def test_the_user_goes_first_and_their_yes_never_answers_for_the_role(worker, done, stored):
    chat, history = worker(("mail", {}), BIG, "Still waiting.", "Done."), []
    for said, by in (("Refund", None), ("yes", "supervisor")):
        assert await chat.approvals(SAM) == []
        turn = await chat.run(
            said, user=ADA, **({"conversation_id": "c"} if stored else {"history": history})
        )
        history += turn.messages
        assert [step.by for step in turn.pending] == [by]
    later = await chat.run("yes", user=ADA, **({"conversation_id": "c"} if stored else {"history": history}))
    assert (later.reply, done) == ("Still waiting.", [])
    assert (await chat.resume(turn.correlation_id, user=ADA, approve=["s2"])).pending[0].by == "supervisor"
    await chat.resume(turn.correlation_id, user=SAM, approve=["s2"])
    assert len(done) == 1
    await assert_replays(chat, turn)


async def test_an_edit_that_passes_the_limit_needs_the_role(worker, done):
    chat = worker(("refund", {"amount": 5}), "Done.", gate={"confirm": ["refund"]})
    name = (await chat.run("Refund", user=ADA)).correlation_id
    turn = await chat.resume(name, user=ADA, approve=["s1"], edit={"s1": {"amount": 900}}, remember=["s1"])
    assert (turn.pending[0].by, turn.pending[0].args, done) == ("supervisor", {"amount": 900}, [])


async def test_no_later_request_replaces_it_and_an_equal_call_is_refused(worker, done):
    chat = worker(BIG, BIG, "It waits.", ("refund", {"amount": 600}))
    turns = [await chat.run("Refund", user=ADA, conversation_id="c") for _ in range(3)]
    assert (codes(turns[1]), "already waits" in turns[1].trace.steps[0].error) == (["not_run"], True)
    assert sorted(each.pending[0].args["amount"] for each in await chat.approvals(SAM)) == [500, 600]
    await assert_replays(chat, turns[1])


async def test_the_users_rights_and_the_check_hold_once_more(worker, done):
    name = (await worker(BIG).run("Refund", user=ADA)).correlation_id
    stricter = worker("No.", gate={"check": lambda *_: Ask("Two.", by="finance")})
    assert (await stricter.resume(name, user=SAM, approve=["s1"])).status == "pending"
    assert (await stricter.approvals(SAM), done) == ([], [])
    denied = await worker("No.", gate={"deny": ["refund"]}).resume(name, user=SUE, approve=["s1"])
    assert (codes(denied), done) == (["denied"], [])


async def test_it_leaves_the_inbox_when_it_expires_or_its_user_is_erased(worker):
    chat = worker(BIG, BIG, clock=(clock := Clock()))
    await chat.run("Refund", user=ADA)
    await chat.conversations.erase(ADA)
    assert await chat.approvals(SAM) == []
    await chat.run("Refund", user="bob")
    assert len(await chat.approvals(SAM)) == 1
    clock.advance(days=8)
    assert await chat.approvals(SAM) == []


async def test_a_yes_does_not_answer_a_request_that_an_approval_brought_up_out_of_sight(worker, done):
    chat = worker(BIG, ("refund", {"amount": 1}), ("refund", {"amount": 2}), gate={"check": in_person})
    name = (await chat.run("Refund", user=ADA, conversation_id="c")).correlation_id
    await chat.run("And a small one", user=ADA, conversation_id="c")
    await chat.resume(name, user=SAM, approve=["s1"])
    turn = await chat.run("yes", user=ADA, conversation_id="c")
    assert (turn.status, [amount for amount, *_ in done]) == ("needs_approval", [500])


def in_person(user, agent, tool, args):
    return Ask(by="supervisor" if args["amount"] > 200 else None)


@pytest.mark.parametrize("who", [ADA, SAM])
async def test_a_write_does_not_follow_one_that_the_role_did_not_approve(worker, done, who):
    chat = worker([BIG, ("refund", {"amount": 1})], "Not done.", gate={"check": in_person})
    name = (await chat.run("Refund both", user=ADA)).correlation_id
    await chat.resume(name, user=ADA, approve=["s2"])
    await chat.resume(name, user=who)
    assert (codes(await chat.poll(name, user=ADA)), done) == (["declined", "dependency_failed"], [])


@pytest.mark.parametrize("first", [{"approve": ["s1"]}, {}], ids=["approved", "declined"])
@pytest.mark.parametrize(
    ("late", "error"),
    [
        ({"decline": ["s1"]}, None),
        ({"approve": ["s1"]}, None),
        ({}, "decline=['s2']"),
        ({"approve": ["s9"]}, "no step 's9'"),
    ],
    ids=["no", "yes", "a no that names nothing", "a wrong id"],
)
async def test_an_approvers_late_answer_leaves_the_next_request_waiting(worker, first, late, error):
    chat = worker(BIG, ("refund", {"amount": 600}), "Done.", gate={"unattended": ["refund"]})
    name = (await chat.run("Refund", user=ADA)).correlation_id
    await chat.resume(name, user=SAM, **first)
    for who in (SAM, SUE):
        seen = await chat.resume(name, user=who, **late)
        assert [step.id for step in seen.pending] == ["s2"]
        assert error in seen.error.message if error else getattr(seen.error, "code", "") != "invalid_answer"
    assert codes(await chat.resume(name, user=SUE, decline=["s2"]))[1] == "declined"
    await assert_replays(chat, await chat.poll(name, user=ADA))


async def test_a_users_late_no_that_names_its_step_leaves_the_next_request_waiting(worker, done):
    chat = worker(("refund", {"amount": 1}), ("refund", {"amount": 2}), "Done.", gate={"confirm": ["refund"]})
    name = (await chat.run("Refund", user=ADA)).correlation_id
    with pytest.raises(ConfigError, match="both approved and declined"):
        await chat.resume(name, user=ADA, approve=["s1"], decline=["s1"])
    await chat.resume(name, user=ADA, approve=["s1"])
    assert codes(await chat.resume(name, user=ADA, decline=["s1"])) == [None, "awaiting_approval"]
    assert (codes(await chat.resume(name, user=ADA, decline=["s2"])), len(done)) == ([None, "declined"], 1)


@pytest.mark.parametrize("how", [{"form": {"type": "object"}}, {"url": "https://pay.example"}], ids=str)
@pytest.mark.parametrize("needs_role_from", ["the start", "the pause"])
async def test_a_users_answer_to_a_tools_request_never_stands_in_for_the_role(done, how, needs_role_from):
    asked = []

    def refund(amount, ctx: ToolContext):
        if not asked:
            asked.append(amount)
            raise NeedsUser("Which card?", **how)
        done.append(amount)

    def rule(user, agent, tool, args):
        return check(user, agent, tool, args) if asked or needs_role_from == "the start" else True

    chat = pipeline(Looping(BIG, "Done."), [Tool("refund", handler=refund)], {"check": rule})
    turn, waited_for = await chat.run("Refund", user=ADA), []
    name = turn.correlation_id
    while turn.pending:
        (step,) = turn.pending
        waited_for.append(step.by or "the user")
        assert (done, len(await chat.approvals(SAM))) == ([], step.request is None)
        if step.request:
            await chat.resume(name, user=ADA, answers={step.request.id: {}})
        else:
            assert (await chat.resume(name, user=ADA, approve=["s1"])).error.code == "invalid_answer"
            await chat.resume(name, user=SAM, approve=["s1"])
        turn = await chat.poll(name, user=ADA)
    in_order = ["supervisor", "the user"] if needs_role_from == "the start" else ["the user", "supervisor"]
    assert (waited_for, done) == (in_order, [500])
