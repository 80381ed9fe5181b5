import asyncio

from tests.support.turns import phases, pipeline, prompt, scripted
from toolaware import Message, Tool
from toolaware.guards import PermissionGate
from toolaware.phases import SummarizingBroker
from toolaware.testing import FakeLLM, make_turn


def exchanges(count):
    return [
        Message(role, f"{role} line {n} " + "word " * 40)
        for n in range(count)
        for role in ("user", "assistant")
    ]


async def test_short_history_passes_as_it_is():
    turn = make_turn(llm=FakeLLM(), history=[Message("user", "Hi"), Message("assistant", "Hello")])
    assert (await SummarizingBroker().assemble(turn)).conversation_summary == "user: Hi\nassistant: Hello"


async def test_long_history_is_summarised_with_the_latest_exchange_whole():
    llm, history = FakeLLM(broker="Gist. " * 500), exchanges(5)
    summary = (
        await SummarizingBroker(600).assemble(make_turn(llm=llm, history=history))
    ).conversation_summary
    assert summary.endswith(f"user: {history[-2].content}\nassistant: {history[-1].content}")
    assert 400 < summary.index("\nuser:") < 700
    assert "line 3" in llm.calls[0].text
    assert "line 4" not in llm.calls[0].text


async def test_both_thresholds_are_arguments():
    llm = FakeLLM(broker="Gist.")
    await SummarizingBroker(summarize_over=10_000).assemble(make_turn(llm=llm, history=exchanges(5)))
    assert llm.calls == []
    await SummarizingBroker(summary_chars=123).assemble(make_turn(llm=llm, history=exchanges(5)))
    assert "123 characters" in llm.calls[0].text


async def test_a_conversation_does_not_pay_again_for_its_past():
    llm = scripted(broker=["First gist.", "Second gist.", "Bob's gist."])
    chat = pipeline(llm, broker=SummarizingBroker(600))
    for history in (exchanges(5), exchanges(5), exchanges(8)):
        await chat.run("Go on", user="ada", history=history)
    assert phases(llm).count("broker") == 2
    assert "First gist." in prompt(llm, "broker")
    assert "line 3" not in prompt(llm, "broker")
    bobs = await chat.run("Go on", user="bob", history=exchanges(5))
    assert "Bob's gist." in bobs.context.conversation_summary


async def test_a_failed_summary_degrades_and_keeps_the_messages():
    turn = await pipeline(scripted(broker=RuntimeError("down")), broker=SummarizingBroker(600)).run(
        "Go on", history=exchanges(5)
    )
    assert turn.status == "degraded"
    assert "assistant line 4" in turn.context.conversation_summary


async def test_the_preview_holds_the_five_best_tools_that_the_user_may_call():
    names = [f"misc.tool{n}" for n in range(20)] + ["weather.forecast", "secret.weatherControl"]
    tools = [Tool(name, name, handler=print) for name in names]
    gate = PermissionGate(allow=["*"], deny=["secret.*"])
    turn = make_turn("What is the weather?", llm=FakeLLM(), tools=tools, permissions=gate)
    preview = [tool.name for tool in (await SummarizingBroker().assemble(turn)).tool_registry_preview]
    assert (len(preview), preview[0]) == (5, "weather.forecast")
    assert "secret.weatherControl" not in preview


async def test_in_fast_mode_the_summary_is_made_beside_the_turn_for_the_next_one():
    may_finish = asyncio.Event()

    async def slow(call):
        await may_finish.wait()
        return "Late gist."

    chat = pipeline(scripted(broker=slow), mode="fast", context_tokens=1450)
    first = await chat.run("Go on", history=exchanges(5))
    assert first.status == "completed"
    assert "user line 0" in first.context.conversation_summary
    may_finish.set()
    async with asyncio.timeout(30):
        while not any(e.data.get("text") == "Late gist." for e in await chat.audit(first.correlation_id)):
            await asyncio.sleep(0.01)
    assert "Late gist." in (await chat.run("Go on", history=exchanges(5))).context.conversation_summary
