"""Whole conversations on servers that refuse an unpaired call, a changed prefix or missing reasoning."""

import json
import logging
from itertools import pairwise

import pytest

from tests.support.turns import KEY, NEEDS_TOOLS, SUMMARY, audit_text, pipeline
from tests.support.wire import Answer
from tests.support.wire_strict import FLAVOURS, THOUGHT, StrictWire, shown
from toolaware import tool
from toolaware.guards import Redactor
from toolaware.llm import FallbackLLM
from toolaware.phases import SummarizingBroker

pytestmark = pytest.mark.parametrize("flavour", FLAVOURS)
both_ways = pytest.mark.parametrize("stream", [False, True])

ADA = {"user": "ada", "conversation_id": "c"}
CONFIRM = {"confirm": ["shop.order"]}
LOOK = Answer("Looking.", [("shop.stock", {"item": 1}), ("shop.stock", {"item": 2})])
LOOK_AGAIN = Answer(calls=[("shop.stock", {"item": 3})])
ORDER = Answer(calls=[("shop.stock", {"item": 4}), ("shop.order", {"item": 4, "count": 5})])


class Shop:
    def __init__(self):
        self.orders = []

        @tool(name="shop.stock", read_only=True)
        def stock(item: int) -> int:
            """How many are left."""
            return 10 * item

        @tool(name="shop.order")
        def order(item: int, count: int) -> str:
            """Order more."""
            self.orders.append(count)
            return "ordered"

        self.tools = [stock, order]


def server(flavour, *answers):
    """`answers` are for the requests with tools. Those of the other phases get a usual one."""
    answers = list(answers)

    def answer(request):
        if request.tools:
            scripted = answers.pop(0)
            return scripted(request) if callable(scripted) else scripted
        fields = (request.schema or {}).get("properties", ())
        return NEEDS_TOOLS if "needs_tools" in fields else SUMMARY if fields else "In short."

    return StrictWire(flavour, answer)


async def say(chat, text, stream=False, **options):
    if not stream:
        return await chat.run(text, **options)
    return [event async for event in chat.stream(text, **options)][-1].result


def loop_requests(wire):
    return [request for request in wire.requests if request.tools]


def assert_only_grows(wire, first=0):
    """Each request from `first` on starts with the one before it, and has the reasoning of every answer since."""
    requests = loop_requests(wire)[first:]
    assert len(requests) > 1
    for before, after in pairwise(map(shown, requests)):
        assert after[: len(before)] == before
    signatures = wire.signatures(requests[-1])[1 - len(requests) :]
    for signature, answer in zip(signatures, wire.answers(requests[-1])[-len(signatures) :], strict=True):
        is_never_signed = wire.flavour == "gemini" and "tool_calls" not in answer[0]
        assert signature or is_never_signed, signatures


@both_ways
@pytest.mark.heavy
async def test_several_rounds_and_turns(flavour, stream, caplog):
    caplog.set_level(logging.DEBUG, "toolaware")
    with server(flavour, LOOK, LOOK_AGAIN, "Plenty.", "You are welcome.", LOOK, "The same.") as wire:
        chat = pipeline(wire.llm(), Shop().tools)
        turns = [await say(chat, text, stream, **ADA) for text in ("How many?", "Thanks", "And now?")]
    assert [turn.status for turn in turns] == ["completed"] * 3 and turns[0].reply.endswith("Plenty.")
    assert len(wire.requests) == 6
    assert_only_grows(wire)
    for turn in turns:
        assert THOUGHT not in json.dumps(turn.public()) + await audit_text(chat, turn)
    assert caplog.text and THOUGHT not in caplog.text


@pytest.mark.parametrize(
    ("answer", "ordered", "told"),
    [
        ({"approve": ["s4"]}, [5], "ordered"),
        ({"approve": ["s4"], "edit": {"s4": {"count": 777}}}, [777], "777"),
        ({}, [], "declined"),
    ],
)
async def test_a_pause_that_is_approved_edited_or_declined(flavour, answer, ordered, told):
    with server(flavour, LOOK, ORDER, "Settled.", "Bye.") as wire:
        chat = pipeline(wire.llm(), (shop := Shop()).tools, CONFIRM)
        paused = await chat.run("Order what is low.", **ADA)
        done = await chat.resume(paused.correlation_id, user="ada", **answer)
        await chat.run("Thanks", **ADA)
    assert (paused.status, shop.orders) == ("needs_approval", ordered) and "Settled." in done.reply
    assert told in wire.requests[2].text
    assert_only_grows(wire)
    assert THOUGHT not in json.dumps([paused.public(), done.public()]) + await audit_text(chat, done)


async def test_another_message_in_place_of_an_answer(flavour):
    with server(flavour, ORDER, LOOK, "Plenty.") as wire:
        chat = pipeline(wire.llm(), (shop := Shop()).tools, CONFIRM)
        await chat.run("Order what is low.", **ADA)
        turn = await chat.run("How many of the others are there?", **ADA)
    assert turn.reply.endswith("Plenty.") and not shop.orders
    assert wire.signatures(wire.requests[-1])[0] and wire.signatures(wire.requests[-1])[-1]


async def test_an_approval_that_comes_after_the_conversation_has_moved_on(flavour):
    with server(flavour, ORDER, LOOK, "Plenty.", "Ordered.", "Bye.") as wire:
        chat = pipeline(wire.llm(), (shop := Shop()).tools, CONFIRM)
        paused = await chat.run("Order what is low.", user="ada")
        other = await chat.run("How many of the others are there?", user="ada", history=paused.messages)
        late = await chat.resume(paused.correlation_id, user="ada", approve=["s2"])
        history = [*paused.messages, *other.messages, *late.messages]
        last = await chat.run("Thanks", user="ada", history=history)
    assert (last.reply, shop.orders) == ("Bye.", [5])
    assert wire.signatures(wire.requests[2])[0] and wire.signatures(wire.requests[2])[-1]


