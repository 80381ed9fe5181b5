import json

import pytest
from ag_ui import core as ag
from langchain_core import messages as lc
from langchain_core.load import dumpd

from toolaware import Message
from toolaware.dto import Attachment
from toolaware.dto.transcript import Item, Reasoning
from toolaware.history import read_history

ARGS = {"q": "desk"}
TEXT = json.dumps(ARGS)


def user(*blocks, key="content"):
    return {"role": "user", key: list(blocks)}


def assistant(*blocks, key="content", **fields):
    return {"role": "assistant", key: list(blocks), **fields}


def called(*calls, content=None):
    listed = [{"id": id, "function": {"name": name, "arguments": args}} for id, name, args in calls]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def gave(id, content="out", **fields):
    return {"role": "tool", "tool_call_id": id, "content": content, **fields}


def steps(history):
    """Each message's content, with its call's name, arguments and outcome if it has one."""
    return [
        (m.content, m.transcript[0].name, m.transcript[0].arguments, m.transcript[1].status)
        if m.transcript
        else m.content
        for m in read_history(history)
    ]


def langchain(failed):
    streamed = {"type": "tool_use", "id": "c", "name": "find", "input": {}, "partial_json": TEXT}
    return [
        lc.AIMessage([streamed], tool_calls=[{"name": "find", "args": ARGS, "id": "c"}]),
        lc.ToolMessage("out", tool_call_id="c", status="error" if failed else "success"),
    ]


def vercel_ui(failed):
    end = (
        {"state": "output-error", "errorText": "out"}
        if failed
        else {"state": "output-available", "output": "out"}
    )
    return [assistant({"type": "tool-find", "toolCallId": "c", "input": ARGS, **end}, key="parts")]


def vercel_model(failed):
    output = {"type": "error-text" if failed else "text", "value": "out"}
    return [
        assistant({"type": "tool-call", "toolCallId": "c", "toolName": "find", "input": ARGS}),
        {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "c", "output": output}]},
    ]


def pydantic_ai(failed):
    call = {"tool_name": "find", "tool_call_id": "c"}
    return [
        {"kind": "response", "parts": [{"part_kind": "tool-call", "args": TEXT, **call}]},
        {
            "kind": "request",
            "parts": [{"part_kind": "retry-prompt" if failed else "tool-return", "content": "out", **call}],
        },
    ]


FLAGGED = {
    "responses mcp": lambda failed: [
        {
            "type": "mcp_call",
            "id": "c",
            "name": "find",
            "arguments": TEXT,
            "error" if failed else "output": "out",
        }
    ],
    "anthropic": lambda failed: [
        assistant(
            {"type": "thinking", "thinking": "hm"},
            {"type": "tool_use", "id": "c", "name": "find", "input": ARGS},
        ),
        user({"type": "tool_result", "tool_use_id": "c", "content": "out", "is_error": failed}),
    ],
    "bedrock": lambda failed: [
        assistant({"toolUse": {"toolUseId": "c", "name": "find", "input": ARGS}}),
        user(
            {
                "toolResult": {
                    "toolUseId": "c",
                    "content": [{"text": "out"}],
                    "status": "error" if failed else "success",
                }
            }
        ),
    ],
    "gemini": lambda failed: [
        {"role": "model", "parts": [{"functionCall": {"id": "c", "name": "find", "args": ARGS}}]},
        user(
            {
                "functionResponse": {
                    "id": "c",
                    "name": "find",
                    "response": {"error" if failed else "result": "out"},
                }
            },
            key="parts",
        ),
    ],
    "langchain": langchain,
    "langchain dicts": lambda failed: lc.messages_to_dict(langchain(failed)),
    "langchain serialised": lambda failed: dumpd(langchain(failed)),
    "pydantic-ai": pydantic_ai,
    "vercel ui": vercel_ui,
    "vercel model": vercel_model,
    "ag-ui": lambda failed: [
        ag.AssistantMessage(
            id="1", tool_calls=[ag.ToolCall(id="c", function=ag.FunctionCall(name="find", arguments=TEXT))]
        ),
        ag.ToolMessage(
            id="2", tool_call_id="c", content="" if failed else "out", error="out" if failed else None
        ),
    ],
}
INVOCATION = {"state": "result", "toolCallId": "c", "toolName": "find", "args": ARGS, "result": "out"}
UNFLAGGED = {
    "chat completions": [called(("c", "find", TEXT)), gave("c")],
    "responses": [
        {"type": "function_call", "id": "fc", "call_id": "c", "name": "find", "arguments": TEXT},
        {"type": "function_call_output", "id": "fo", "call_id": "c", "output": "out"},
    ],
    "responses custom": [
        {"type": "custom_tool_call", "call_id": "c", "name": "find", "input": TEXT},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "out"},
    ],
    "vercel 4": [
        assistant(
            {"type": "tool-invocation", "toolInvocation": INVOCATION},
            key="parts",
            toolInvocations=[INVOCATION],
        )
    ],
    "llamaindex": [
        {"role": "assistant", "blocks": [], "additional_kwargs": called(("c", "find", TEXT))},
        {"role": "tool", "content": "out", "additional_kwargs": {"tool_call_id": "c"}},
    ],
}
CASES = [pytest.param(history, "success", id=name) for name, history in UNFLAGGED.items()] + [
    pytest.param(make(status == "tool_error"), status, id=f"{name} {status}")
    for name, make in FLAGGED.items()
    for status in ("success", "tool_error")
]


