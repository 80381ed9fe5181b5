"""The evaluator, on scripted models."""

import json

import pytest

from toolaware import ConfigError, Settings, tool
from toolaware.errors import ModelError
from toolaware.testing import FakeLLM, compare, evaluate
from toolaware.testing.evaluation.report import Evaluation, Row

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": CITY}, {"name": "any"}]
YES = {"needs_tools": True}


def case(message="Weather in Oslo?", **more):
    expected = [{"name": "weather", "arguments": {"city": "Oslo"}}]
    return {"message": message, "tools": TOOLS, "expected": expected, **more}


def plan(*arguments, name="weather"):
    return {"plan_steps": [{"tool_id": name, "args": args} for args in arguments]}


def scripted(**scripts):
    return FakeLLM(**{"router": YES, "selector": plan({"city": "Oslo"}), **scripts})


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.mark.parametrize("mode", ["full", "fast"])
async def test_each_measure_counts_its_own_kind_of_mistake(results, mode, capfd):
    no = {"needs_tools": False}
    llm = FakeLLM(
        router=[YES, YES, YES, YES, no, no, YES],
        selector=[
            plan({"city": "Oslo"}),
            plan({"city": "Rome"}),
            plan({}, name="any"),
            plan({}),
            plan({}, name="any"),
        ],
        composer="Hello" if mode == "fast" else None,
    )
    cases = [case(id=n) for n in range(5)] + [case("Hi", expected=[]), case("Bye", expected=[])]
    run = await evaluate(cases, results, llm=llm, settings=Settings(mode=mode))
    shares = {name: estimate.value for name, estimate in run.accuracy.items()}
    assert shares == {"route": 5 / 7, "tool": 2 / 5, "arguments": 1 / 5, "no call": 1 / 2}
    assert "1 of 5, 20% (4% to 62%)" in str(run)
    assert all(row.input_tokens and row.output_tokens and not row.error for row in run.rows)
    assert len(llm.calls) == {"full": 12, "fast": 7}[mode]
    assert capfd.readouterr() == ("", "")


async def test_the_hosts_own_tools_are_offered_and_never_run(results):
    ran, llm = [], scripted()

    @tool(read_only=True)
    def weather(city: str):
        ran.append(city)

    messages = [
        ("system", "Be terse."),
        ("user", "I am in Oslo"),
        ("assistant", "Nice"),
        ("user", "Weather?"),
    ]
    row = {"messages": [{"role": r, "content": c} for r, c in messages], "expected": case()["expected"]}
    run = await evaluate([row], results, llm=llm, tools=[weather])
    assert (run.rows[0].right["arguments"], ran) == (True, [])
    assert "Be terse." in llm.calls[-1].system
    assert "I am in Oslo" in llm.calls[-1].text


