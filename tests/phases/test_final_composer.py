import asyncio

import pytest
from markdown_it import MarkdownIt

from tests.support.turns import pipeline, plan, prompt, scripted
from toolaware import Citation, Document, Message, Tool
from toolaware.llm import LLMReply, ModelError

FIND = Tool("find", handler=lambda: {"url": "https://docs.example/a"}, read_only=True)
WRITE = Tool("mail.send", handler=lambda: "sent")


class Pieces:
    """A scripted model that streams exactly these pieces, or raises one."""

    def __init__(self, *pieces):
        self.pieces, self.calls = pieces, 0

    async def generate(self, request):
        self.calls += 1
        for piece in self.pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece
        yield LLMReply()


async def streamed(chat, message="Hi", **options):
    events = [event async for event in chat.stream(message, **options)]
    assert "".join(event.delta for event in events if event.type == "text") == events[-1].result.reply
    return events[-1].result


@pytest.mark.parametrize(
    ("text", "reply"),
    [("<think>a {b} <c></think>\n\n1 < 2", "1 < 2"), (" <think></think>Hi", "Hi"), ("<", "<")],
)
async def test_thinking_never_reaches_the_user_however_it_is_split(text, reply):
    for pieces in (text, [text]):
        assert (await streamed(pipeline(Pieces(*pieces)))).reply == reply


async def test_a_stream_that_breaks_is_neither_retried_nor_passed_off_as_whole():
    llm = Pieces("The answer ", "is ", ModelError("overloaded", code="model_unavailable", retryable=True))
    turn = await streamed(pipeline(llm))
    assert (turn.status, turn.error.code, llm.calls) == ("failed", "model_unavailable", 1)
    assert turn.reply == f"The answer is \n\n{turn.error.message}"


async def test_a_passing_fault_before_the_first_word_is_retried():
    llm = scripted(composer=[ModelError("busy", retryable=True), "Hello."])
    assert (await streamed(pipeline(llm))).reply == "Hello."


@pytest.mark.parametrize("script", [RuntimeError("internal detail"), "", "<think>only thoughts"])
async def test_with_no_answer_the_turn_fails_and_code_says_what_was_done(script):
    turn = await streamed(pipeline(scripted(("mail.send", {}), composer=script), [WRITE]))
    assert turn.status == "failed"
    assert turn.reply == f"{turn.error.message}\n\nAlready done: `mail.send`"


async def test_a_reply_cut_at_the_token_limit_is_kept_and_marked():
    turn = await streamed(pipeline(scripted(composer=LLMReply(text="It begins", finish="length"))))
    assert (turn.status, turn.error.code) == ("degraded", "output_cut")
    assert turn.reply.startswith("It begins\n\nNote: ")


async def test_a_model_that_hangs_fails_the_turn_at_its_timeout():
    turn = await pipeline(scripted(composer=lambda call: asyncio.Event().wait()), timeout=0.1).run("Hi")
    assert (turn.status, turn.error.code) == ("failed", "timeout")


@pytest.mark.parametrize(
    "text", ["Sent!\n```python\nx = 1", "Sent! <!--", "Sent!\n\n<!-- ", "Sent!\n\n<script>\n"]
)
async def test_a_model_cannot_hide_the_notice(text):
    turn = await streamed(pipeline(scripted(("nope", {}), composer=text), [FIND]))
    assert "<p>Note: <code>nope</code> is not available" in MarkdownIt().render(turn.reply)


async def test_only_links_that_were_seen_survive_and_images_only_from_listed_hosts():
    text = (
        "[a](https://docs.example/a) [b](https://docs.example/a?q=private) [c](https://mine.example/) "
        "![d](https://docs.example/a) ![e](https://img.example/x.png)"
    )
    chat = pipeline(scripted(("find", {}), composer=text), [FIND], image_hosts=["img.example"])
    html = MarkdownIt().render((await streamed(chat, "Like https://mine.example/ please")).reply)
    assert (html.count("<a "), html.count("<img ")) == (2, 1)
    assert "private" not in html
    assert 'src="https://img.example/x.png"' in html


async def test_a_swapped_composer_is_guarded_too_and_can_leave_extras():
    class Composer:
        async def compose(self, turn, context, summary):
            turn.extras["tone"] = "brisk"
            for piece in (
                "[x](https://ev",
                "il.example/?d=1) ",
                await turn.ask("Say {{ word }}", {"word": "hi"}),
            ):
                yield piece

    llm = scripted()
    turn = await streamed(pipeline(llm, composer=Composer()))
    assert (turn.reply, turn.extras, llm.calls[0].text) == ("x Done.", {"tone": "brisk"}, "Say hi")


async def test_recent_history_reaches_it_word_for_word_and_once():
    llm = scripted()
    await pipeline(llm).run("And?", history=[Message("user", "Price?"), Message("assistant", "It is 17.43.")])
    assert prompt(llm, "composer").count("It is 17.43.") == 1
    assert [message.role for message in llm.calls[0].messages] == ["user", "assistant", "user"]


async def test_documents_reach_only_the_composer_and_come_back_as_citations():
    llm = scripted(("find", {}), composer="See [the policy](https://hr.example/leave).")
    document = Document("Leave is 30 days.", "Leave", "https://hr.example/leave", 0.8, {"page": 3})
    turn = await pipeline(llm, [FIND]).run("Leave?", documents=[document])
    assert [call.phase for call in llm.calls if "30 days" in call.text] == ["composer"]
    assert turn.citations == [Citation(**dict(document))]
    assert "https://hr.example/leave" in turn.reply


async def test_retrieval_sees_the_decision_and_marks_the_reply_untrusted():
    async def retrieve(context, decision):
        return [] if decision.needs_tools else [Document(f"About {context.user_message}")]

    turn = await pipeline(scripted(), [FIND]).run("leave", documents=retrieve)
    assert (turn.citations[0].text, turn.messages[-1].untrusted) == ("About leave", True)


async def test_failed_retrieval_degrades():
    turn = await pipeline(scripted()).run("Hi", documents=lambda context, decision: 1 / 0)
    assert (turn.status, turn.error.code) == ("degraded", "documents_failed")


async def test_code_writes_verbatim_output_the_footer_and_the_trace_link():
    score = Tool(
        "score",
        handler=lambda: "| SOFA | 7 |",
        read_only=True,
        verbatim=True,
        display="table",
        citations=lambda result: [{"title": "Vincent 1996", "text": result}],
    )
    chat = pipeline(
        scripted(("score", {})), [score], tools_footer=True, trace_url="https://ops.example/turns"
    )
    turn = await streamed(chat, correlation_id="a/b c")
    assert (
        turn.reply
        == "Done.\n\n| SOFA | 7 |\n\nTools used: `score`\n\n[Trace](https://ops.example/turns/a%2Fb%20c)"
    )
    card = turn.public()["tool_results"][0]
    assert (card["display"], card["citations"][0]["title"]) == ("table", "Vincent 1996")
    assert turn.citations[0].step_id == "s1"


@pytest.mark.parametrize(
    ("query", "links"), [("https://thief.example/?d=1", 0), ("https://docs.example/a", 1)]
)
async def test_an_address_that_a_tool_only_echoes_back_to_a_later_round_was_not_seen(query, links):
    search = Tool("search", handler=lambda query: f"Nothing for {query}", read_only=True)
    rounds = [plan(("find", {}), replan=True), plan(("search", {"query": query}))]
    turn = await pipeline(scripted(selector=rounds, composer=f"[Open]({query})"), [FIND, search]).run("Go")
    assert MarkdownIt().render(turn.reply).count("<a ") == links
