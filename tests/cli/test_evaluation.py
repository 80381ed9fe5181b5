"""`eval`, on scripted models."""

import json
from pathlib import Path

import pytest

from tests.support.turns import scripted
from toolaware.llm import ModelError


@pytest.fixture
def evaluate(cli):
    cases = [
        {"message": f"Mail {n}", "expected": [{"name": "mail.send", "arguments": {"to": "ada"}}]}
        for n in range(12)
    ]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return lambda *options: cli("eval", "cases.jsonl", *options, "-p", "host")


def test_it_scores_a_pipeline_and_fails_when_it_is_clearly_worse(evaluate, host):
    host.build(("mail.send", {"to": "ada"}), gate={"allow": [], "roles": {"staff": ["*"]}})
    done = evaluate("old.jsonl", "--json")
    assert (done.exit_code, json.loads(done.stdout)["accuracy"]["arguments"]["value"]) == (0, 1)

    host.build(("mail.send", {"to": "bob"}))
    done = evaluate("new.jsonl", "--against", "old.jsonl")
    assert (done.exit_code, host.outbox) == (1, [])
    assert "arguments      100% to 0%: -100%" in done.stdout
    assert "Mail 0 (arguments)" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert evaluate("new.jsonl", "--against", "new.jsonl").exit_code == 0


@pytest.mark.parametrize("earlier", ["gone.jsonl", "cases.jsonl", "empty.jsonl"])
def test_a_bad_earlier_file_is_named_before_any_model_call(evaluate, host, earlier):
    Path("empty.jsonl").touch()
    host.build()
    done = evaluate("new.jsonl", "--against", earlier)
    assert (done.exit_code, earlier in done.stderr, host.llm.calls) == (2, True, [])


def test_a_model_that_is_down_is_not_passed_off_as_a_score(evaluate, host):
    host.build(llm=scripted(router=ModelError("The key is wrong.")))
    assert evaluate("new.jsonl").exit_code == 4
