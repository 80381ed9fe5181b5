"""A transcript in each API's own form: calls, results, notes, ids, names and cache points."""

import json
import re

import pytest

from tests.support.transcripts import call, model, note, result, send, user
from tests.support.wire import Answer, Wire
from toolaware import Attachment
from toolaware.llm import ToolSpec
from toolaware.llm.text_view import OPENING

PHOTO = Attachment(data=b"\x89PNG not decoded", media_type="image/png")
ROUND = [
    *(user("How many?"), note("It is noon.")),
    *(model("Looking."), call("a", item=1), call("b")),
    *(result("a"), result("b", "No such item.", status="tool_error"), note("Last round.")),
]
each_format = pytest.mark.parametrize("provider", ["openai", "anthropic", "compatible", "ollama"])


@pytest.fixture
def sent(connect):
    async def sent(provider, items, name="scripted-model", **options):
        with Wire("Fine.") as wire:
            await send(connect(wire, provider, name), items, **options)
        return wire.requests[0].body

    return sent


def entries(body):
    return body.get("input") or body["messages"]


def without(key, value):
    return json.loads(json.dumps(value), object_hook=lambda o: {k: v for k, v in o.items() if k != key})


def text(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.mark.parametrize("provider", ["openai", "azure"])
async def test_a_round_in_responses(sent, provider):
    first, said, *rest = entries(await sent(provider, ROUND))
    assert first["content"] == [text("How many?", "input_text"), text("It is noon.", "input_text")]
    assert said["content"][0]["text"] == "Looking."
    assert rest == [
        {"type": "function_call", "call_id": "a", "name": "shop_stock", "arguments": '{"item":1}'},
        {"type": "function_call", "call_id": "b", "name": "shop_stock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "3 left"},
        {"type": "function_call_output", "call_id": "b", "output": "No such item."},
        {"role": "user", "content": [text("Last round.", "input_text")]},
    ]


@pytest.mark.parametrize(("provider", "name"), [("anthropic", "m"), ("bedrock", "m"), ("vertex", "claude")])
async def test_a_round_in_messages(sent, provider, name):
    messages = without("cache_control", entries(await sent(provider, ROUND, name)))
    assert [message["content"] for message in messages] == [
        [text("How many?"), text("It is noon.")],
        [
            text("Looking."),
            {"type": "tool_use", "id": "a", "name": "shop_stock", "input": {"item": 1}},
            {"type": "tool_use", "id": "b", "name": "shop_stock", "input": {}},
        ],
        [
            {"type": "tool_result", "tool_use_id": "a", "content": [text("3 left")]},
            {"type": "tool_result", "tool_use_id": "b", "content": [text("No such item.")], "is_error": True},
            text("Last round."),
        ],
    ]


@pytest.mark.parametrize(("provider", "arguments"), [("compatible", '{"item":1}'), ("ollama", {"item": 1})])
async def test_a_round_in_chat(sent, provider, arguments):
    messages = entries(await sent(provider, ROUND))[1:]
    assert [(message["role"], message["content"], message.get("tool_call_id")) for message in messages] == [
        ("user", "How many?\n\nIt is noon.", None),
        ("assistant", "Looking.", None),
        ("tool", "3 left", "a"),
        ("tool", "No such item.", "b"),
        ("user", "Last round.", None),
    ]
    assert messages[1]["tool_calls"][0]["function"] == {"name": "shop_stock", "arguments": arguments}
    assert messages[2].get("tool_name") == ("shop_stock" if provider == "ollama" else None)


@each_format
async def test_a_request_with_no_tools_has_the_same_calls_and_results(sent, provider):
    shape = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
    bare = await sent(provider, ROUND, tools=(), schema=shape)
    assert "tools" not in bare and entries(bare)[-3:] == entries(await sent(provider, ROUND))[-3:]


@each_format
async def test_a_transcript_may_begin_with_the_model_and_have_blank_or_doubled_parts(sent, provider):
    items = [model("Hi."), model("Well?"), user("A"), model(" "), user("B"), call("a"), result("a", "")]
    first, second, third, *_ = entries(await sent(provider, items, system=""))
    assert [each["role"] for each in (first, second, third)] == ["user", "assistant", "user"]
    assert OPENING in str(first) and "Hi.\\n\\nWell?" in str(second) and "B" in str(third)


@each_format
async def test_an_id_that_the_api_refuses_always_becomes_the_same_other(sent, provider):
    ids = ["call_1", "a b", "x" * 70, "x" * 71]
    items = [user("Hi"), *map(call, ids), *map(result, ids)]
    first, second = [json.dumps(await sent(provider, items)) for _ in range(2)]
    assert first == second and first.count('"call_1"') == 2 and "a b" not in first


async def test_mistral_gets_its_own_ids_and_an_answer_between_a_result_and_the_user(sent):
    ids = ["Ab3dEf9hI", "call_1"]
    items = [user("Hi"), *map(call, ids), *map(result, ids), user("And?")]
    messages = entries(await sent("compatible", items, "mistral-large"))
    assert [each["role"] for each in messages[-4:]] == ["tool", "tool", "assistant", "user"]
    assert messages[3]["tool_call_id"] == ids[0] and re.fullmatch(r"[a-z\d]{9}", messages[4]["tool_call_id"])


async def test_calls_go_under_the_names_that_were_offered(sent):
    tools = (ToolSpec("a_b", "", {"type": "object", "properties": {"año": {"type": "integer"}}}),)
    calls = [call("1", "a_b", año=1), call("2", "a.b"), call("3", "gone.tool"), call("4", "")]
    body = await sent("anthropic", [user("Hi"), *calls, *map(result, "1234")], tools=tools)
    offered, clashing, gone, _ = body["messages"][1]["content"]
    assert list(offered["input"]) == list(body["tools"][0]["input_schema"]["properties"]) != ["año"]
    assert (offered["name"], gone["name"]) == ("a_b", "gone_tool") and clashing["name"].startswith("a_b_")


@each_format
@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_has_the_providers_id(connect, provider, stream):
    with Wire(Answer(calls=[("shop.stock", {})] * 2)) as wire:
        reply = await send(connect(wire, provider), [user("Hi")], stream=stream)
    assert [each.id for each in reply.tool_calls] == [f"call_{wire.requests[0].size}_{n}" for n in (0, 1)]


@each_format
async def test_a_results_image_goes_with_it_or_right_after_all_results(sent, provider):
    items = [user("Hi"), call("a"), call("b"), result("a", "A photo.", PHOTO), result("b"), note("Last.")]
    [holder] = [each for each in entries(await sent(provider, items)) if PHOTO.base64() in str(each)]
    if provider == "compatible":
        assert [part["type"] for part in holder["content"]] == ["image_url", "text", "text"]
        assert "not the user's words" in str(holder) and "A photo." not in str(holder)
    else:
        holder = holder["content"][0] if provider == "anthropic" else holder
        assert "A photo." in str(holder) and PHOTO.base64() in str(holder) and "Last." not in str(holder)


async def test_a_model_without_tool_calling_reads_earlier_calls_as_text(connect):
    with Wire("Three.") as wire:
        wire.card = {"capabilities": ["completion"]}
        await send(connect(wire, "ollama"), ROUND, tools=())
        await send(wire.llm("compatible", tool_calling="schema"), ROUND, tools=())
    for each in wire.requests:
        assert {m["role"] for m in each.body["messages"]} == {"system", "user", "assistant"}
        assert "3 left" in each.text and "tool_calls" not in str(each.body)


def cache_points(body):
    """Each point's prefix, as a list of blocks."""
    blocks = [*body["tools"], *body["system"], *(b for m in body["messages"] for b in m["content"])]
    plain = without("cache_control", blocks)
    return [plain[: at + 1] for at, block in enumerate(blocks) if "cache_control" in block]


async def test_each_request_to_claude_reads_what_the_one_before_it_wrote(sent):
    ids = [f"c{n}" for n in range(15)]  # more blocks than a cache point looks back over
    first = [user("How many?"), note("It is noon.")]
    second = [*first, *map(call, ids), *map(result, ids)]
    third = [*second, model("Three."), user("And now?"), note("It is one.")]
    bare = [first[0], model("Three."), *third[-2:]]
    one, two, three, other = [cache_points(await sent("anthropic", i)) for i in (first, second, third, bare)]
    assert one[-1] in two and two[-1] in three
    assert one[-2] in other and one[-2][-1] == text("How many?")


async def test_a_cache_point_in_params_leaves_three(sent, env):
    env.setenv("TOOL_AWARE_PARAMS", '{"cache_control": {"type": "ephemeral"}}')
    assert len(cache_points(await sent("anthropic", ROUND))) == 3


@pytest.mark.parametrize(
    ("name", "marked"),
    [
        *((name, []) for name in ("gpt-5.5", "gpt-4o", "gpt-35-turbo", "gpt-oss-120b", "qwen3")),
        *((name, ["How many?"]) for name in ("gpt-5.6", "gpt-6-luna")),
        ("gpt-6.2", ["Be brief.", "How many?"]),
    ],
)
async def test_a_newer_gpt_writes_its_cache_after_the_users_words(sent, name, marked):
    body = await sent("openai", ROUND, name)
    parts = [part for item in body["input"] for part in item.get("content", ())]
    assert [part["text"] for part in parts if "prompt_cache_breakpoint" in part] == marked
    assert ("instructions" in body) == (body["input"][0]["role"] != "developer") == (name != "gpt-6.2")


async def test_a_refused_breakpoint_is_left_out_from_then_on():
    unknown = {"message": "Unknown parameter: 'input[0].content[0].prompt_cache_breakpoint'."}
    with Wire([Answer(status=400, error=unknown), "Hi", "Hi"]) as wire:
        llm = wire.llm("openai", "gpt-6-luna")
        for _ in range(2):
            await send(llm, ROUND)
    assert ["breakpoint" in str(each.body) for each in wire.requests] == [True, False, False]
