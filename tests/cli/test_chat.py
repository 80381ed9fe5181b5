"""The chat, on scripted models."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mcp_servers import WIRE
from tests.support.turns import prompt, scripted
from tests.support.wire import Answer, Wire
from toolaware import tool
from toolaware.llm import LLMReply, ModelError

REPLY = [("mail.latest", {}), ("mail.send", {"to": "{{s1.from}}"})]


def test_it_remembers_earlier_turns_and_prints_each_id(cli, host):
    host.build(llm=scripted(composer=["Hello, Ada.", "Ada."]))
    done = cli("chat", "-p", "host", typed="I am Ada\r\n\nWho am I?\n/why\n")
    first, second = re.findall(r"^correlation_id: (\S{36})$", done.stdout, re.MULTILINE)
    assert (done.exit_code, first != second) == (0, True)
    assert "Hello, Ada." in prompt(host.llm, "router")
    assert re.search(f"turn +{second}.*message +Who am I", done.stdout, re.DOTALL)


def test_a_byte_order_mark_in_piped_input_is_no_message(cli, host):
    host.build(*REPLY)
    done = cli("chat", "-p", "host", typed="\r\nReply\r\ny\r\n".encode("utf-8-sig"))
    assert (done.stdout.count("correlation_id"), host.outbox) == (1, ["a stranger"])


@pytest.mark.parametrize(
    ("answer", "sent"),
    [
        *((f"{yes}\n", ["a stranger"]) for yes in ("y", "Yes, go ahead", "はい")),
        *((no, []) for no in ("no\n", "yes but\n", "\n", "")),
    ],
)
def test_a_write_runs_only_after_a_yes(cli, host, answer, sent):
    host.build(*REPLY)
    done = cli("chat", "-p", "host", "--store", "turns.db", typed=f"Reply to my mail\n{answer}")
    assert done.stdout.count("\nTo: a stranger\n") == 1
    assert host.outbox == sent
    assert f"status: {'completed' if sent else 'degraded'}" in done.stdout


def test_each_step_is_asked_apart_and_the_exchange_joins_the_history(cli, host):
    host.build(("mail.send", {"to": "ada"}), ("mail.send", {"to": "bob"}), gate={"confirm": ["*"]})
    cli("chat", "-p", "host", typed="Write to both\ny\nn\nAgain\n")
    assert host.outbox == ["ada"]
    assert "Write to both" in prompt(host.llm, "router")


def test_an_approval_shows_every_character_but_no_secret(cli, host):
    key = "sk-" + "proj-" + "a1B2" * 10
    host.mail["from"] = f"é\u202egro.live\x9b2J\x1b[2K\u200b\ufe0f\U000e0041\r\n[red] {key}"
    host.build(*REPLY)
    shown = cli("chat", "-p", "host", typed="Reply\n/edit\ny\n").stdout
    assert r"é\u202egro.live\u009b2J\u001b[2K\u200b\ufe0f\udb40\udc41" + "\n    [red] " in shown
    assert r'"to": "é\u202egro.live\u009b2J\u001b[2K\u200b\ufe0f\udb40\udc41\r\n[red] ' in shown
    assert key not in shown
    assert shown.replace("\n", "").isprintable()


def test_a_bad_edit_is_explained_and_asked_again_and_a_good_one_runs(cli, host):
    orders = []

    @tool(title="Place an order", preview=lambda args, ctx: f"{args['count']} lamps")
    def order(street: str, count: int) -> None:
        orders.append((street, count))

    host.build(("order", {"street": "Elm", "count": 1}), tools=[order], gate={"confirm": ["order"]})
    typed = "Order\n/edit count=many\nja\n/edit count = 2\n/edit street=14\nja\n"
    shown = cli("chat", "-p", "host", "--locale", "de", typed=typed).stdout
    assert orders == [("14", 2)]
    assert "1 lamps" in shown and "Place an order: Zustimmen?" in shown
    assert re.search("die Anfrage wartet daher weiter: .*count", shown)


@pytest.mark.parametrize(("answer", "requests"), [("/always", 1), ("y", 2)])
def test_always_stops_the_asking_for_the_rest_of_the_chat(cli, host, answer, requests):
    host.build(*REPLY)
    shown = cli("chat", "-p", "host", typed=f"Reply\n{answer}\nAgain\n").stdout
    assert (shown.count("Approve?"), len(host.outbox)) == (requests, 3 - requests)


def test_a_reply_carries_no_escape_or_markup_however_it_is_split(cli, host):
    class Spelling:
        """A scripted model that streams one character at a time."""

        async def generate(self, request):
            for character in "a \x1b[31m b \x9b2J \x07 \u202e [bold]c[/bold] [/x] :smile: d":
                yield character
            yield LLMReply()

    host.build(llm=Spelling(), enabled=False)
    shown = cli("chat", "-p", "host", typed="Hi\n").stdout
    assert r"a \x1b[31m b \x9b2J \x07 \u202e [bold]c[/bold] [/x] :smile: d" in shown


def test_with_json_each_turn_is_one_line_and_a_failure_sets_the_exit_code(cli, host):
    host.build(llm=scripted(("mail.latest", {}), composer=["Lunch.", ModelError("The key is wrong.")]))
    done = cli("chat", "-p", "host", "--json", typed="Any mail?\nAnd now?\n")
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["completed", "failed"]
    assert (done.exit_code, "The key is wrong." in done.stderr) == (1, True)


def test_the_servers_of_an_mcp_json_ask_before_each_write(cli, monkeypatch):
    servers = {"wire": {"command": WIRE[0], "args": WIRE[1:]}, "down": {"command": "./no-such-program"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    calls = [("wire.status", {}), ("wire.echo", {"owner": "ada"})]
    with Wire([Answer(calls=calls), "Echoed."]) as wire:
        monkeypatch.setenv("TOOL_AWARE_BASE_URL", wire.url)
        done = cli(
            "chat", "-p", "mcp.json", "-m", "compatible:scripted", "-s", "turns.db", typed="Echo status\ny\n"
        )
    assert re.findall(r"(\S+): Approve\?", done.stdout) == ["wire.echo"]
    assert "Echoed.\n\nstatus: completed" in done.stdout
    assert "server='down'" in done.stderr


HOST = """
import asyncio, pathlib
from tests.support.turns import pipeline as build, plan, scripted
from toolaware import tool