@pytest.mark.parametrize(("history", "status"), CASES)
def test_each_librarys_output_keeps_its_call(history, status):
    [message] = read_history(history)
    assert (message.role, message.untrusted, "out" in message.content) == ("tool", True, True)
    assert message.transcript == [
        Item(kind="call", call_id="c", name="find", arguments=ARGS),
        Item(kind="result", call_id="c", name="find", status=status),
    ]
    assert read_history([message.model_dump(mode="json")])[0].transcript == message.transcript


@pytest.mark.parametrize(
    "item",
    [
        called(("c", "find", TEXT)),
        UNFLAGGED["responses"][0],
        *(
            FLAGGED[name](False)[0]
            for name in ("anthropic", "bedrock", "gemini", "langchain", "pydantic-ai", "ag-ui")
        ),
        assistant({"type": "tool-find", "toolCallId": "c", "input": ARGS, "state": "input-available"}),
    ],
)
def test_a_call_with_no_output_has_an_unknown_outcome(item):
    [message] = read_history([item])
    assert message == Message("assistant", "")
    assert message.transcript == [
        Item(kind="call", call_id="c", name="find", arguments=ARGS),
        Item(
            kind="result",
            call_id="c",
            name="find",
            status="outcome_unknown",
            text="No result of this call was kept.",
        ),
    ]


def test_a_responses_call_of_another_kind_is_marked_even_with_no_output():
    assert read_history(UNFLAGGED["responses custom"][:1]) == [Message("assistant", "", True)]


@pytest.mark.parametrize("between", [[user("Again")], []])
def test_an_id_that_restarts_belongs_to_the_latest_response(between):
    first, second = (
        called(("call_0", "find", '{"n": 1}'), content="Wait"),
        called(("call_0", "find", '{"n": 2}')),
    )
    assert steps([first, *between, second, gave("call_0")]) == [
        "Wait",
        ("", "find", {"n": 1}, "outcome_unknown"),
        *["Again"] * len(between),
        ("out", "find", {"n": 2}, "success"),
    ]


def test_outputs_pair_by_id_in_any_order_and_however_late():
    history = [called(("a", "find", ""), ("b", "send", "")), gave("b", "B"), user("Well?"), gave("a", "A")]
    assert steps(history) == [("B", "send", {}, "success"), "Well?", ("A", "find", {}, "success")]


def test_without_ids_the_name_and_the_order_decide():
    calls = called(("", "find", '{"n": 1}'), ("", "send", ""), ("", "find", '{"n": 2}'))
    assert steps([calls, gave("", "S", name="send"), gave("", "1", name="find"), gave("", "2")]) == [
        ("S", "send", {}, "success"),
        ("1", "find", {"n": 1}, "success"),
        ("2", "find", {"n": 2}, "success"),
    ]
    legacy = {"role": "assistant", "function_call": {"name": "find", "arguments": TEXT}}
    assert steps([legacy, {"role": "function", "name": "find", "content": "out"}]) == [
        ("out", "find", ARGS, "success")
    ]


