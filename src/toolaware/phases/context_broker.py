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

MAX_SUMMARY_CHARS = 4_000
SHORT_HISTORY_CHARS, SHORT_SUMMARY_CHARS = 600, 500  # each where only the other is given
PREVIEW_CHARS = 200


class SummarizingBroker:
    """Gives the conversation word for word. Once it outgrows the turn's budget, its older half is summarised.

    With `summarize_over`, history over so many characters is summarised, less its latest exchange. A summary has
    about `summary_chars`; it is cached, and extended by what was said since. With `wait=False` it is made beside the
    turn, for the next one, and this turn gets the messages themselves.
    """

    def __init__(
        self,
        summarize_over: int | None = None,
        summary_chars: int | None = None,
        preview_tools: int = 5,
        *,
        wait: bool = True,
        llm: str | LLM | None = None,
    ) -> None:
        self._over, self.summary_chars, self.preview_tools = summarize_over, summary_chars, preview_tools
        if summarize_over is None and summary_chars is not None:
            self._over = SHORT_HISTORY_CHARS
        self._wait, self.llm = wait, llm
        self._summaries: LRU[str] = LRU(2000)

    async def assemble(self, turn: Turn) -> ContextBundle:
        tools = await turn.best_tools(prompt_values.own_words(turn), self.preview_tools)
        preview = [ToolPreview(name=t.name, description=cut(t.description, PREVIEW_CHARS)) for t in tools]
        room = int((await turn.limits()).room * prompt_values.MESSAGES_SHARE)
        try:
            conversation = await self._conversation(turn, room)
        except Exception as error:
            turn.fall_back(error)
            conversation = _transcript("", turn.history, room)
        return plain_context(turn).model_copy(
            update={"conversation_summary": conversation, "tool_registry_preview": preview}
        )

    async def _conversation(self, turn: Turn, room: int) -> str:
        history = turn.history
        if self._fits("", history, room):
            return "\n".join(map(prompt_values.line, history))
        older = _before_latest_exchange(history)
        keys = _prefix_keys(turn.user.id, history[:older])
        earlier, covered = self._known(history, keys)
        if self._over is None:  # half stays, so that many turns pass before the next summary
            older = min(older, len(history) - prompt_values.latest(history, room // 2))
        chars = self.summary_chars or (
            min(room // 8, MAX_SUMMARY_CHARS) if self._over is None else SHORT_SUMMARY_CHARS
        )

        async def summarize() -> str:
            messages = [
                {"role": m.role, "content": m.content, "results": []}
                for m in _recent(history[covered:older], room)
            ]
            values = {"earlier_summary": earlier, "messages": messages, "max_chars": chars}
            summary = cut(await turn.ask("history_summary", values, llm=self.llm), chars * 6 // 5)
            await turn.keep_summary(summary, older)
            return self._summaries.put(keys[older - 1], summary)

        unsummarised = history[covered:] if self._over is None else history[covered:older]
        if any(m.content for m in history[covered:older]) and not (
            earlier and self._fits(earlier, unsummarised, room)
        ):
            if self._wait:
                earlier, covered = await summarize(), older
            else:
                turn.run_beside(summarize)
        return _transcript(earlier, history[covered:], room * 7 // 6)

    def _fits(self, summary: str, messages: Sequence[Message], room: int) -> bool:
        if self._over is None:
            return len(summary) + prompt_values.least_size(messages) <= room
        return len(summary) + sum(len(message.content) for message in messages) <= self._over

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


def _recent(messages: Sequence[Message], room: int) -> list[Message]:
    """The last messages within `room`, with each cut stated. The latest exchange is shortened, but never left out."""
    kept = messages[-max(prompt_values.latest(messages, room), 2) :]
    texts = share([message.content for message in kept], room)
    dropped = len(messages) - len(kept)
    notice = [Message("system", f"[cut: {dropped} earlier messages]")] if dropped else []
    return notice + [
        m if text is m.content else Message(m.role, text, attachments=m.attachments)
        for m, text in zip(kept, texts, strict=True)
    ]


def _transcript(summary: str, messages: Sequence[Message], budget: int) -> str:
    return "\n".join(
        [*([SUMMARY_LEAD + summary] if summary else []), *map(prompt_values.line, _recent(messages, budget))]
    )
