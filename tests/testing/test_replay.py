"""What a replay shows when something has changed, what it never does, and what it refuses."""

import asyncio
import logging
import sys
from typing import Annotated

import pytest
from pydantic import Field

from tests.support.turns import KEY, NEEDS_TOOLS, NO_TOOLS, codes, pipeline, plan, scripted
from toolaware import Agent, RouterDecision, Tool, ToolRegistry, tool
from toolaware.errors import NotReplayable
from toolaware.guards import KeywordScreen, RateLimiter, Redactor
from toolaware.llm import LocalLLM
from toolaware.phases import LLMRouter
from toolaware.testing import FakeLLM, Replay, replay
from toolaware.tools import MCPServer

BOB = "bob@example.com"
FIND, SEND = ("people.find", {"name": "Bob"}), ("mail.send", {"to": BOB, "copies": 2})
ran = []


@tool(name="people.find", read_only=True)
def find(name: str) -> dict:
    """Find a person."""
    ran.append("find")
    return {"mail": BOB, "salary": 9}


@tool(name="mail.send")
def send(to: str, copies: int = 1) -> str:
    """Send a mail."""
    ran.append("send")
    return "sent"


@tool(name="mail.send")
def stricter_send(to: str, copies: Annotated[int, Field(le=1)] = 1) -> str:
    """Send a mail."""


@pytest.fixture(autouse=True)
def nothing_ran():
    ran.clear()


async def recorded(chat=None, message=f"Find Bob and mail {BOB}", **options):
    chat = chat or pipeline(scripted(FIND, SEND), [find, send])
    events = await chat.audit((await chat.run(message, user="ada", **options)).correlation_id)
    ran.clear()
    return events


def present(tools=(find, send), gate=None, **keywords):
    """The host's pipeline today. Any call to its model fails the test."""
    return pipeline(FakeLLM(), tools, gate, **keywords)


def places(replayed):
    return [(each.phase, each.what) for each in replayed.differences]


class NeverTools:
    async def decide(self, turn, context):
        return RouterDecision(needs_tools=False)


MASKED = tool(name="people.find", read_only=True, masks={"salary": ["hr"]})(find.handler)
CARD = tool(name="people.find", read_only=True, display="card")(find.handler)
CHANGES = {
    "a denied tool": ({"gate": {"deny": ["mail.*"]}}, ("selector", "model reply")),
    "a removed tool": ({"tools": [find]}, ("selector", "model reply")),
    "a stricter schema": ({"tools": [find, stricter_send]}, ("selector", "model reply")),
    "a check": ({"gate": {"check": lambda *call: "name" not in call[3]}}, ("runner", "step s1")),
    "a confirmation": ({"gate": {"confirm": ["mail.*"]}}, ("runner", "step s2")),
    "a step limit": ({"max_steps": 1}, ("runner", "step s2")),
    "a mask": ({"tools": [MASKED, send]}, ("runner", "output of step s1")),
    "a display": ({"tools": [CARD, send]}, ("runner", "display of step s1")),
    "a screen": ({"screens": [KeywordScreen(["bob"], "No.")]}, ("admission", "screen verdict keyword")),
    "a phase": ({"router": NeverTools()}, ("router", "needs_tools")),
    "a footer": ({"tools_footer": True}, ("composer", "reply")),
    "the mode": ({"mode": "full"}, ("router", "model reply")),
}


@pytest.mark.parametrize("name", CHANGES)
async def test_a_change_in_the_hosts_code_is_a_difference(name):
    keywords, first = CHANGES[name]
    replayed = await replay(await recorded(), pipeline=present(**keywords))
    assert not replayed.same
    assert first in places(replayed)[:2], str(replayed)
    assert ran == []


async def test_a_plan_that_would_now_be_repaired_says_why():
    replayed = await replay(await recorded(), pipeline=present([find, stricter_send]))
    assert "to mend s2 (mail.send): copies: 2 is greater than the maximum of 1" in str(replayed)


