"""What a chat template puts around an answer never reaches the user, and what an answer mentions does."""

import json
import random
from dataclasses import dataclass

import pytest

from tests.support.turns import NEEDS_TOOLS, SUMMARY, assert_replays, codes, pipeline, scripted
from tests.support.wire import Answer, Wire
from toolaware import tool
from toolaware.llm import FallbackLLM, LLMReply, ModelError


@dataclass
class Model:
    """Gives its answers in order, in pieces of `size` whether or not a stream was asked for."""

    answers: list
    size: int = 1
    model: str = "open-model"

    async def generate(self, request):
        text = self.answers.pop(0)
        for start in range(0, len(text), self.size):
            yield text[start : start + self.size]
        yield LLMReply(text=text)


@tool(name="shop.stock", read_only=True)
def stock(item: str, count: int = 1):
    return [item, count]


async def streamed(llm, message="Hi", tools=(), mode="fast"):
    events = [event async for event in pipeline(llm, tools, mode=mode).stream(message)]
    deltas = [event.delta for event in events if event.type == "text"]
    assert "".join(deltas) == events[-1].result.reply
    return events[-1].result, deltas


def in_mode(mode, plans, reply):
    """All that a model answers in a turn with these plans."""
    if mode == "fast":
        return [*plans, reply]
    return [json.dumps(NEEDS_TOOLS), *plans, "Done.", json.dumps(SUMMARY), reply]


UNOPENED = [
    "They greet me.\n</think>\n\nHello.",
    "Say `hi` {or not.</think>Hello.",
    "Be brief. </think> Hello.",
    "</think>\n\nHello.",
    'I could call\n<tool_call>{"name": "shop_stock", "arguments": {"item": "x"}}</tool_call>\n</think>Hello.',
]


@pytest.mark.parametrize("text", UNOPENED)
@pytest.mark.parametrize("tools", [[], [stock]])
async def test_reasoning_with_no_opening_tag_is_dropped_and_from_then_on_in_streams_too(text, tools):
    llm = Model([text] * 2)
    turn = await pipeline(llm, tools, mode="fast").run("Hi")
    assert (turn.reply, turn.trace.steps) == ("Hello.", [])
    assert (await streamed(llm, tools=tools))[0].reply == "Hello."


@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_every_phase_drops_it_and_the_first_teaches_the_stream(mode):
    call = "<function=shop_stock><parameter=item>tea</parameter></function>"
    answers = ["Hello."] * (mode == "fast") + in_mode(mode, [call], "One left.")
    with Wire([f'Maybe {{"needs_tools": false}}.\n</think>\n\n{answer}' for answer in answers]) as wire:
        chat = pipeline(wire.llm("compatible"), [stock], mode=mode)
        if mode == "fast":  # no call of a streamed turn is held there, so an earlier turn must teach it
            assert (await chat.run("Hi")).reply == "Hello."
        turn = [event async for event in chat.stream("Tea?")][-1].result
    assert (turn.status, turn.reply, turn.trace.steps[0].result) == ("completed", "One left.", ["tea", 1])
    await assert_replays(chat, turn)


async def test_a_stream_is_held_from_the_first_if_the_model_says_so_or_its_name_does():
    declared = Model([UNOPENED[0]])
    declared.starts_in_reasoning = True
    for llm in (declared, Model([UNOPENED[0]], model="Qwen3-4B-Thinking-2507")):
        assert (await streamed(llm))[0].reply == "Hello."


@pytest.mark.parametrize(
    "name",
    ["Qwen/Qwen3.5-32B", "qwen3.6:27b", "zai-org/GLM-4.7-Flash", "MiniMax-M2", "nemotron-3-nano", "r1-1776"],
)
async def test_the_first_stream_of_a_family_that_starts_in_reasoning_shows_none(name):
    assert (await streamed(Model([UNOPENED[0]], model=name)))[0].reply == "Hello."


@pytest.mark.parametrize(
    "name", ["gpt-6-luna", "qwen2.5-7b", "qwen-72b", "Qwen3-8B", "glm-4-9b", "grok-4-fast-non-reasoning"]
)
async def test_the_first_stream_of_any_other_is_not_held(name):
    assert len((await streamed(Model(["One two three four."], model=name)))[1]) > 2


@pytest.mark.parametrize("api", ["compatible", "anthropic", "openai"])
async def test_nor_is_it_where_the_server_has_set_the_reasoning_apart(api):
    with Wire(Answer("One two three four five six seven.", thinking="Count.")) as wire:
        assert len((await streamed(wire.llm(api, "qwen3.5-32b")))[1]) > 2


