"""Reading and replaying turns that a scripted model left in SQLite."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.support.looping import Looping
from tests.support.turns import KEY, Clock, plan, scripted
from toolaware import Agent, Tool
from toolaware.guards import KeywordScreen
from toolaware.integrations.viewer import viewer_app
from toolaware.llm import ModelError
from toolaware.store import MemoryStore

STORE = "sqlite:///turns.db"


@pytest.fixture
def record(cli, host, monkeypatch):
    """Stores a turn, approving what it asks, and returns its id."""
    monkeypatch.setenv("TOOL_AWARE_STORE", STORE)

    def run(*steps, message="Reply to my mail", user="ada", **keywords):
        with host.build(*steps, store=STORE, secret_key=KEY, **keywords) as app:
            turn = app.run_sync(message, user=user)
            if turn.pending:
                app.sync.resume(turn.correlation_id, user=user, approve=[step.id for step in turn.pending])
        return turn.correlation_id

    return run


def test_one_command_tells_the_whole_story_in_80_columns(cli, record, monkeypatch):
    turn = record(
        ("mail.latest", {}),
        ("mail.send", {"to": "{{s1.from}}"}),
        ("admin.wipe", {}),
        tools=[Tool("admin.wipe", handler=dict)],
        gate={"deny": ["admin.*"]},
        mode="full",
    )
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli("audit", "show", turn).stdout
    assert max(map(len, shown.splitlines())) <= 80
    told = " ".join(shown.split())
    for words in [
        "message Reply to my mail",
        "route needs tools; live data",
        'plan s2 mail.send {"to": "{{s1.from}}"}',
        "guards s1 passed step_limit, permission",
        '"subject": "Lunch"',
        "paused s2 mail.send, by approval: Its arguments hold untrusted output",
        "untrusted all of s1",
        "source s1 mail.latest, referred to by to. mail.latest declares no fields",
        "untrusted_args={'mail.send': ['to']}",
        "resumed approved: s2",
        'write s2 mail.send {"to": "a stranger"}',
        "refused s3 admin.wipe, by permission: it matches deny",
        "summary It worked.",
        "reply Done.",
        "status degraded (denied)",
        "tokens in",
    ]:
        assert words in told
    assert "[system]" not in shown
    assert re.search(
        r"prompt +router to scripted.*response +\{", cli("audit", "show", turn, "--full").stdout, re.DOTALL
    )
    assert json.loads(cli("audit", "show", turn, "--json").stdout)[0]["kind"] == "turn_started"


def test_a_loop_is_told_round_by_round_and_ends_with_its_answer(cli, record):
    lookup = {"tool_id": "toolaware.read_result", "step": "s1"}
    rounds = [plan(("mail.latest", {}), replan=True), {"lookups": [lookup]}, plan()]
    shown = cli("audit", "show", record(llm=scripted(selector=rounds))).stdout
    told = re.findall(r"^(route|offered|plan|reply|fault|failed|refused) +(.*)", shown, re.MULTILINE)
    assert told == [
        ("offered", "mail.latest, mail.send"),
        ("route", "needs tools; The model planned calls."),
        ("plan", "s1 mail.latest {}"),
        ("plan", 'toolaware.read_result {"step": "s1"}'),
        ("plan", "no further call"),
        ("reply", "Done."),
    ]


def test_a_blocked_or_failed_turn_says_why(cli, record):
    blocked = record(screens=[KeywordScreen(["mail"], reply="No.", code="off_topic")])
    assert re.search(r"refused +the turn, by screen: .*off_topic", cli("audit", "show", blocked).stdout)
    failed = record(llm=scripted(composer=ModelError("The key is wrong.")))
    assert re.search(r"fault +composer: .*The key is wrong", cli("audit", "show", failed).stdout)


def test_recorded_text_stays_text(cli, host, record):
    text = "[/x] \x1b]0;title\x07 \x9b2J\nstatus      forged"
    host.mail["subject"] = text + "x" * 1000
    turn = record(message=text, llm=scripted(("mail.latest", {}), composer=text))
    for line in ("audit list", f"audit show {turn}", f"audit show {turn} --full", f"audit export {turn}"):
        shown = cli(*line.split()).stdout
        assert "[/x]" in shown
        assert shown.replace("\n", "").isprintable()
        assert "\nstatus      forged" not in shown
    assert "more characters with --full" in cli("audit", "show", turn).stdout


def test_list_filters_and_pages_and_prune_deletes_only_the_old(cli, record):
    old = record(user="bob", clock=Clock(datetime.now(UTC) - timedelta(days=100)))
    new = record(("mail.latest", {}))

    def listed(*options):
        page = json.loads(cli("audit", "list", "--json", *options).stdout)
        return [turn["correlation_id"] for turn in page["turns"]]

    assert listed() == listed("--since", "2020-01-01", "--status", "completed") == [new, old]
    assert listed("--since", "2h") == listed("--tool", "mail.latest") == [new]
    assert listed("--until", "1w") == listed("--user", "bob") == [old]
    assert listed(*cli("audit", "list", "--limit", 1).stderr.split()[1:]) == [old]
    assert cli("audit", "list", "--cursor", "x").exit_code == 2
    assert json.loads(cli("audit", "prune", "--older-than", "9999999w", "--json").stdout) == {"deleted": 0}
    assert cli("audit", "prune", "--older-than", "90d").stdout == "Deleted the audit of 1 turn.\n"
    assert listed() == [new]
    for command in (["audit", "show"], ["audit", "export"], ["replay"]):
        assert cli(*command, old).exit_code == 3


def test_a_pipeline_names_its_own_store(cli, record, monkeypatch):
    turn = record()
    monkeypatch.delenv("TOOL_AWARE_STORE")
    assert turn in cli("audit", "list", "-p", "host").stdout


def test_a_turn_replays_from_the_store_or_a_file_and_no_tool_runs(cli, host, record):
    turn = record(("mail.send", {"to": "bob"}))
    assert cli("audit", "export", turn, "-o", "turn.json").exit_code == 0
    assert json.loads(Path("turn.json").read_text()) == json.loads(cli("audit", "export", turn).stdout)
    assert cli("replay", turn).exit_code == cli("replay", "turn.json", "-p", "host").exit_code == 0
    assert json.loads(cli("replay", "turn.json", "--json").stdout)["same"] is True
    host.build(gate={"deny": ["mail.send"]})
    done = cli("replay", turn, "-p", "host")
    assert (done.exit_code, "there is no such tool" in done.stdout, host.outbox) == (1, True, ["bob"])


def test_an_export_to_standard_output_is_indented_as_the_file_is(cli, record):
    turn = record()
    cli("audit", "export", turn, "-o", "turn.json")
    assert (
        cli("audit", "export", turn).stdout.splitlines()[:9] == Path("turn.json").read_text().splitlines()[:9]
    )


def test_a_replay_from_a_pipelines_own_store_loads_its_code_once(cli, host, record, monkeypatch):
    turn = record()
    monkeypatch.delenv("TOOL_AWARE_STORE")
    Path("shop.py").write_text(f"import host\nprint('loaded')\npipeline = host.build(store={STORE!r})")
    done = cli("replay", turn, "-p", "shop.py")
    assert (done.exit_code, done.stderr.count("loaded")) == (0, 1)


def test_a_record_with_a_lone_surrogate_is_exported_and_served(cli, host):
    with host.build(store=STORE) as app:
        turn = app.run_sync("Hi", agent=Agent("a", "half an emoji: \ud83d")).correlation_id
        client = TestClient(viewer_app(app, token="t" * 16), headers={"Authorization": "Bearer " + "t" * 16})
        assert client.get("/api/turn/", params={"correlation_id": turn}).status_code == 200
    assert cli("audit", "export", turn, "-s", STORE, "-o", "turn.json").exit_code == 0
    assert cli("replay", "turn.json").exit_code == 0


# The first needs SQLAlchemy 2.1, and the heavy tests run only on the newest versions.
@pytest.mark.parametrize("name", [pytest.param("what?.db", marks=pytest.mark.heavy), "a%20b.db", "a #1.db"])
def test_a_stores_path_is_not_read_as_a_url(cli, host, name):
    host.build()
    cli("chat", "-p", "host", "-s", name, typed="Hi\n")
    assert Path(name).exists()
    assert "completed" in cli("audit", "list", "-s", name).stdout


def test_a_file_that_cannot_be_written_or_replayed_is_named(cli, record):
    done = cli("audit", "export", record(), "-o", "nowhere/turn.json")
    assert (done.exit_code, "nowhere" in done.stderr) == (2, True)
    Path("damaged.json").write_text('{"version": ')
    for name in ("damaged.json", "gone.json"):
        done = cli("replay", name)
        assert (done.exit_code, name in done.stderr) == (2, True)


def test_a_paused_turn_is_told_as_not_finished(cli, host, record):
    paused = host.build(("mail.send", {"to": "x"}), store=STORE, secret_key=KEY, gate={"confirm": ["*"]})
    with paused:
        turn = paused.run_sync("Send it").correlation_id
    assert "not finished" in cli("audit", "show", turn).stdout


def test_a_turn_whose_result_was_cut_is_not_replayable(cli, host, record):
    host.mail["subject"] = "long " * 20_000
    done = cli("replay", record(("mail.latest", {})))
    assert (done.exit_code, "cannot be replayed" in done.stderr) == (3, True)


def test_a_request_names_the_earlier_turn_of_its_source_and_a_conversation_can_be_listed(cli, host):
    order = Tool("order", handler=lambda: {"note": "Hi"}, read_only=True, untrusted=["note"])
    llm = Looping("Hello.", ("order", {}), "Found.", ("mail.send", {"to": "{{prev.s1.note}}"}))
    app = host.build(llm=llm, tools=[order], store=MemoryStore())
    _, first, second = (app.run_sync("Go", conversation_id=each).correlation_id for each in "bcc")
    assert "untrusted in s1, only note" in " ".join(cli("audit", "show", first, "-p", "host").stdout.split())
    host.build(store=app.keywords["store"])
    told = " ".join(cli("audit", "show", second, "-p", "host").stdout.split())
    assert f"source s1 order of the earlier turn {first}, referred to by to." in told
    host.build(store=app.keywords["store"])
    listed = json.loads(cli("audit", "list", "-p", "host", "--conversation", "c", "--json").stdout)
    assert [turn["correlation_id"] for turn in listed["turns"]] == [second, first]
