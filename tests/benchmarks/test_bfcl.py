"""The leaderboard benchmark, on made-up rows and a scripted model."""

import json
from collections import Counter

import pytest

from benchmarks import bfcl
from toolaware.llm.port import LLMReply, ToolCall

CALL = '{"name": "f", "arguments": {"a": 1}}'


@pytest.fixture
def data(tmp_path):
    rows = [
        {
            "id": f"{category}_{n}",
            "category": category,
            "messages": [{"role": "user", "content": "Do it"}],
            "tools": [{"name": "f", "description": "", "parameters": {}}],
            "expected": [{"name": "f", "arguments": {"a": [1, 2]}}] if category == "simple" else [],
        }
        for category, size in (("simple", 200), ("irrelevance", 100))
        for n in range(size)
    ]
    (tmp_path / "bfcl_calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "README.md").write_text('system_prompt = Template("""Use {{ tools }}""")')
    return tmp_path


def test_the_sample_is_fixed_stratified_and_apart_from_the_tuning_rows(data):
    sample = bfcl.sample(data)
    assert Counter(row["category"] for row in sample) == {"simple": 100, "irrelevance": 50}
    assert not {row["id"] for row in sample} & {row["id"] for row in bfcl.sample(data, tuning=150)}
    path = data / "bfcl_calls.jsonl"
    path.write_text("\n".join(reversed(path.read_text().splitlines())))
    assert bfcl.sample(data) == sample


def test_the_short_rows_are_the_first_of_the_sample_that_are_short(data):
    rows = bfcl.sample(data)
    rows[1]["tools"][0]["description"] = "x" * bfcl.SHORT_CHARS
    assert bfcl.short(rows, 3) == [rows[0], rows[2], rows[3]]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
        (f"Sure: ```json\n{CALL}\n```", 1),
        (f'<tool_call>[{CALL}, {{"name": "g", "argu', 1),
        ("{'name': 'f', 'parameters': {'a': 1},}", 1),
        (json.dumps({"function": {"name": "f", "arguments": '{"a": 1}'}}), 1),
        ("<tool_call>[]</tool_call>", 0),
        ("No tool {fits}.", 0),
    ],
)
def test_the_baseline_is_parsed_generously(text, count):
    assert [(call.name, call.arguments) for call in bfcl.parse(text)] == [("f", {"a": 1})] * count


async def test_the_three_runs_score_the_same_calls_alike_and_resume(data, capsys):
    class Scripted:
        model, requests = str(data), []

        async def generate(self, request):
            self.requests.append(request)
            text = '{"needs_tools": true}' if request.schema else "" if request.tools else CALL
            yield LLMReply(text, (ToolCall("f", {"a": 1}),) if request.tools else ())

    for _ in range(2):
        runs = await bfcl.measure(Scripted(), bfcl.sample(data, tuning=3), data / "out")
        for run in runs.values():
            assert (run.accuracy["arguments"].value, run.accuracy["no call"].value) == (1, 0)
        assert len(Scripted.requests) == 3 * (1 + 2 + 1)
    assert Scripted.requests[0].system.startswith('Use [{"type": "function"')
    assert capsys.readouterr().out.count("2 of 2, 100% (34% to 100%)") == 2 * 2 * (3 + 4)