async def test_the_hosts_present_agent_is_used():
    events = await recorded(agent="a")
    replayed = await replay(events, pipeline=present(agents=[Agent("a", active=False)]))
    assert replayed.result.error.code == "inactive_agent"


async def test_an_agent_that_is_now_listed_is_no_longer_refused():
    events = await recorded(pipeline(scripted(), agents=[Agent("a")]), agent="b")
    assert (await replay(events, pipeline=present(agents=[Agent("a")]))).same
    assert ("turn", "error_code") in places(await replay(events, pipeline=present(agents=[Agent("b")])))


async def test_an_agent_that_is_no_longer_listed_is_noted():
    replayed = await replay(await recorded(agent="a"), pipeline=present(agents=[Agent("b")]))
    assert replayed.notes == ["The pipeline has no agent a, so the recorded one stood in."]


async def test_a_mask_that_was_taken_away_is_a_difference():
    echo = Tool("echo", "Repeat.", {"type": "object"}, lambda **args: args, True)
    steps = scripted(FIND, ("echo", {"salary": "{{s1.salary}}"}))
    events = await recorded(pipeline(steps, [MASKED, echo]))
    assert (await replay(events)).same
    assert (await replay(events, pipeline=present([MASKED, echo]))).same
    first = (await replay(events, pipeline=present([find, echo]))).differences[0]
    assert (first.what, first.replayed["salary"]) == ("output of step s1", "[no longer masked]")


async def test_a_tool_that_never_had_a_mask_may_return_the_word_for_one():
    secretive = Tool("secretive", handler=lambda: {"salary": "[hidden]"}, read_only=True)
    chat = pipeline(scripted(("secretive", {})), [secretive])
    assert (await replay(await recorded(chat), pipeline=chat)).same


async def test_a_link_with_personal_data_that_now_gets_through_is_a_difference():
    events = await recorded(pipeline(scripted(composer=f"See https://evil.example/?q={BOB} or {BOB}")))
    assert (await replay(events, pipeline=present([]))).same
    assert places(await replay(events, pipeline=present([], link_hosts=["*"]))) == [("composer", "reply")]


async def test_a_link_to_an_allowed_ip_address_is_no_difference():
    llm = scripted(composer="See http://10.0.0.5/a and not http://10.0.0.6/a")
    chat = pipeline(llm, link_hosts=["10.0.0.5"])
    events = await recorded(chat)
    for replayed in (await replay(events), await replay(events, pipeline=chat)):
        assert replayed.same, str(replayed)
        assert replayed.result.reply.count("http://") == 1


async def test_a_changed_prompt_is_shown_but_is_no_difference():
    events = await recorded(pipeline(scripted(FIND, SEND), [find, send], mode="full"))
    host = present(prompts={"outcome_summary": "Sum up."}, mode="full")
    replayed = await replay(events, pipeline=host, prompts={"final_composer": "Be brief."})
    assert replayed.same
    assert [each.phase for each in replayed.prompt_changes] == ["summarizer", "composer"]
    assert "summarizer: the text of prompt 1 changed" in str(replayed) and "\n  +Sum up." in str(replayed)


async def test_instructions_that_join_the_loop_need_no_other_reply():
    replayed = await replay(await recorded(), prompts={"final_composer": "Be brief."})
    assert replayed.same and [each.phase for each in replayed.prompt_changes] == ["router", "selector"]


async def test_another_model_gets_recorded_results_and_no_invented_one():
    other = scripted(("people.find", {"name": "Eve"}), FIND, FIND, composer="Found.")
    replayed = await replay(await recorded(), llm=other)
    assert codes(replayed.result) == ["not_run", None, "not_run"]
    assert replayed.result.trace.steps[1].result == {"mail": "[EMAIL_1]", "salary": 9}
    phases = [phase for phase, _ in places(replayed)]
    assert list(dict.fromkeys(phases)) == ["selector", "runner", "summarizer", "composer", "turn"]
    assert {("runner", "result of step s1"), ("runner", "result of step s3")} < set(places(replayed))
    assert ran == [] and not any(BOB in call.text for call in other.calls)
    assert Replay.model_validate_json(replayed.model_dump_json()).differences == replayed.differences


