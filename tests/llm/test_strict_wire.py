"""The strict servers really refuse what they are there to catch."""

import json

import httpx2
import pytest

from tests.support.transcripts import go_on, user
from tests.support.wire import KEY, Answer
from tests.support.wire_strict import THOUGHT, StrictWire

RESULTS = ("function_call_output", "tool_result")


def pruned(value, unwanted):
    """`value` less the list entries and fields for which `unwanted(key, entry)` holds."""
    if isinstance(value, list):
        return [pruned(each, unwanted) for each in value if not unwanted(None, each)]
    if isinstance(value, dict):
        return {key: pruned(each, unwanted) for key, each in value.items() if not unwanted(key, each)}
    return value


def unpaired(body):
    def is_result(_, entry):
        return isinstance(entry, dict) and (entry.get("type") in RESULTS or entry.get("role") == "tool")

    return pruned(body, is_result)


def reworded(body):
    return json.loads(json.dumps(body).replace("How many?", "How few?"))


def unreasoned(body, which=THOUGHT):
    def is_reasoning(key, entry):
        is_block = isinstance(entry, dict) and entry.get("type") in ("thinking", "reasoning")
        is_field = key in ("reasoning_content", "reasoning_details", "extra_content")
        return (is_block or is_field) and which in str(entry)

    return pruned(body, is_reasoning)


async def refusals(flavour, *changes):
    """The server's answer to each change of a sound request with three earlier rounds."""
    with StrictWire(flavour, Answer(calls=[("shop.stock", {"item": 1})])) as wire:
        llm, items = wire.llm(), [user("How many?")]
        for _ in range(4):
            items = await go_on(llm, items)
        sound = wire.requests[-1]
        assert not wire.problems
        async with httpx2.AsyncClient(headers={"x-api-key": KEY}, trust_env=False) as http:
            answers = [await http.post(wire.url + sound.path, json=change(sound.body)) for change in changes]
        wire.problems.clear()
    return [answer.text if answer.status_code == 400 else None for answer in answers]


@pytest.mark.parametrize(
    ("flavour", "missing"),
    [
        ("responses", "required 'reasoning'"),
        ("messages", "left out"),
        ("chat", "left out"),
        ("deepseek", "passed back"),
        ("gemini", "thought_signature"),
    ],
)
async def test_an_unpaired_call_a_changed_prefix_and_missing_reasoning_are_refused(flavour, missing):
    same, *refused = await refusals(flavour, dict, unpaired, reworded, unreasoned)
    assert same is None
    for said, words in zip(refused, ("unpaired", "prefix has changed", missing), strict=True):
        assert words in said


async def test_claude_may_lose_its_oldest_thinking_but_none_in_the_middle():
    changes = [lambda body, n=n: unreasoned(body, f"{THOUGHT} {n}") for n in (0, 1)]
    oldest, middle = await refusals("messages", *changes)
    assert oldest is None and "in the middle" in middle
