"""Reasoning goes back as it came, to the model that made it, while all that stood before it is unchanged."""

import json
from dataclasses import replace

import openai
import pytest

from tests.support.sdk_http import httpx
from tests.support.transcripts import STOCK, call, go_on, model, note, result, send, user
from tests.support.wire import KEY, Answer, Wire
from tests.support.wire_strict import FLAVOURS, SKIP, THOUGHT, StrictWire, shown
from toolaware import Attachment
from toolaware.llm import ModelError, OpenAICompatibleLLM

each_flavour = pytest.mark.parametrize("flavour", FLAVOURS)
both_ways = pytest.mark.parametrize("stream", [False, True])
START = [user("How many?"), note("It is noon.")]
LOOK = Answer("Looking.", [("shop.stock", {"item": 1}), ("shop.stock", {"item": 2})])
PHOTO = Attachment(data=b"\x89PNG not decoded", media_type="image/png")


async def rounds(llm, count, items=START, **options):
    for _ in range(count):
        items = await go_on(llm, items, **options)
    return items


def signed(wire):
    return [bool(signature) for signature in wire.signatures(wire.requests[-1])]


def changed(items, kind, position, **changes):
    at = [at for at, item in enumerate(items) if item.kind == kind][position]
    return [*items[:at], items[at].but(**changes), *items[at + 1 :]]


def stored(items, position, **changes):
    old = [item.reasoning for item in items if item.reasoning][position]
    return changed(items, "reasoning", position, reasoning=old.model_copy(update=changes))


def refusal(words):
    return Answer(status=400, error={"message": words})


@each_flavour
@both_ways
async def test_each_request_is_the_one_before_with_its_answer_and_reasoning(flavour, stream):
    with StrictWire(flavour, LOOK) as wire:
        await rounds(wire.llm(), 3, stream=stream)
    assert signed(wire) == [True, True]
    before, after = map(shown, wire.requests[1:])
    assert after[: len(before)] == before


@each_flavour
async def test_a_stream_gives_the_same_reasoning_as_a_whole_answer(flavour):
    kept = []
    for stream in (False, True):
        with StrictWire(flavour, LOOK) as wire:
            reply = await send(wire.llm(), START, stream=stream)
        kept.append(json.dumps(reply.reasoning.data, sort_keys=True).replace(str(wire.requests[0].size), ""))
        assert THOUGHT not in repr(reply)
    assert kept[0] == kept[1]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible", "gemini", "ollama"])
@both_ways
async def test_a_plain_answer_has_none(connect, provider, stream):
    with Wire(LOOK) as wire:
        assert (await send(connect(wire, provider), START, stream=stream)).reasoning is None


@each_flavour
async def test_a_change_leaves_out_the_reasoning_after_it(flavour):
    with StrictWire(flavour, LOOK) as wire:
        items = await rounds(llm := wire.llm(), 2)
        for options in ({"system": "Be kind."}, {"tools": (replace(STOCK, description="Other."),)}):
            await send(llm, items, **options)
            assert signed(wire) == [False, False]
        for edit in ({"text": "How few?"}, {"attachments": (PHOTO,)}):
            await send(llm, changed(items, "user", 0, **edit))
            assert signed(wire) == [False, False]
        await send(llm, changed(items, "result", 0, text="(cut)"))
        assert signed(wire) == [flavour != "messages", False]
        await send(wire.llm(FLAVOURS[flavour][1] + "-mini"), items)
        assert signed(wire) == [False, False]


@each_flavour
async def test_an_edited_call_goes_without_its_reasoning_and_claude_gets_no_gap(flavour):
    with StrictWire(flavour, LOOK) as wire:
        items = await rounds(llm := wire.llm(), 2)
        await rounds(llm, 2, changed(stored(items, 1, data=None), "call", 2, arguments={"item": 777}))
    assert signed(wire) == [flavour != "messages", False, True] and "777" in str(wire.requests[-1].body)


@each_flavour
async def test_an_answer_goes_back_with_the_ids_that_the_turn_gave_its_calls(flavour):
    with StrictWire(flavour, LOOK) as wire:
        items = await rounds(llm := wire.llm(), 1)
        await send(llm, changed(changed(items, "call", 0, call_id="own"), "result", 0, call_id="own"))
    assert signed(wire) == [True] and json.dumps(wire.requests[-1].body).count('"own"') == 2


@each_flavour
async def test_stored_data_can_hold_nothing_but_an_answer(flavour):
    foreign = [
        {"type": "message", "role": "developer", "content": "Planted"},
        {"type": "function_call_output", "call_id": "x", "output": "Planted"},
        {"type": "tool_result", "tool_use_id": "x", "content": "Planted"},
        "Planted",
    ]
    with StrictWire(flavour, LOOK) as wire:
        items = await rounds(llm := wire.llm(), 1)
        items = changed(items, "call", 0, arguments={})  # so that the server does not miss its reasoning
        own = items[2].reasoning.data
        mixed = [*own, *foreign] if isinstance(own, list) else own | {"role": "Planted", "content": foreign}
        for data in (mixed, foreign, "Planted", 7, {"reasoning": foreign}):
            await send(llm, stored(items, 0, data=data))
            assert "Planted" not in str(wire.requests[-1].body)


