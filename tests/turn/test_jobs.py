"""Whole jobs that an agent loop finishes, with default settings."""

import re
import subprocess

import pytest

from tests.support.chats import AGAIN, READ_RESULT, fillers, made, offered
from tests.support.turns import assert_replays, codes
from tests.tools.mcp.test_public_servers import program
from toolaware import ToolError
from toolaware.tools.mcp import MCPServer


@pytest.mark.heavy
async def test_a_typo_is_fixed_and_committed(chat_in_each_mode, tmp_path):
    def git(*args):
        return subprocess.check_output(["git", "-C", tmp_path, *args], text=True)

    readme, repo = tmp_path / "README.md", {"repo_path": str(tmp_path)}
    readme.write_text("Teh manual\n")
    git("init", "-q")
    git("config", "user.name", "Ada")
    git("config", "user.email", "ada@example.com")

    def fix(request):
        assert "Teh manual" in request.text
        calls = [
            ("files.edit_file", {"path": str(readme), "edits": [{"oldText": "Teh", "newText": "The"}]}),
            ("git.git_add", {**repo, "files": ["README.md"]}),
            ("git.git_commit", {**repo, "message": "Fix a typo"}),
        ]
        assert {name for name, _ in calls} <= set(offered(request))
        return calls

    files = [program("node_modules/.bin/mcp-server-filesystem"), str(tmp_path)]
    chat = chat_in_each_mode(
        [
            MCPServer("files", command=files, trust_annotations=True),
            MCPServer("git", command=[program("python/bin/mcp-server-git")]),
        ],
        timeout=240,
    )
    async with chat.pipeline:
        read = [("files.read_text_file", {"path": str(readme)}), AGAIN]
        turn = await chat.say("Fix the typo in the README and commit", read, fix)
        assert (len(turn.pending), readme.read_text()) == (3, "Teh manual\n")
        turn = await chat.approve(turn)
    assert turn.status == "completed"
    assert (git("show", "HEAD:README.md"), git("log", "--format=%s")) == ("The manual\n", "Fix a typo\n")


async def test_pending_orders_are_listed_page_by_page_and_each_is_cancelled(chat_in_each_mode):
    pages, cancelled = {1: {"ids": ["o1", "o2"], "next": 2}, 2: {"ids": ["o3"], "next": None}}, []
    tools = [
        made("shop.purchases", lambda page: pages[page], page="integer"),
        made("shop.cancel", lambda id: cancelled.append(id), read_only=False, id="string"),
    ]
    chat = chat_in_each_mode([*fillers(24), *tools])
    turn = await chat.say(
        "Cancel all my pending orders",
        [("shop.purchases", {"page": 1})],
        [("shop.purchases", {"page": 2})],
        lambda request: [("shop.cancel", {"id": id}) for id in re.findall(r'"(o\d)"', request.text)],
    )
    assert {tool.name for tool in tools} <= set(offered(chat.planners[0]))
    turn = await chat.approve(turn)
    assert (turn.status, cancelled) == ("completed", ["o1", "o2", "o3"])
    await assert_replays(chat.pipeline, turn)


async def test_a_follow_up_is_answered_from_a_result_two_turns_back(any_chat):
    chat = any_chat([made("switches", lambda: [{"kind": "linear", "price": 4711}]), made("time", lambda: 9)])
    await chat.say("Which switches are there?", [("switches", {})])
    await chat.say("What time is it?", [("time", {})])
    turn = await chat.say("And the price of the linear one?")
    assert (turn.status, turn.reply, turn.trace.steps) == ("completed", "Done.", [])
    assert all("4711" in call.text for call in chat.model.calls)
    await assert_replays(chat.pipeline, turn)


async def test_no_tool_stays_for_what_no_result_answers(any_chat):
    chat = any_chat([made("time", lambda: 9)], always_compose=True)
    assert (await chat.say("Book a flight", "NO_TOOL")).error.code == "no_tool"
    await chat.say("What time is it?", [("time", {})])
    turn = await chat.say("Book a flight", "NO_TOOL")
    assert (turn.error.code, "NO_TOOL" in turn.reply) == ("no_tool", False)


async def test_forty_tickets_are_all_shown(chat_in_each_mode):
    chat = chat_in_each_mode(
        [made("tickets", lambda: [{"id": f"T-{n}", "text": "a " * 150} for n in range(40)])]
    )
    await chat.say("Rank my tickets", [("tickets", {})])
    assert all(f'"T-{n}"' in chat.last for n in range(40))
    assert "recovery" not in chat.phases


async def test_the_end_of_a_log_is_shown_and_its_middle_can_be_searched(chat_in_each_mode):
    log = "compiling ok\n" * 900 + "warning: odd flag\n" + "linking ok\n" * 900 + "error: no symbol main"
    chat = chat_in_each_mode([made("log", lambda: log)], context_tokens=3000)
    turn = await chat.say(
        "Why did it fail?", [("log", {})], [(READ_RESULT, {"step": "s1", "find": "warning"})]
    )
    second = chat.planners[1]
    assert READ_RESULT in offered(second)
    assert "error: no symbol main" in second.text and "[cut: " in second.text
    assert "odd flag" not in second.text and "odd flag" in chat.last
    assert turn.status == "completed"
    await assert_replays(chat.pipeline, turn)


async def test_a_hint_in_an_error_is_followed_and_leaves_no_note(chat_in_each_mode):
    def item(id):
        if id != "kb-2":
            raise ToolError("Unknown item, did you mean kb-2?")
        return "A keyboard"

    chat = chat_in_each_mode([made("item", item, id="string")])
    turn = await chat.say("Show kb2", [("item", {"id": "kb2"})], [("item", {"id": "kb-2"})])
    assert "did you mean kb-2" in chat.planners[1].text
    assert (turn.status, turn.error, turn.reply, codes(turn)) == (
        "completed",
        None,
        "Done.",
        ["tool_error", None],
    )
    await assert_replays(chat.pipeline, turn)
