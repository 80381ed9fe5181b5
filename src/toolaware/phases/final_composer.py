"""Phase 6: the reply, from a model call that has no tools."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from toolaware._support.json_values import as_json, cut, share
from toolaware.dto import ContextBundle, OutcomeSummary
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.turn import Turn

RESULT_CHARS = 8_000


class LLMComposer:
    """Shows the model the results themselves beside the summary, so that no figure is paraphrased twice."""

    def __init__(
        self, llm: str | LLM | None = None, result_chars: int = RESULT_CHARS, document_chars: int = 16_000
    ) -> None:
        self.llm, self._result_chars, self._document_chars = llm, result_chars, document_chars

    async def compose(
        self, turn: Turn, context: ContextBundle, summary: OutcomeSummary | None
    ) -> AsyncIterator[str]:
        if isinstance(turn.draft, str):
            yield turn.draft
            return
        documents = turn.documents
        texts = share([document.text for document in documents], self._document_chars)
        results, tools = prompt_values.results(turn.trace.steps, self._result_chars), await turn.tools()
        for result in results:
            if result["success"] and getattr(tools.get(result["tool_id"]), "verbatim", False):
                result["text"] += " (The user is shown this below your reply: do not repeat it.)"
        values = {
            "user_message": context.user_message or turn.message,
            "summary": summary and dict(summary),
            "results": results,
            "documents": [
                {
                    "title": as_json(cut(d.title or "", 300)),
                    "url": cut(d.url or "", 2000),
                    "text": as_json(text),
                }
                for d, text in zip(documents, texts, strict=True)
            ],
            "problems": turn.problems,
            **prompt_values.chat(turn, context),
        }
        async with aclosing(turn.stream_text("final_composer", values, llm=self.llm)) as pieces:
            async for piece in pieces:
                yield piece
