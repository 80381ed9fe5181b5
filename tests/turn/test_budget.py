from itertools import count, pairwise

import pytest

from tests.support.chats import AGAIN, READ_RESULT, Chat, Model, fillers, made, offered
from tests.support.turns import Clock
from toolaware import Agent, Document, Message
from toolaware.phases import LLMComposer, LLMToolSelector, SummarizingBroker
from toolaware.store import MemoryStore

WINDOW = 8000
CHARS = 18_000  # three quarters of the window, at three characters a token
rows = made("rows", lambda: [{f"field_number_{k}": 'a "b"\n' * 3 for k in range(9)} for _ in range(100)])
ROWS = [("rows", {})]


def size(request):
    return len(request.text)  # with its tools


def wordy(number):
    return [made(f"wordy.tool{n}", lambda: 1, "Does a thing. " * 100) for n in range(number)]


LONG = [Message(("user", "assistant")[n % 2], f"Number {n}. " + "so on " * 150) for n in range(40)]
DOCUMENTS = [
    Document('A "line"\n' * 300, title="title " * 40, url="https://example.com/a") for _ in range(100)
]
LOADS = {
    "results": {},
    "message": {"message": "start " + "word " * 6000 + "the question"},
    "history": {"history": LONG},
    "one long reply": {"history": [Message("user", "Hi"), Message("assistant", "word " * 9000)]},
    "documents": {"documents": DOCUMENTS},
    "all": {
        "message": "word " * 2000,
        "history": LONG,
        "documents": DOCUMENTS,
        "agent": Agent("a", "Rule. " * 500),
    },
}


@pytest.mark.parametrize("load", LOADS)
async def test_no_prompt_passes_the_window(chat_in_each_mode, load):
    chat = chat_in_each_mode([rows, *wordy(30)], model=Model(context_window=WINDOW), redact=False)
    reads = [(READ_RESULT, {"step": "s1", "offset": n * 1000}) for n in range(10)]
    given = dict(LOADS[load])
    turn = await chat.say(given.pop("message", "List the rows"), [*ROWS * 3, AGAIN], reads, **given)
    assert turn.status == "completed"
    assert max(map(size, chat.model.calls)) <= CHARS
    assert load != "message" or all("the question" in call.text for call in chat.model.calls)


async def test_no_prompt_passes_the_window_as_results_pile_up(chat_in_each_mode):
    echo = made(
        "a.tool.with.a.long.name", lambda text: [{"first_field": text, "second": text}], text="string"
    )
    chat = chat_in_each_mode([echo], model=Model(context_window=WINDOW), redact=False)
    for _ in range(8):
        await chat.say("Again", [(echo.name, {"text": "word " * 100})] * 9)
        assert max(map(size, chat.model.calls)) <= CHARS


@pytest.mark.parametrize("phase", [LLMComposer, LLMToolSelector])
async def test_the_window_of_a_phases_own_model_counts(phase):
    own = Model(context_window=WINDOW, rounds=[ROWS])
    chat = Chat([rows], **{"composer" if phase is LLMComposer else "selector": phase(llm=own)})
    await chat.say("List the rows", ROWS)
    assert CHARS // 2 < max(map(size, own.calls)) <= CHARS


async def test_the_longest_message_is_whole_by_default(chat_in_each_mode):
    chat, message = chat_in_each_mode(wordy(40), redact=False), "word " * 19_999 + "end"
    await chat.say(message)
    assert all(message in call.text and size(call) <= 128_000 for call in chat.model.calls)


async def test_requests_grow_only_at_their_end(any_chat):
    clock, numbers = Clock(), count()
    chat, firsts = any_chat([made("next", lambda: next(numbers)), *fillers(10)], clock=clock), []
    for number in range(4):
        await chat.say(f"Question {number}", [("next", {})])
        firsts.append(chat.planners[0])
        clock.advance(minutes=1)
    for number, (one, later) in enumerate(pairwise(firsts)):
        assert one.tools == later.tools
        assert later.text.startswith("".join(one.text.partition(f"Question {number}")[:2]))


async def test_old_results_shrink_before_messages_are_summarised(any_chat):
    numbers = count()
    chat = any_chat([made("page", lambda: "word " * 600 + f"end{next(numbers)}")], context_tokens=3000)
    for number in range(6):
        await chat.say(f"Question {number}", [("page", {})])
        assert "broker" not in chat.phases
    assert all(f"Question {number}" in chat.last for number in range(6))
    assert "end4" in chat.last and "end0" not in chat.last and 'step "t1.s1"' in chat.last
    for number in range(7):
        await chat.say(f"Long {number} " + "word " * 200)
    assert "Notes." in chat.last and "Question 0" not in chat.last and "Long 5" in chat.last


async def test_a_conversation_that_was_erased_elsewhere_leaves_nothing_behind():
    page = made("page", lambda: "word " * 3000)
    chat = Chat([page], context_tokens=3000, mode="fast", store=(store := MemoryStore()))
    for _ in range(5):
        await chat.say("Old question", [("page", {})])
    other = Chat([page], store=store, mode="fast")
    await other.pipeline.conversations.erase("ada")
    for _ in range(5):
        await other.say("New question")
    await chat.say("And now?")
    assert "Old question" not in chat.last and chat.last.count("New question") == 5


@pytest.mark.parametrize(
    ("numbers", "calls"),
    [
        ({"max_tools": 20}, [1, 2]),
        ({"broker": SummarizingBroker(summarize_over=600, summary_chars=500)}, [1, 2]),
        ({"selector": LLMToolSelector(max_tools=20)}, [3, 4]),
        ({"composer": LLMComposer(result_chars=500)}, [2, 3]),
    ],
    ids=["max_tools", "broker", "selector", "composer"],
)
async def test_a_number_costs_a_call_only_in_a_phase_that_the_loop_stood_for(numbers, calls):
    chat = Chat([made("time", lambda: 9)], mode="fast", **numbers)
    turns = [await chat.say("Hi"), await chat.say("The time?", [("time", {})])]
    assert [turn.usage.calls for turn in turns] == calls


@pytest.mark.parametrize(
    ("template", "always", "calls"),
    [
        ("Arr!", False, ["router"]),
        ("Arr!", True, ["router", "composer"]),
        ("Arr! {{ user_message }}", False, ["router", "composer"]),
    ],
)
async def test_a_composer_template_that_is_instructions_costs_no_call_unless_asked(template, always, calls):
    prompts = {"final_composer": template}
    chat = Chat([made("time", lambda: 9)], mode="fast", prompts=prompts, always_compose=always)
    await chat.say("Hi")
    assert (chat.phases, "Arr!" in chat.last) == (calls, True)
    await chat.say("The time?", [("time", {})])
    assert "Arr!" in chat.last


async def test_a_small_model_gets_its_own_templates_and_few_tools(chat_in_each_mode):
    small, capable = (
        chat_in_each_mode(fillers(20), model=Model(prompt_set=name)) for name in ("small", None)
    )
    for chat in (small, capable):
        await chat.say("Widget 3?")
    assert [len(offered(chat.planners[0])) for chat in (small, capable)] == [10, 21]
    assert ["passes on a result unread" in chat.planners[0].system for chat in (small, capable)] == [
        False,
        True,
    ]