@pytest.mark.parametrize(
    ("expected", "given", "right"),
    [
        ([{"arguments": {"a": [1, 2]}}], [{"a": [1.0, 2]}], True),
        ([{"arguments": {"a": [1, 2]}}], [{"a": 1}], False),
        ([{"arguments": {"a": "New York"}}], [{"a": "new york"}], False),
        ([{"arguments": {"a": ""}}], [{}], False),
        ([{"arguments": {"a": 1}}], [{"a": True}], False),
        ([{"arguments": {"a": 1}}], [{"a": 1, "b": 2}], False),
        ([{"arguments": {"a": 1}}], [{"a": 1}, {"a": 1}], False),
        ([{"arguments": {"a": 1}, "accepted": {"b": [2, 3]}}], [{"a": 1, "b": 3}], True),
        ([{"accepted": {"a": ["New York, NY"], "b": ["", 1]}}], [{"a": "new york ny"}], True),
        ([{"accepted": {"a": [1]}}], [{}], False),
        ([{"accepted": {"a": [{"b": [1, 2], "c": [""]}]}}], [{"a": {"b": 2}}], True),
        ([{"accepted": {"a": [1, 2]}}, {"accepted": {"a": [1]}}], [{"a": 1}, {"a": 2}], True),
        ([{"accepted": {"a": [1]}}, {"accepted": {"a": [1]}}], [{"a": 1}, {"a": 2}], False),
    ],
)
async def test_arguments_are_judged_plainly_or_against_accepted_values(results, expected, given, right):
    cases = [case(expected=[{"name": "any", **call} for call in expected])]
    run = await evaluate(cases, results, llm=scripted(selector=plan(*given, name="any")))
    assert run.rows[0].right["arguments"] is right


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not one JSON object"),
        ("[]", "either"),
        ("[" * 100_000, "recursion"),
        (case("First"), "earlier case"),
        (case(" "), "empty"),
        (case(5), "content"),
        (case(expected=None), "expected"),
        (case(tools=None), 'no "tools"'),
        (case(expected=[{"name": "wether"}]), "not among"),
        (case(expected=[{"name": "weather", "args": {}}]), "expected.0.args"),
        (case(expected=[{"name": "weather", "arguments": {"city": ["Oslo"]}}]), 'go in "accepted"'),
        ({"messages": [{"role": "assistant", "content": "Hi"}], "expected": []}, "the user's"),
        ({"messages": [{"role": "user"}], "expected": []}, "content"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_malformed_case_is_reported_by_line_before_any_call(tmp_path, results, line, message):
    text = f"\ufeff{json.dumps(case('First'))}\r\n\r\n{line if isinstance(line, str) else json.dumps(line)}"
    (path := tmp_path / "cases.jsonl").write_bytes(text.encode())
    with pytest.raises(ConfigError, match=f"cases.jsonl:\nline 3: .*{message}"):
        await evaluate(path, results, llm=FakeLLM())


async def test_a_run_resumes_after_a_cut_line_and_repeats_a_changed_case(results, capfd):
    await evaluate([case("A"), case("B"), case("C")], results, llm=scripted())
    results.write_bytes(results.read_bytes()[:-20])
    cases, llm = [case("A"), case("B", expected=[]), case("C")], scripted()
    run = await evaluate(cases, results, llm=llm, progress=True)
    assert [call.user_message for call in llm.calls] == ["B", "C"]
    assert capfd.readouterr().err.endswith("#] 3/3\n")
    assert await evaluate(cases, results, llm=FakeLLM()) == run


async def test_an_outage_is_not_a_right_answer_and_is_tried_again(results):
    cases = [case(expected=[])]
    [row] = (await evaluate(cases, results, llm=FakeLLM(router=ModelError("down")))).rows
    assert (row.error, row.right) == ("model_error", {"route": False, "no call": False})
    [row] = (await evaluate(cases, results, llm=FakeLLM(router={"needs_tools": False}, composer="Hi"))).rows
    assert (row.error, row.right) == (None, {"route": True, "no call": True})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model", {"llm": FakeLLM(model="other")}),
        ("prompts", {"prompts": {"tool_candidates": "Plan {{ user_message }}"}}),
        ("settings", {"settings": Settings(mode="full")}),
    ],
)
async def test_results_of_another_configuration_are_refused(results, name, change):
    await evaluate([case()], results, llm=scripted())
    with pytest.raises(ConfigError, match=f"differs in: {name}"):
        await evaluate([case()], results, **{"llm": scripted(), **change})


async def test_a_file_that_holds_no_results_is_left_alone(results):
    results.write_text(text := json.dumps(case()))
    with pytest.raises(ConfigError, match="line 1 is not a result"):
        await evaluate(results, results, llm=scripted())
    assert results.read_text() == text


def run_of(marks, first=0):
    rest = {"routed": True, "calls": [], "input_tokens": 0, "output_tokens": 0}
    return Evaluation([Row(case=str(n), right={"tool": mark}, **rest) for n, mark in enumerate(marks, first)])


def test_two_runs_are_compared_in_pairs_on_the_cases_that_they_share():
    before, after = run_of([1] * 36 + [0] * 12 + [1] * 2), run_of([0] + [1] * 48 + [0] * 2, first=-1)
    comparison = compare(before, after)
    assert comparison.difference["tool"] == pytest.approx((0.2, 0.0569, 0.3404), abs=1e-4)
    assert comparison.after.accuracy["tool"] == pytest.approx((0.96, 0.8654, 0.9890), abs=1e-4)
    assert "+20% (+6% to +34%)" in str(comparison)
    with pytest.raises(ConfigError, match="share no case"):
        compare(before, run_of([1], first=99))
