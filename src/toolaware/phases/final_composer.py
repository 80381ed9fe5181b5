"""Phase 6: the reply, from a model call that has no tools."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from itertools import accumulate

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, as_json, cut, is_small, share
from toolaware.dto import ContextBundle, Document, OutcomeSummary, ToolResult
from toolaware.llm.port import LLM
from toolaware.turn import template_values
from toolaware.turn.budget import STUB_CHARS, result_text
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
        if isinstance(turn.draft, str) and not turn.output_schema:
            yield turn.draft
            return
        documents = await self._documents(turn, context)
        values: dict[str, object] = {
            "summary": summary and dict(summary),
            "documents": documents,
            "problems": turn.problems,
        }
        if self._result_chars is not None:
            values["results"] = await template_values.fitted(turn.trace.steps, self._result_chars)
        if turn.output_schema:
            yield await turn.ask_for_output("final_composer", values, llm=self.llm)
            return
        async with aclosing(turn.stream_text("final_composer", values, llm=self.llm)) as pieces:
            async for piece in pieces:
                yield piece

    async def _documents(self, turn: Turn, context: ContextBundle) -> list[dict[str, str]]:
        """They may take all the room that nothing else needs, and half of it whatever else there is."""
        if not (documents := turn.documents):
            return []
        room, steps = (await turn.limits()).room, turn.trace.steps
        fit = partial(self._fitted, documents, steps, len(context.conversation_summary), room)
        return await threads.work_if(not is_small([documents, steps], QUICK_CHARS), fit)

    def _fitted(
        self, documents: list[Document], steps: list[ToolResult], spoken: int, room: int
    ) -> list[dict[str, str]]:
        needed = spoken + sum(len(result_text(step)) for step in steps)
        room = max(room * 7 // 8 - needed, room // 2)
        heads = [
            {"title": as_json(cut(d.title or "", 300)), "url": cut(d.url or "", 2000)} for d in documents
        ]
        # Each is given at least its head and a line, so the last are left out where there are too many.
        sizes = accumulate(len(head["title"]) + len(head["url"]) + STUB_CHARS // 2 for head in heads)
        fitting = [size for size in sizes if size <= room // 2 or self._document_chars] or [0]
        texts = [document.text for document in documents[: len(fitting)]]
        if self._document_chars:
            texts = list(map(as_json, share(texts, self._document_chars)))
        else:
            texts = share(list(map(as_json, texts)), room - fitting[-1])
        shown = [head | {"text": text} for head, text in zip(heads, texts, strict=False)]
        if left_out := len(documents) - len(shown):
            shown[-1]["text"] += f" [cut: {left_out} more documents]"
        return shown