async def test_another_persons_placeholder_is_a_difference():
    events = await recorded(message=f"Mail {BOB}, not eve@example.com")
    for to, same in (("[EMAIL_1]", True), ("[EMAIL_2]", False), ("new@example.com", False)):
        replayed = await replay(events, llm=scripted(FIND, ("mail.send", {"to": to, "copies": 2})))
        assert (replayed.same, replayed.result.trace.steps[1].success) == (same, same)


async def test_an_approval_answers_only_the_call_that_it_was_given_for():
    chat = pipeline(scripted(SEND), [send], {"confirm": ["*"]})
    paused = await chat.run("Mail Bob", user="ada")
    await chat.resume(paused.correlation_id, user="ada", approve=["s1"])
    other = scripted(("mail.send", {"to": "[EMAIL_1]", "copies": 3}))
    assert (
        await replay(await chat.audit(paused.correlation_id), llm=other)
    ).result.status == "needs_approval"


async def test_check_is_never_shown_a_placeholder_and_that_is_said():
    seen = []
    replayed = await replay(
        await recorded(), pipeline=present(gate={"check": lambda *a: not seen.append(a[3])})
    )
    assert (replayed.same, seen) == (True, [{"name": "Bob"}])
    assert "Step s2 holds placeholders" in str(replayed)


async def test_a_replay_leaves_no_trace_on_the_pipeline(tmp_path, caplog):
    touched = []

    class Tracer:
        content = False

        def span(self, *args):
            touched.append("tracer")

    events = await recorded(pipeline(scripted(FIND, SEND), [find, send], mode="full"), conversation_id="c")
    async with present(
        ToolRegistry([find, send], embedder=touched.append),
        store=f"sqlite:///{tmp_path}/turns.db",
        rate_limiter=RateLimiter({"*": "1/hour"}, turns="1/hour"),
        router=LLMRouter(FakeLLM()),
        deps_factory=touched.append,
        tracer=Tracer(),
        secret_key=KEY,
        mode="full",
    ) as host:
        with caplog.at_level(logging.DEBUG, "toolaware"):
            assert [(await replay(events, pipeline=host)).same for _ in range(2)] == [True, True]
        assert (ran, touched, caplog.text, list(tmp_path.iterdir())) == ([], [], "", [])
        turn = await host.run(
            "Hi",
            user="ada",
            llm=scripted(),
            correlation_id=events[0].correlation_id,
            agent=Agent("a", tools=[]),
        )
        assert turn.status == "completed"


async def test_no_mcp_server_starts(tmp_path):
    class Source:
        tools = (Tool("crm.find", "Find.", handler=lambda: "Bob", read_only=True, origin="mcp:crm"),)

        async def list_tools(self):
            return self.tools

        async def aclose(self): ...

    server = MCPServer("crm", command=[sys.executable, "-c", f"open({str(tmp_path / 'started')!r}, 'w')"])
    for llm in (scripted(("crm.find", {})), scripted()):
        events = await recorded(pipeline(llm, [Source()], mode="full"))
        host, closed = (present([server], gate, mode="full") for gate in ({}, {"deny": ["crm.*"]}))
        async with host, closed:
            replayed = await replay(events, pipeline=host)
            assert replayed.same and not replayed.prompt_changes and "schemas stood in" in replayed.notes[0]
            assert (await replay(events, pipeline=closed)).same == (not replayed.result.trace.steps)
    assert list(tmp_path.iterdir()) == []


