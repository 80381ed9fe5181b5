"""Phase 1: what the later phases need to know."""

import hashlib
from collections.abc import Sequence

from toolaware._support.json_values import cut, share
from toolaware._support.lru import LRU
from toolaware.dto import ContextBundle, Message, ToolPreview
from toolaware.llm.port import LLM
from toolaware.phases import prompt_values
from toolaware.turn.fallbacks import plain_context
from toolaware.turn.journal import SUMMARY_LEAD
from toolaware.turn.turn import Turn

MAX_SUMMARISED_CHARS = 16_000
MAX_LATEST_CHARS = 40_000
PREVIEW_CHARS = 200


class SummarizingBroker:
    """History over `summarize_over` characters is summarised to about `summary_chars`, less its latest exchange.

    A summary is cached, and extended by what was said since. With `wait=False` it is made beside the turn, for
    the next one, and this turn gets the messages themselves.
    """

    def __init__(
        self,
        summarize_over: int = 600,
        summary_chars: int = 500,
        preview_tools: int = 5,
        *,
        wait: bool = True,
        llm: str | LLM | None = None,
    ) -> None:
        self._over, self.summary_chars, self.preview_tools = summarize_over, summary_chars, preview_tools
        self._wait, self.llm = wait, llm
        self._summaries: LRU[str] = LRU(2000)

    async def assemble(self, turn: Turn) -> ContextBundle:
        tools = await prompt_values.shortlist(turn, prompt_values.own_words(turn), self.preview_tools)
        preview = [ToolPreview(name=t.name, description=cut(t.description, PREVIEW_CHARS)) for t in tools]
        try:
            conversation = await self._conversation(turn)
        except Exception as error:
            turn.fall_back(error)
            conversation = _transcript("", turn.history, MAX_SUMMARISED_CHARS)
        return plain_context(turn).model_copy(
            update={"conversation_summary": conversation, "tool_registry_preview": preview}
        )

    async def _conversation(self, turn: Turn) -> str:
        history = turn.history
        if sum(len(message.content) for message in history) <= self._over:
            return "\n".join(map(prompt_values.line, history))
        older = _before_latest_exchange(history)
        keys = _prefix_keys(turn.user.id, history[:older])
        earlier, covered = self._known(history, keys)

        async def summarize() -> str:
            recent = _recent(history[covered:older], MAX_SUMMARISED_CHARS)
            values = {
                "earlier_summary": earlier,
                "messages": [dict(m) for m in recent],
                "max_chars": self.summary_chars,
            }
            summary = cut(
                await turn.ask("history_summary", values, llm=self.llm), self.summary_chars * 6 // 5
            )
            await turn.keep_summary(summary, older)
            return self._summaries.put(keys[-1], summary)

        unsummarised = sum(len(message.content) for message in history[covered:older])
        if unsummarised and not (earlier and len(earlier) + unsummarised <= self._over):
            if self._wait:
                earlier, covered = await summarize(), older
            else:
                turn.run_beside(summarize)
        rest = _transcript(earlier, history[covered:older], prompt_values.HISTORY_CHARS)
        return "\n".join(filter(None, (rest, _transcript("", history[older:], MAX_LATEST_CHARS))))

    def _known(self, history: Sequence[Message], keys: Sequence[bytes]) -> tuple[str, int]:
        """The summary of the longest start of `history` that has one, and how many messages that is."""
        for count in range(len(keys), 0, -1):
            if (summary := self._summaries.get(keys[count - 1])) is not None:
                return summary, count
        if keys and history[0].role == "system" and history[0].content.startswith(SUMMARY_LEAD):
            return history[0].content.removeprefix(SUMMARY_LEAD), 1
        return "", 0


def _before_latest_exchange(history: Sequence[Message]) -> int:
    last_reply = max((i for i, m in enumerate(history) if m.role == "assistant"), default=len(history) - 1)
    return max((i for i, m in enumerate(history[: last_reply + 1]) if m.role == "user"), default=last_reply)


def _prefix_keys(user_id: str, messages: Sequence[Message]) -> list[bytes]:
    digest, keys = hashlib.sha256(user_id.encode()), []
    for message in messages:
        digest.update(f"\0{len(message.content)}{prompt_values.line(message)}".encode())
        keys.append(digest.digest())
    return keys


def _recent(messages: Sequence[Message], budget: int) -> list[Message]:
    """The last messages within `budget`, with each cut stated."""
    kept = messages[-budget // 200 :]
    texts = share([message.content for message in kept], budget)
    dropped = len(messages) - len(kept)
    notice = [Message("system", f"[cut: {dropped} earlier messages]")] if dropped else []
    return notice + [Message(message.role, text) for message, text in zip(kept, texts, strict=True)]


def _transcript(summary: str, messages: Sequence[Message], budget: int) -> str:
    return "\n".join(
        [*([SUMMARY_LEAD + summary] if summary else []), *map(prompt_values.line, _recent(messages, budget))]
    )