async def test_a_restart_between_turns_and_during_a_pause(flavour, tmp_path):
    shop = Shop()

    def started():
        store = f"sqlite:///{tmp_path}/chat.db"
        return pipeline(wire.llm(), shop.tools, CONFIRM, store=store, secret_key=KEY)

    with server(flavour, LOOK, "Plenty.", ORDER, "Ordered.", "Bye.") as wire:
        async with started() as chat:
            await chat.run("How many?", **ADA)
        async with started() as chat:
            paused = await chat.run("Order more.", **ADA)
        async with started() as chat:
            await chat.resume(paused.correlation_id, user="ada", approve=["s2"])
        async with started() as chat:
            assert (await chat.run("Thanks", **ADA)).reply == "Bye."
    assert shop.orders == [5]
    assert_only_grows(wire)


async def test_an_own_history_through_json_with_a_typed_yes(flavour):
    history = []
    with server(flavour, LOOK, "Plenty.", ORDER, "Ordered.", "Bye.") as wire:
        chat = pipeline(wire.llm(), (shop := Shop()).tools, CONFIRM)
        for text in ("How many?", "Order more.", "yes", "Thanks"):
            turn = await chat.run(text, user="ada", history=history)
            history += [json.loads(message.model_dump_json()) for message in turn.messages]
    assert (turn.reply, shop.orders) == ("Bye.", [5])
    assert_only_grows(wire)


async def test_a_bare_history_starts_afresh(flavour):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    with server(flavour, LOOK, LOOK_AGAIN, "Plenty.") as wire:
        turn = await pipeline(wire.llm(), Shop().tools).run("How many?", history=history)
    assert turn.status == "completed"
    assert_only_grows(wire)


async def test_a_summary(flavour):
    with server(flavour, *[LOOK, "Plenty."] * 4) as wire:
        chat = pipeline(wire.llm(), Shop().tools, broker=SummarizingBroker(summarize_over=700))
        turns = [await chat.run(f"Question {n}. {'How many? ' * 40}", **ADA) for n in range(4)]
    last = loop_requests(wire)[-1]
    assert [turn.status for turn in turns] == ["completed"] * 4
    assert "In short." in last.text and "Question 0" not in last.text
    assert_only_grows(wire, -2)


async def test_a_change_of_tools(flavour):
    with server(flavour, ORDER, "Ordered.", LOOK, LOOK_AGAIN, "Plenty.") as wire:
        tools = Shop().tools
        first = await pipeline(wire.llm(), tools).run("Order more.")
        second = await pipeline(wire.llm(), tools[:1]).run("How many?", history=first.messages)
    assert second.reply.endswith("Plenty.") and "shop_order" in str(wire.requests[-1].body)
    assert wire.signatures(wire.requests[2]) == [None, None]
    assert_only_grows(wire, 2)


@both_ways
async def test_a_fallback_to_another_provider_and_back(flavour, stream):
    other = list(FLAVOURS)[list(FLAVOURS).index(flavour) - 1]
    with (
        server(flavour, LOOK, Answer(status=500), LOOK_AGAIN, "Plenty.") as first,
        server(other, Answer(calls=[("shop.stock", {"item": 7})])) as second,
    ):
        turn = await say(pipeline(FallbackLLM(first.llm(), second.llm()), Shop().tools), "How many?", stream)
    assert (turn.status, len(turn.trace.steps)) == ("completed", 4)
    assert THOUGHT not in str(second.requests[0].body)
    assert list(map(bool, first.signatures(first.requests[-1]))) == [True, False, True]


async def test_a_call_that_is_turned_back(flavour):
    with server(flavour, Answer(calls=[("shop.stock", {"item": "one"})]), LOOK, "Plenty.", "Bye.") as wire:
        chat = pipeline(wire.llm(), Shop().tools)
        turns = [await chat.run(text, **ADA) for text in ("How many?", "Thanks")]
    assert [turn.status for turn in turns] == ["completed"] * 2
    assert_only_grows(wire)


async def test_values_that_are_masked_for_the_model(flavour):
    written = []

    @tool
    def mail(to: str) -> str:
        """Send the list."""
        written.append(to)
        return f"sent to {to}"

    def send(request):
        return Answer(calls=[("mail", {"to": request.text.partition("Mail ")[2].split()[0]})])

    with server(flavour, send, "Sent.", "Bye.") as wire:
        chat = pipeline(wire.llm(), [mail], redactor=Redactor(mask_for_model=True))
        for text in ("Mail ada@example.com the list.", "Thanks"):
            await chat.run(text, **ADA)
    assert written == ["ada@example.com"] and not any("ada@" in str(each.body) for each in wire.requests)
    assert_only_grows(wire)


@both_ways
async def test_separate_calls_for_each_phase(flavour, stream):
    with server(flavour, LOOK, LOOK_AGAIN, "Enough.", LOOK, "Enough.") as wire:
        chat = pipeline(wire.llm(), Shop().tools, mode="full")
        turns = [await say(chat, text, stream, **ADA) for text in ("How many?", "And now?")]
    assert [(turn.status, turn.reply) for turn in turns] == [("completed", "In short.")] * 2
    assert all(wire.signatures(loop_requests(wire)[2])) and wire.signatures(loop_requests(wire)[-1])[-1]
    assert not any(THOUGHT in each.text for each in wire.requests)
