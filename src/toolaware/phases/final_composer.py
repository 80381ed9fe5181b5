"""Phase 6: the reply, from a model call that has no tools."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from toolaware._support.json_values import as_json, cut, share
from toolaware.dto import ContextBundle, OutcomeSummary
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.budget import result_text
from toolaware.turn.turn import Turn


class LLMComposer:
    """Shows the model the results themselves beside the summary, so that no figure is paraphrased twice."""

    def __init__(
        self, llm: str | LLM | None = None, result_chars: int | None = None, document_chars: int | None = None
    ) -> None:
        self.llm, self._result_chars, self._document_chars = llm, result_chars, document_chars

    async def compose(
        self, turn: Turn, context: ContextBundle, summary: OutcomeSummary | None
    ) -> AsyncIterator[str]:
        if isinstance(turn.draft, str):
            yield turn.draft
            return
        documents, room = turn.documents, (await turn.limits()).room
        # Documents may take all the room that nothing else needs, and half of it whatever else there is.
        needed = len(context.conversation_summary) + sum(
            len(result_text(s)) for s in turn.trace.steps if documents
        )
        texts = share([d.text for d in documents], self._document_chars or max(room - needed, room // 2))
        seen = await prompt_values.shown(
            turn, context, self._result_chars, min(sum(map(len, texts)), room // 2)
        )
        values = {
            "user_message": context.user_message or turn.message,
            "summary": summary and dict(summary),
            "results": seen.results,
            "previous": await prompt_values.previous(turn),
            "documents": [
                {
                    "title": as_json(cut(d.title or "", 300)),
                    "url": cut(d.url or "", 2000),
                    "text": as_json(text),
                }
                for d, text in zip(documents, texts, strict=True)
            ],
            "problems": turn.problems,
            "history": seen.history,
            "earlier": seen.earlier,
            "conversation_summary": seen.earlier,
        }
        async with aclosing(turn.stream_text("final_composer", values, llm=self.llm)) as pieces:
            async for piece in pieces:
                yield piece