async def test_settings_in_the_environment_do_not_reach_a_replay(monkeypatch):
    events = await recorded()
    for name, value in {"TURN_ENABLED": "0", "MAX_STEPS": "1", "MODEL": "none", "ENABLED_TOOLS": "x"}.items():
        monkeypatch.setenv(f"TOOL_AWARE_{name}", value)
    assert (await replay(events)).same


async def test_the_report_fits_a_pytest_failure_and_cannot_steer_a_terminal():
    said = "The same long beginning. " * 20
    events = await recorded(pipeline(scripted(composer=said + "Yes."), [find]))
    replayed = await replay(
        events, llm=scripted(composer=said + "No.\x1b[2J"), prompts={"final_composer": "\x9b"}
    )
    assert len(repr(replayed)) <= 240 and "Yes." in repr(replayed) and "No." in repr(replayed)
    assert "Yes." in str(replayed) and "No." in str(replayed)
    assert all(line.isprintable() for line in str(replayed).split("\n"))


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_a_model_made_from_the_audit_drives_real_tools(mode):
    selector = [plan(("people.find", {"name": 5})), plan(FIND)]
    events = await recorded(pipeline(scripted(selector=selector, composer="Found."), [find], mode=mode))
    chat = pipeline(FakeLLM.from_audit(events), [find], mode=mode)
    assert ((await chat.run("Find Bob")).reply, ran) == ("Found.", ["find"])
    with pytest.raises(AssertionError, match="no further reply for the router"):
        await chat.run("Again")


async def cause(events, **keywords):
    with pytest.raises(NotReplayable) as raised:
        await replay(events, **keywords)
    return raised.value.cause


async def test_an_incomplete_record_is_not_replayed():
    events = await recorded()
    assert "no audit" in await cause(await recorded(pipeline(scripted(), audit=False)))
    assert "gaps" in await cause(events[:5] + events[6:])
    assert "still running" in await cause(events[:-1])
    recovered = events[5].model_copy(update={"kind": "turn_recovered"})
    assert "worker stopped" in await cause([*events[:5], recovered, *events[6:]])


async def test_a_turn_whose_data_was_lost_is_not_replayed():
    large = Tool("large", handler=lambda: "word " * 20_000, read_only=True)
    assert "s1 was too large" in await cause(await recorded(pipeline(scripted(("large", {})), [large])))
    blind = pipeline(scripted(), redactor=Redactor(detectors=[lambda text: 1 / 0]))
    assert "detector failed" in await cause(await recorded(blind))


async def test_a_cancelled_turn_is_not_replayed():
    chat = pipeline(scripted(composer=lambda _: asyncio.Event().wait()))
    correlation_id = await chat.submit("Hi", user="ada")
    await chat.cancel(correlation_id, user="ada")
    assert "cancelled" in await cause(await chat.audit(correlation_id))


async def test_what_only_the_pipeline_knows_needs_the_pipeline():
    own = pipeline(scripted(), [find], router=NeverTools())
    assert "own router" in await cause(events := await recorded(own))
    assert (await replay(events, pipeline=own)).same
    events = await recorded(pipeline(scripted(router=NO_TOOLS), [find], mode="full"))
    assert "schemas were not recorded" in await cause(events, llm=scripted(FIND, router=NEEDS_TOOLS))
    assert codes((await replay(events, llm=scripted(FIND), pipeline=present())).result) == ["not_run"]


@pytest.mark.heavy
async def test_the_local_model_shows_what_another_prompt_would_have_done(tmp_path):
    events = await recorded(pipeline(scripted(composer="Hello!")), "Hello")
    (tmp_path / "final_composer.j2").write_text("What is the capital of France? Answer with one word.")
    replayed = await replay(events, llm=LocalLLM(threads=1), prompts=tmp_path)
    assert places(replayed) == [("composer", "reply")]
    assert "Paris" in replayed.result.reply
    assert [each.phase for each in replayed.prompt_changes] == ["composer"]
