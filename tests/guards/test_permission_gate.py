import asyncio
import sqlite3

import pytest

from tests.support.turns import codes, pipeline, plan, scripted
from toolaware import Agent, ConfigError, Tool, ToolAwarePipeline, User
from toolaware.guards import PermissionGate

NAMES = ["calendar.list", "mail.send", "admin.wipe"]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    return [Tool(name, f"Does {name}.", handler=lambda name=name, **args: ran.append(name)) for name in NAMES]


async def test_a_denied_tool_never_runs_is_never_shown_and_looks_unknown(tools, ran):
    async def attempt(name):
        llm = scripted((name, {}))
        turn = await pipeline(llm, tools, gate={"allow": ["calendar.*"]}).run("Send mail")
        assert "Does mail.send" not in "".join(call.text for call in llm.calls)
        return turn.status, codes(turn), turn.trace.steps[0].error, turn.reply.replace(name, "")

    denied = await attempt("mail.send")
    assert denied[:2] == ("degraded", ["denied"])
    assert denied == await attempt("mail.nothing")
    assert ran == []


@pytest.mark.parametrize(
    ("gate", "who", "expected"),
    [
        ({"allow": "mail.*"}, {}, ["mail.send"]),
        ({"allow": ["MAIL.*", "mail", "calendar_list"]}, {}, []),
        ({"allow": ["*"], "deny": ["admin.*"]}, {}, NAMES[:2]),
        ({"users": {7: ["mail.*"]}}, {"user": 7}, ["mail.send"]),
        ({"users": {"ada": ["mail.*"]}}, {"user": "bob"}, []),
        ({"roles": {"ops": ["admin.*"]}, "allow": ["mail.*"]}, {"user": User("a", ["ops"])}, NAMES[1:]),
        ({"roles": {"o": ["*"]}}, {"user": User("a", "ops")}, []),
        ({"roles": {"ops": ["*"]}, "deny": ["*"]}, {"user": User("a", ["ops"])}, []),
        ({"allow": ["mail.*"]}, {"agent": Agent("a", tools=["*"])}, ["mail.send"]),
        ({"allow": ["*"]}, {"agent": Agent("a", tools=[])}, []),
        ({"allow": ["*"]}, {"agent": Agent("a", tools=[Tool("mail.send", handler=print)])}, ["mail.send"]),
        ({"allow": ["*"], "agents": {"a": ["mail.*"]}}, {"agent": "a"}, ["mail.send"]),
        ({"allow": ["*"], "agents": {"a": ["mail.*"]}}, {"agent": "b"}, []),
        ({"allow": ["*"], "agents": {"a": ["mail.*"]}}, {}, []),
    ],
)
async def test_who_may_call_what(gate, who, expected, tools, ran):
    for name in NAMES:
        chat = ToolAwarePipeline(llm=scripted((name, {})), tools=tools, permissions=PermissionGate(**gate))
        await chat.run("Go", **who)
    assert ran == expected == [tool.name for tool in await chat.tools_for(**who)]


async def test_the_deployment_and_the_registry_can_switch_tools_off(tools, monkeypatch):
    monkeypatch.setenv("TOOL_AWARE_ENABLED_TOOLS", "calendar.*,mail.*")
    chat = pipeline(scripted(), tools)
    chat.registry.disable("mail.send")
    assert [tool.name for tool in await chat.tools_for()] == ["calendar.list"]


async def test_asking_what_is_allowed_loads_deps_as_a_turn_does(tools):
    async def never(user):
        await asyncio.Event().wait()

    def misconfigured(user):
        raise ConfigError("VAULT_URL is not set.")

    hung = pipeline(scripted(), tools, deps_factory=never, timeout=0.05)
    assert "deps_failed" in (await hung.permission("mail.send")).reason
    with pytest.raises(ConfigError, match="VAULT_URL"):
        await pipeline(scripted(), tools, deps_factory=misconfigured).tools_for()


async def test_a_tool_disabled_while_the_turn_plans_does_not_run(tools, ran):
    chat = pipeline(
        scripted(selector=lambda call: chat.registry.disable("mail.send") or plan(("mail.send", {}))), tools
    )
    assert (codes(await chat.run("Go")), ran) == (["denied"], [])


@pytest.mark.parametrize("is_async", [False, True])
async def test_permissions_come_from_a_database_once_a_turn(is_async, tools, ran):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.executescript("create table grants (user, tool); insert into grants values ('ada', 'mail.*')")
    asked = []

    def grants(user, agent, deps):
        asked.append(user.id)
        return (tool for (tool,) in deps.execute("select tool from grants where user = ?", [user.id]))

    async def async_grants(*arguments):
        return list(grants(*arguments))

    gate = {"allow": ["calendar.*"], "grants": async_grants if is_async else grants}
    chat = pipeline(scripted(("mail.send", {}), ("mail.send", {})), tools, gate)
    assert codes(await chat.run("Go", user="ada", deps=database)) == [None, None]
    database.execute("delete from grants")
    assert codes(await chat.run("Go", user="ada", deps=database)) == ["denied", "denied"]
    assert (asked, len(ran)) == (["ada", "ada"], 2)
    database.close()


async def test_grants_that_crash_grant_nothing_and_the_turn_says_so(tools, ran):
    turn = await pipeline(scripted(("mail.send", {})), tools, {"allow": [], "grants": lambda *a: 1 / 0}).run(
        "Go"
    )
    assert (turn.status, turn.error.code, ran) == ("degraded", "tools_unavailable", [])


async def refuses_later(*arguments):
    await asyncio.sleep(0)
    return False


@pytest.mark.parametrize(
    "check", [lambda *a: False, lambda *a: None, lambda *a: "too much", lambda *a: 1 / 0, refuses_later]
)
async def test_a_check_refuses_unless_it_says_yes(check, tools, ran):
    turn = await pipeline(scripted(("mail.send", {})), tools, {"check": check}).run("Go")
    assert (codes(turn), ran) == (["denied"], [])


async def test_a_check_sees_filled_arguments_and_can_neither_change_them_nor_grant(tools):
    seen = []

    def check(user, agent, tool, args):
        seen.append((user.id, tool.name, args.pop("n", None)))
        return True

    echo = Tool("echo", handler=lambda n: n, read_only=True)
    llm = scripted(("echo", {"n": 5}), ("echo", {"n": "{{s1}}"}), ("admin.wipe", {}))
    turn = await pipeline(llm, [echo, *tools], {"check": check, "deny": ["admin.*"]}).run("Go", user="ada")
    assert seen == [("ada", "echo", 5)] * 2
    assert [step.result for step in turn.trace.steps] == [5, 5, None]


def test_a_gate_with_no_source_of_grants_is_an_error():
    with pytest.raises(ConfigError, match="allow="):
        PermissionGate(deny=["admin.*"], agents={"a": ["*"]})


async def test_the_hosts_own_user_object_is_not_taken_for_an_id():
    with pytest.raises(ConfigError, match="Pass its id"):
        await pipeline(scripted()).run("Hi", user=object())