@tool(read_only=True)
async def slow():
    await asyncio.Event().wait()

def send(to: str):
    with open(pathlib.Path(__file__).with_name("sent"), "a") as sent:
        sent.write(to)

plans = [plan(("slow", {})), plan(("send", {"to": "bob"})), plan(("send", {"to": "ada"}))]
pipeline = build(scripted(selector=plans), [slow, send], gate={"confirm": ["send"]})
"""


@pytest.mark.heavy
def test_at_a_terminal_ctrl_c_cancels_a_turn_or_an_approval_and_the_chat_goes_on(cli, tmp_path):
    Path("slow.py").write_text(HOST)
    screen, device = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "toolaware",
        "chat",
        "-p",
        tmp_path / "slow.py",
        "-s",
        tmp_path / "turns.db",
    ]
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        **dict.fromkeys(("stdin", "stdout", "stderr"), device),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        os.close(device)
        try:
            for awaited, typed in [
                *(("> ", "Slow\n"), ("slow {}", None)),
                *(("> ", "Send\n"), ("[y/N]", None)),
                *(("> ", "Send\n"), ("[y/N]", "y\n"), ("> ", "\x04")),
            ]:
                shown = b""
                while awaited.encode() not in shown:
                    assert select.select([screen], [], [], 30)[0], (awaited, shown)
                    shown += os.read(screen, 4096)
                # Python notices a signal that comes just before a blocking read only after the read.
                while not subprocess.check_output(["ps", "-o", "stat=", str(process.pid)]).startswith(b"S"):
                    assert process.poll() is None
                os.write(screen, typed.encode()) if typed else process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(screen)
    turns = json.loads(cli("audit", "list", "-s", "turns.db", "--json").stdout)["turns"]
    assert [turn["status"] for turn in turns] == ["completed", "cancelled", "cancelled"]
    assert Path("sent").read_text() == "ada"