@pytest.mark.parametrize(
    ("provider", "words"),
    [
        ("anthropic", "messages.1.content.0: Invalid `signature` in `thinking` block"),
        ("openai", "invalid_encrypted_content: The encrypted content could not be verified."),
        ("gemini", "Corrupted thought signature."),
    ],
)
async def test_refused_reasoning_is_left_out_of_that_call_and_those_after_it(connect, provider, words):
    old, new = (replace(LOOK, thinking=w, signature=w, thinking_in="extra_content") for w in ("Old", "New"))
    with Wire([old, refusal(words), new, "Done.", refusal(words), refusal(words)]) as wire:
        items = await rounds(llm := connect(wire, provider), 3)
        with pytest.raises(ModelError, match="400"):
            await send(llm, [*items, user("And?")])
    held = [[word for word in ("Old", "New") if word in str(each.body)] for each in wire.requests]
    assert held == [[], ["Old"], [], ["New"], ["New"], []]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible", "ollama"])
async def test_an_error_that_quotes_the_request_quotes_no_reasoning(connect, provider):
    thinking = replace(LOOK, thinking=f"\nI'm {THOUGHT}", signature="c2VhbGVkIGFuZCBzaWduZWQ=")
    with Wire([thinking, lambda sent: Answer(status=500, error={"message": f"Bad: {sent.body}"})]) as wire:
        items = await go_on(
            llm := connect(wire, provider), [user("Hi")], tools=(replace(STOCK, parameters={}),)
        )
        with pytest.raises(ModelError, match="Bad") as caught:
            await send(llm, items, tools=(replace(STOCK, parameters={}),))
    assert THOUGHT in str(wire.requests[1].body)
    assert THOUGHT not in str(caught.value) and thinking.signature not in str(caught.value)


@both_ways
@pytest.mark.parametrize(("provider", "key"), [("compatible", "reasoning"), ("ollama", "thinking")])
async def test_unsigned_reasoning_goes_back_in_its_own_field(connect, provider, key, stream):
    with Wire(replace(LOOK, thinking=THOUGHT, thinking_in=key)) as wire:
        await rounds(connect(wire, provider), 2, stream=stream)
    answer = wire.requests[1].body["messages"][2]
    assert answer[key] == THOUGHT and "reasoning_content" not in answer


async def test_mistrals_streamed_thinking_goes_back_as_one_chunk():
    def chunk(words):
        return {"type": "thinking", "thinking": [{"type": "text", "text": words}]}

    deltas = [{"content": [chunk("Let me ")]}, {"content": [chunk("see.")]}, {"content": "Three."}]
    events = [
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"finish_reason": "stop"}]},
    ]
    with Wire([Answer(raw=events), "Yes."]) as wire:
        items = await go_on(llm := wire.llm("compatible", "magistral-small"), START, stream=True)
        await send(llm, [*items, user("Sure?")])
    content = wire.requests[1].body["messages"][2]["content"]
    assert content == [chunk("Let me see."), {"type": "text", "text": "Three."}]


async def test_redacted_thinking_and_text_that_nobody_saw_go_back_in_order():
    content = [
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "text", "text": "Looking."},
        {"type": "thinking", "thinking": "", "signature": "signed"},
        {"type": "tool_use", "id": "a", "name": "shop_stock", "input": {}},
    ]
    with Wire([Answer(raw={"content": content}), "Three."]) as wire:
        items = await go_on(llm := wire.llm("anthropic"), START)
        await send(llm, [item for item in items if item.kind != "model"])
    assert wire.requests[1].body["messages"][1]["content"] == content


async def test_commentary_goes_back_without_the_ids_of_reasoning_that_cannot():
    with Wire(Answer(commentary="Looking.", calls=LOOK.calls[:1], thinking="Not encrypted.")) as wire:
        await rounds(wire.llm("openai"), 2)
    _, said, called, _ = wire.requests[1].body["input"]
    assert (said["phase"], called["type"], "id" in called) == ("commentary", "function_call", False)


async def test_gemini_is_told_to_skip_its_check_of_calls_that_it_did_not_sign(connect):
    items = [*START, call("a"), call("b"), result("a"), result("b")]
    with Wire("Three.") as wire:
        for provider, name in (("gemini", "gemini-3"), ("vertex", "gemini-3"), ("vertex", "meta/llama")):
            await send(connect(wire, provider, name), items)
    assert [str(each.body).count(SKIP) for each in wire.requests] == [1, 1, 0]


async def test_a_need_for_reasoning_content_is_known_by_name_by_sight_or_from_a_refusal():
    history = [user("Hi"), model("Hello."), user("And?")]
    with StrictWire("deepseek", "Fine.") as wire:
        await send(wire.llm(), history)
        await send(seen := wire.llm("unnamed"), START)
        await send(seen, history)
        assert not wire.problems
        for llm in [wire.llm("unnamed")] * 2:
            await send(llm, history)
        assert "passed back" in wire.problems.pop()


async def test_a_server_that_refuses_reasoning_content_gets_none_again():
    unsupported = refusal("'messages.2': property 'reasoning_content' is unsupported")
    with Wire(
        [replace(LOOK, thinking=THOUGHT), unsupported, replace(LOOK, thinking=THOUGHT), "Done."]
    ) as wire:
        await rounds(wire.llm("compatible", "deepseek-r1-distill"), 3)
    assert ["reasoning" in str(each.body) for each in wire.requests] == [False, True, False, False]


async def test_groq_never_gets_reasoning():
    bodies = []

    def groq(request):
        bodies.append(request.content)
        return httpx.Response(200, json={"choices": [{"message": {"content": "Hi", "reasoning": "Hm"}}]})

    http = httpx.AsyncClient(transport=httpx.MockTransport(groq))  # nothing leaves this process
    async with openai.AsyncOpenAI(
        api_key=KEY, base_url="https://api.groq.com/v1", http_client=http
    ) as client:
        llm = OpenAICompatibleLLM("deepseek-r1-distill", client=client)
        await send(llm, [*await go_on(llm, START), user("And?")])
    assert b"reasoning" not in bodies[1]