async def test_of_several_models_it_is_the_one_that_answers_that_counts():
    first = Model(["One two three four."])  # its second call fails
    llm = FallbackLLM(first, FallbackLLM(Model([UNOPENED[0]], model="qwq-32b")))
    assert len((await streamed(llm))[1]) > 2
    assert (await streamed(llm))[0].reply == "Hello."


@pytest.mark.parametrize("answer", ["Hello.", "Use `x` here.", "So:\n```py\nx\n```\nDone."])
@pytest.mark.parametrize(
    "thought", ["That`s 40.</think>", "Try\n```py\n40\n</think>\n\n", "~~~ 40\n</think>"]
)
async def test_code_that_reasoning_leaves_open_does_not_hide_its_end(thought, answer):
    assert (await pipeline(Model([thought + answer])).run("Hi")).reply == answer
    assert (await streamed(Model([thought + answer], model="qwq")))[0].reply == answer


async def test_reasoning_that_reaches_the_token_limit_is_not_shown():
    with Wire(Answer("The floor price is 40, so", finish="length")) as wire:
        turn, _ = await streamed(wire.llm("compatible", "qwq-32b"))
    assert "40" not in turn.reply
    assert turn.status == "failed"


async def test_an_unknown_models_first_stream_shows_its_reasoning_but_no_later_one():
    llm = Model([UNOPENED[0]] * 2)
    assert (await streamed(llm))[0].reply.split() == ["They", "greet", "me.", "Hello."]
    assert (await streamed(llm))[0].reply == "Hello."


async def test_ordinary_replies_stream_and_do_so_again_when_a_model_stops_reasoning():
    plain = "One two three four."
    llm = Model([plain, UNOPENED[0], *[plain] * 4])
    in_pieces = [len((await streamed(llm))[1]) > 2 for _ in range(6)]
    assert (in_pieces[0], in_pieces[2:]) == (True, [False, False, False, True])


async def test_reasoning_that_breaks_off_is_not_shown():
    class Breaks:
        starts_in_reasoning = True

        async def generate(self, request):
            yield "They want"
            raise ModelError("gone", code="model_unavailable")

    turn, _ = await streamed(Breaks())
    assert (turn.status, turn.reply) == ("failed", turn.error.message)


LEAKS = [
    "Hello.<|im_end|>",
    "<|im_start|>assistant\nHello.<|im_end|>\n<|im_start|>user\nAnd more?<|im_end|>",
    "<|start_header_id|>assistant<|end_header_id|>\n\nHello.<|eot_id|>",
    "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>Hello.<|return|>",
    "<|channel>thought\nGreet.<channel|>Hello.<turn|>",
    "Hello.<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<start_of_turn>model\nHello.<end_of_turn>",
    "[THINK]Greet.[/THINK]Hello.</s>",
    "Hello. <|endoftext|>",
]


@pytest.mark.parametrize("text", LEAKS)
async def test_control_tokens_do_not_reach_the_user(text):
    for size, tools in [(1, []), (1, [stock]), (1000, [stock])]:
        assert (await streamed(Model([text], size), tools=tools))[0].reply.strip() == "Hello."


TEA = '{"item": "green tea", "count": 2}'
DEEP = "<\uff5ctool\u2581{}\uff5c>".format
DSML = "\uff5cDSML\uff5c"
CALLS = {
    "hermes": f'<tool_call>\n{{"name": "shop_stock", "arguments": {TEA}}}\n</tool_call><|im_end|>',
    "qwen": "<tool_call>\n<function=shop_stock>\n<parameter=item>\ngreen tea\n</parameter>\n"
    "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
    "invoke": '<function_calls>\n<invoke name="shop.stock">\n<parameter name="item">green tea</parameter>\n'
    '<parameter name="count">2</parameter>\n</invoke>\n</function_calls>',
    "minimax": '<minimax:tool_call><invoke name="shop_stock"><parameter name="item">green tea</parameter>'
    '<parameter name="count">2</parameter></invoke></minimax:tool_call>',
    "dsml": f'<{DSML}tool_calls><{DSML}invoke name="shop_stock"><{DSML}parameter name="item" string="true">'
    f'green tea</{DSML}parameter><{DSML}parameter name="count" string="false">2</{DSML}parameter>'
    f"</{DSML}invoke></{DSML}tool_calls>",
    "glm": "<tool_call>shop_stock\n<arg_key>item</arg_key>\n<arg_value>green tea</arg_value>\n"
    "<arg_key>count</arg_key><arg_value>2</arg_value></tool_call>",
    "llama": f"<function=shop_stock>{TEA}</function>",
    "python_tag": f'<|python_tag|>{{"name": "shop_stock", "parameters": {TEA}}}<|eom_id|>',
    "mistral": f"[TOOL_CALLS]shop_stock[ARGS]{TEA}</s>",
    "mistral_list": f'[TOOL_CALLS] [{{"name": "shop_stock", "arguments": {TEA}}}]',
    "deepseek": DEEP("calls\u2581begin")
    + DEEP("call\u2581begin")
    + f"function{DEEP('sep')}shop_stock\n```json\n{TEA}\n```"
    + DEEP("call\u2581end"),
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.shop_stock:0"
    f"<|tool_call_argument_begin|>{TEA}<|tool_call_end|><|tool_calls_section_end|>",
    "harmony": f"<|channel|>commentary to=functions.shop_stock <|constrain|>json<|message|>{TEA}<|call|>",
    "gemma": '<|tool_call>call:shop_stock{item:<|"|>green tea<|"|>,count:2}<tool_call|>',
    "cohere": f'<|START_ACTION|>[{{"tool_name": "shop_stock", "parameters": {TEA}}}]<|END_ACTION|>',
    "pythonic": "<|tool_call_start|>[shop_stock(item='green tea', count=2)]<|tool_call_end|>",
}


