import sqlite3
from contextlib import closing

import pytest

from tests.support.turns import audit_text, pipeline, scripted
from tests.support.wire import Wire
from toolaware import ConfigError, Message, Tool, User
from toolaware.testing import FakeLLM, make_turn

CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
HISTORIES = {
    "chat completions": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "Find it"}, {"type": "image_url", "image_url": {}}],
        },
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "found"},
    ],
    "responses": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Find it"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "found"},
    ],
    "anthropic": [
        Message("system", "Be brief."),
        {"role": "user", "content": "Find it"},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "c1"}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "content": [{"type": "text", "text": "found"}]}],
        },
    ],
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_each_sdks_history_is_read_and_its_tool_output_is_marked(history):
    expected = [Message("system", "Be brief."), Message("user", "Find it"), Message("tool", "found", True)]
    assert make_turn(llm=FakeLLM(), history=history).history == expected


@pytest.mark.parametrize("api", ["openai", "anthropic", "compatible"])
async def test_nothing_invalid_in_the_history_reaches_a_provider(api):
    history = [
        {"role": "assistant", "content": "Welcome \ud800"},
        {"role": "tool", "tool_call_id": "gone", "content": ""},
        {"role": "user", "content": " "},
        {"role": "assistant", "content": ""},
    ]
    with Wire("Hello.") as wire:
        assert (await pipeline(wire.llm(api)).run("Hi \udc00", history=history)).status == "completed"


@pytest.mark.parametrize(
    ("message", "options", "code"),
    [
        ("x" * 100_001, {}, "message_too_long"),
        (" \n", {}, "empty_message"),
        ("Hi", {"history": [{"content": "no role"}]}, "invalid_history"),
        ("Hi", {"history": ["text"]}, "invalid_history"),
        ("Hi", {"correlation_id": "a\nb"}, "invalid_id"),
        ("Hi", {"conversation_id": "c" * 201}, "invalid_id"),
        ("Hi", {"user": "a\0"}, "invalid_id"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_input_past_a_limit_is_refused_before_any_model_call(message, options, code):
    turn = await pipeline(FakeLLM()).run(message, **options)
    assert (turn.status, turn.error.code, turn.reply) == ("blocked", code, turn.error.message)


async def test_a_very_long_history_is_cut_with_the_cut_stated_and_keeps_its_mark():
    history = [Message("tool", "injected"), *[Message("user", "a"), Message("assistant", "b")] * 5000]
    kept = make_turn(llm=FakeLLM(), history=history).history
    assert (len(kept), kept[0]) == (2001, Message("system", "[cut: 8,001 earlier messages]", True))


async def test_metadata_is_audited_and_deps_reach_neither_a_model_nor_the_record():
    llm = scripted(("read", {}))
    chat = pipeline(llm, [Tool("read", handler=lambda: 1, read_only=True)])
    turn = await chat.run("Hi", metadata={"request_id": "req-77"}, deps={"session": "opaque-deps"})
    record = await audit_text(chat, turn)
    assert "req-77" in record
    assert "opaque-deps" not in record + turn.model_dump_json() + "".join(call.text for call in llm.calls)


def test_an_unknown_time_zone_names_the_remedy():
    with pytest.raises(ConfigError, match="IANA"):
        User("ada", timezone="Mars/Olympus")


async def test_a_misspelt_keyword_is_an_error():
    with pytest.raises(TypeError, match="user_id"):
        await pipeline(FakeLLM()).run("Hi", user_id="ada")


async def test_documents_past_the_limit_are_said_to_be_cut():
    llm = scripted()
    turn = await pipeline(llm).run("Hi", documents=[f"Page {n}." for n in range(105)])
    assert len(turn.citations) == 100 and turn.citations[-1].text == "Page 99. [cut: 5 more documents]"
    assert "[cut: 5 more documents]" in llm.calls[-1].text


async def test_a_lazy_history_is_read_on_the_caller_s_thread():
    with closing(sqlite3.connect(":memory:")) as database:
        history = (
            {"role": "user", "content": text} for (text,) in database.execute("select 'Earlier words'")
        )
        await pipeline(llm := scripted()).run("Hi", history=history)
    assert "Earlier words" in llm.calls[-1].text