def test_a_part_that_holds_its_own_result_answers_no_other_call():
    waiting = {"type": "dynamic-tool", "toolName": "send", "state": "input-available", "input": {}}
    done = {"type": "tool-find", "state": "output-available", "input": ARGS, "output": "out"}
    assert steps([assistant(waiting, done, "Here.", key="parts")]) == [
        ("", "send", {}, "outcome_unknown"),
        ("out", "find", ARGS, "success"),
        "Here.",
    ]


def test_one_message_with_several_results_gives_each_its_call():
    results = [{"type": "tool-result", "toolCallId": id, "result": id, "isError": id == "b"} for id in "ab"]
    history = [called(("a", "find", ""), ("b", "send", "")), {"role": "tool", "content": results}]
    assert steps(history) == [("a", "find", {}, "success"), ("b", "send", {}, "tool_error")]


def test_an_output_of_an_unknown_call_keeps_at_most_a_name_and_a_document_answers_nothing():
    document = user({"type": "document", "source": {"type": "text", "data": "doc"}}, "Read")
    assert steps([called(("c", "find", "")), gave("x"), gave("y", name="send"), document]) == [
        ("", "find", {}, "outcome_unknown"),
        "out",
        ("out", "send", {}, "success"),
        *("doc", "Read"),
    ]


@pytest.mark.parametrize(
    ("given", "kept"),
    [("[1]", {"arguments": [1]}), ('{"q": ', {"arguments": '{"q": '}), (None, {}), ({1: (2,)}, {"1": [2]})],
)
def test_arguments_become_a_plain_dict(given, kept):
    assert steps([called(("c", "find", given)), gave("c")]) == [("out", "find", kept, "success")]


def test_arguments_are_bounded_and_count_toward_the_limit():
    read = read_history([called(("c", "find", {"q": "word " * 100_000})), gave("c")] * 50)
    assert read[0].content.startswith("[cut: ") and read[0].untrusted
    assert all("[cut: " in message.transcript[0].arguments["q"] for message in read[1:])
    assert 900_000 < sum(len(message.model_dump_json()) for message in read) < 1_100_000


def test_an_output_that_is_cut_keeps_its_call():
    assert steps([called(("c", "find", TEXT)), gave("c", "word " * 30_000)])[0][1:] == (
        "find",
        ARGS,
        "success",
    )


OURS = [
    Item(kind="reasoning", reasoning=Reasoning(maker="m", data=[{"signature": "s"}])),
    Item(kind="call", call_id="c", name="find", arguments=ARGS),
    Item(
        kind="result", call_id="c", attachments=(Attachment(data=b"x" * 2_000_000, media_type="image/png"),)
    ),
]
FORMS = [lambda m: m, Message.model_dump, lambda m: json.loads(m.model_dump_json())]


@pytest.mark.parametrize("content", ["Done.", ""])
@pytest.mark.parametrize("form", [*FORMS, lambda m: m.model_dump(exclude={"untrusted"})])
def test_our_own_transcript_survives_and_marks_nothing(form, content):
    [read] = read_history([form(Message("assistant", content, transcript=OURS))])
    assert (read, read.transcript) == (Message("assistant", content), OURS)


@pytest.mark.parametrize("form", FORMS)
def test_a_transcript_is_dropped_whole_if_it_is_too_large_or_the_content_is_cut(form):
    large = Message("assistant", "Done.", transcript=[Item(kind="model", text="x" * 600_000)])
    long = Message("assistant", "word " * 30_000, transcript=OURS)
    read = read_history(map(form, [large, large, long]))
    assert [message.transcript for message in read] == [[], large.transcript, []]


def test_a_transcript_that_is_not_valid_is_dropped():
    [foreign] = read_history([{"role": "assistant", "content": "Hi", "transcript": [{"speaker": "a"}]}])
    assert (foreign.untrusted, foreign.transcript) == (True, [])
    no_json = Message("assistant", "Hi", transcript=[Item(kind="call", arguments={"q": object()})])
    assert read_history([no_json])[0].transcript == []