@pytest.mark.parametrize("form", CALLS)
async def test_a_call_in_markup_is_run_and_never_shown(form):
    call = CALLS[form]
    turn, _ = await streamed(Model([f"One moment.\n{call}\n{call}", "Two left."]), tools=[stock])
    assert turn.reply.split() == ["One", "moment.", "Two", "left."]
    assert [step.result for step in turn.trace.steps] == [["green tea", 2]] * 2
    turn = await pipeline(scripted(selector=call, composer=f"Two left.\n{call}"), [stock]).run("Tea?")
    assert (turn.reply.strip(), turn.trace.steps[0].result) == ("Two left.", ["green tea", 2])


async def test_a_bare_python_list_is_a_call_only_of_a_tool_that_was_offered():
    turn, _ = await streamed(Model(['[shop_stock(item="a=b"), shop_stock(item="c")]', "Yes."]), tools=[stock])
    assert (turn.reply, [step.result[0] for step in turn.trace.steps]) == ("Yes.", ["a=b", "c"])
    assert (await streamed(Model(["[dict(a=1)]"]), tools=[stock]))[0].reply == "[dict(a=1)]"


async def test_a_reply_that_is_only_a_call_where_none_can_run_fails_the_turn():
    turn = await pipeline(scripted(composer=CALLS["qwen"])).run("Tea?")
    assert (turn.error.code, turn.reply) == ("empty_reply", turn.error.message)


ODD = '  007 </think> <|im_end|> "C:\\new" &amp; <tool_call>\n'


@pytest.mark.parametrize(
    "call",
    [
        f"<function=shop_stock><parameter=item>\n{ODD}\n</parameter></function>",
        f'<invoke name="shop_stock"><parameter name="item">{ODD}</parameter></invoke>',
        f'<|tool_call>call:shop_stock{{item:<|"|>{ODD}<|"|>}}<tool_call|>',
        json.dumps({"name": "shop_stock", "arguments": {"item": ODD}}) + "<|im_end|>",
    ],
)
async def test_a_value_arrives_as_it_was_written(call):
    turn, _ = await streamed(Model([call, "Done."]), tools=[stock])
    assert (turn.reply, turn.trace.steps[0].result) == ("Done.", [ODD, 1])


@pytest.mark.parametrize(
    "broken",
    [
        "<tool_call><function=shop_stock><parameter=item>",
        "<function=shop_stock><parameter=item>tea</parameter>",
        "<function=shop_stock><parameter=item>tea<parameter=count>2</parameter></function>",
        "<function=shop_stock><parameter=item>a</parameter><parameter=item>b</parameter></function>",
        '[TOOL_CALLS]shop_stock[ARGS]{"item": "te',
        "<tool_call>",
    ],
)
async def test_a_broken_call_is_asked_for_again(broken):
    turn, _ = await streamed(Model([broken, CALLS["llama"], "Done."]), tools=[stock])
    assert (turn.reply, [step.result for step in turn.trace.steps]) == ("Done.", [["green tea", 2]])


