import json

import pytest

from tests.support.turns import codes, scripted
from toolaware import Agent, Tool, ToolAwarePipeline, User

GATE = {
    "allow": ["mail.latest"],
    "roles": {"staff": ["mail.*"]},
    "users": {"bob": ["mail.send"]},
    "grants": lambda user, agent, deps: deps[user.id],
    "confirm": ["mail.send"],
}
SET_UP = {
    "gate": GATE,
    "agents": [Agent("reader", tools=["*.latest"]), Agent("retired", active=False)],
    "deps_factory": lambda user: {"ada": [], "bob": [], "cy": ["*.send"]},
}


@pytest.mark.parametrize(
    ("user", "roles", "agent", "code", "reason"),
    [
        ("ada", [], None, 1, "nothing grants it"),
        ("ada", ["staff"], None, 0, "it matches 'mail.*' in the role 'staff'"),
        ("bob", [], None, 0, "it matches 'mail.send' in users"),
        ("cy", [], None, 0, "it matches '*.send' in grants"),
        ("dee", [], None, 1, "nothing grants it (tools_unavailable"),
        ("e\x1bve", ["staff"], None, 1, "an id is invalid"),
        ("bob", [], "reader", 1, "it is outside the agent's tools"),
        ("bob", [], "retired", 1, "the agent is unknown or inactive"),
    ],
)
def test_why_gives_the_rule_that_a_turn_follows(cli, host, user, roles, agent, code, reason):
    app = host.build(("mail.send", {"to": "x"}), **SET_UP)
    turn = app.run_sync("Send a letter", user=User(user, roles), agent=agent)
    assert (codes(turn) == ["awaiting_approval"]) == (code == 0)
    who = [
        "-p",
        "host",
        "-u",
        user,
        *(f"--role={role}" for role in roles),
        *[f"--agent={agent}"] * bool(agent),
    ]
    done = cli("tools", "why", "mail.send", *who)
    assert (done.exit_code, reason in done.stdout, "pauses" in done.stdout) == (code, True, code == 0)
    assert ("mail.send" in cli("tools", "list", *who).stdout) == (code == 0)


def test_why_knows_deny_the_switch_and_a_misspelt_name(cli, host):
    host.build(gate={"deny": ["*.send"]})
    assert (
        json.loads(cli("tools", "why", "mail.send", "-p", "host", "--json").stdout)["reason"]
        == "it matches deny"
    )
    assert (
        "no such tool is enabled.\nDid you mean mail.send?"
        in cli("tools", "why", "mail.snd", "-p", "host").stdout
    )
    host.build(enabled=False)
    assert "tools are off" in cli("tools", "why", "mail.send", "-p", "host").stdout


def test_search_sees_only_what_the_user_may_call(cli, host):
    host.build(**SET_UP)
    assert (
        json.loads(cli("tools", "search", "send a letter", "-p", "host", "--json").stdout)[0]["name"]
        == "mail.send"
    )
    done = cli("tools", "search", "letter", "-p", "host", "-u", "ada", "--json")
    assert (done.exit_code, done.stdout) == (1, "[]\n")


def test_a_description_stays_text(cli, host):
    host.build(tools=[Tool("odd", "[/b] \x1b[2J\nsecond line", handler=print)])
    assert "odd()\n  write  [/b] \\x1b[2J second line\n" in cli("tools", "list", "-p", "host").stdout


def test_a_pipelines_keywords_build_a_variant_with_the_same_tools_and_guards(host):
    app = host.build(**SET_UP | {"agents": iter(SET_UP["agents"])})
    variant = ToolAwarePipeline(
        **app.keywords | {"llm": scripted(("mail.latest", {}), ("mail.send", {"to": "x"}))}
    )
    assert codes(variant.run_sync("Hi", user="bob", agent="reader")) == [None, "denied"]


@pytest.mark.parametrize(
    ("declared", "trust", "untrusted", "said"),
    [
        ({}, [], True, "untrusted, since no fields are declared"),
        ({}, ["order"], False, "trusted, by the gate's trust"),
        ({"untrusted": []}, [], False, "trusted, by untrusted=[]"),
        (
            {"untrusted": ["note", "reviews.text"]},
            ["*"],
            ["note", "reviews.text"],
            "trusted, except note, reviews.text",
        ),
        ({"untrusted": ["note"], "verbatim": True}, [], True, "untrusted, since it is verbatim"),
    ],
)
def test_each_tool_says_what_is_trusted_in_its_output(cli, host, declared, trust, untrusted, said):
    host.build(tools=[Tool("order", handler=dict, **declared)], gate={"trust": trust})
    for command in (["list"], ["search", "order"], ["why", "order"]):
        assert cli("tools", *command, "-p", "host").stdout.endswith(f"Its output is {said}.\n")
    assert json.loads(cli("tools", "list", "-p", "host", "--json").stdout)[-1]["untrusted"] == untrusted
    assert json.loads(cli("tools", "why", "order", "-p", "host", "--json").stdout)["untrusted"] == untrusted