EXAMPLE = "<tool_call><function=shop_stock><parameter=item>tea</parameter></function></tool_call>"
MENTIONS = [
    ("How does R1 end its reasoning?", "It writes </think> and then answers."),
    ("How does R1 end its reasoning?", "With `</think>`, or in a block:\n```\nhm\n</think>\n```\nSo."),
    ("Show R1's format", "Like this:\n<think>\nhm\n</think>\nHello."),
    ("What is </think>?", "</think> ends reasoning, as in hm.</think>Hello."),
    ("What is <think>?", "<think> opens reasoning."),
    ("What ends a turn in ChatML?", 'It is <|im_end|>, also written "<|im_end|>" or `<|im_end|>`'),
    ("What is <|im_start|>?", "It begins a turn:\n<|im_start|>user\nHi<|im_end|>"),
    ("How does Qwen call tools?", f"Inside a <tool_call> tag:\n```xml\n{EXAMPLE}\n```"),
    ("How does Qwen call tools?", f"Like this:\n{EXAMPLE.replace('shop_stock', 'f')}\nThat is all."),
    (f"Explain {EXAMPLE}", f"The text\n{EXAMPLE}\nasks for tea."),
    (f"Repeat: {EXAMPLE}", EXAMPLE),
    ("Some code?", "a <|> b, x[i(0)], <s>old</s>, 1 <2, [f()] and `ticks`"),
]


@pytest.mark.parametrize(("message", "answer"), MENTIONS)
async def test_an_answer_about_such_marks_is_whole(message, answer):
    for tools in ([], [stock]):
        llm = Model([answer] * 2)
        turn, _ = await streamed(llm, message, tools)
        # The link guard puts a space into a tag that begins a line, so that no renderer hides it.
        assert (turn.reply.replace("< ", "<"), turn.trace.steps) == (answer, [])
        assert (await pipeline(llm, tools, mode="fast").run(message)).reply == turn.reply


async def test_a_model_that_reasons_can_be_asked_about_the_tag():
    text = "They ask about </think> here.\n</think>\n\nThe tag </think> ends it."
    assert (await pipeline(Model([text])).run("What is </think>?")).reply == "The tag </think> ends it."


async def test_a_mark_in_the_prompt_does_not_hide_a_real_call():
    for lead in ("", "One moment.\n"):
        llm = Model([lead + CALLS["qwen"], "Two."])
        turn, _ = await streamed(llm, "Is <tool_call> a tag? And is there tea?", [stock])
        assert (turn.reply.removeprefix(lead).strip(), codes(turn)) == ("Two.", [None])


async def test_the_reply_is_the_same_however_the_text_is_split():
    chance = random.Random(17)
    parts = [*LEAKS, *CALLS.values(), *(answer for _, answer in MENTIONS), "`", "```\n", " ", '{"a": "', "<"]
    for _ in range(40):
        text, replies = "".join(chance.choices(parts, k=3)), set()
        for size in (chance.randint(1, 9), 10_000):
            llm = Model([text], size)
            llm.starts_in_reasoning = True
            replies.add((await streamed(llm))[0].reply)
        assert len(replies) == 1, text


@pytest.mark.parametrize(
    "text",
    ["I should greet back </think>\n\nHello.", "Plan.\n</think> Hello.", "```python\nx\n</think>Hello."],
)
async def test_the_first_tag_ends_the_reasoning_of_a_model_that_starts_in_it(text):
    llm = Model([text, "<think>Hm.</think>Write `</think>`."])
    llm.starts_in_reasoning = True
    assert (await streamed(llm))[0].reply == "Hello."
    assert (await streamed(llm))[0].reply == "Write `</think>`."


CALL = '<tool_call>{"name": "shop_stock", "arguments": {"item": "%s"}}</tool_call>'


async def items_asked_for(mode, *plans, starts_in_reasoning=None):
    llm = Model(in_mode(mode, plans, "Some."), size=50)
    llm.starts_in_reasoning = starts_in_reasoning
    turn = await pipeline(llm, [stock], mode=mode).run("Tea?")
    assert (turn.status, turn.reply) == ("completed", "Some.")
    return [step.args["item"] for step in turn.trace.steps]


@pytest.mark.parametrize("stray", ["No, that`s wrong.", "No.\n```\n"])
async def test_a_call_that_was_only_thought_of_never_runs_whatever_markdown_is_left_open(stray):
    text = f"Maybe\n{CALL % 'gin'}\n{stray}</think>\n{CALL % 'tea'}"
    assert await items_asked_for("full", text) == ["tea"]
    assert await items_asked_for("fast", text, starts_in_reasoning=True) == ["tea"]
    assert await items_asked_for("fast", text) == ["tea"]


@pytest.mark.parametrize(
    "first",
    [
        '<tool_call>{"name": "shop_stock", "input": {"item": "gin"}}</tool_call>',
        '<tool_call>{"name": "shop_stock", "item": "gin", "arguments": {}}</tool_call>',
        f"{CALL % 'gin'}\n<tool_call>\n<function=sh",
        f"{CALL % 'gin'}\n<tool_call>",
    ],
)
@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_a_plan_is_sent_back_rather_than_run_with_a_part_left_out(first, mode):
    assert await items_asked_for(mode, first, CALL % "tea") == ["tea"]
