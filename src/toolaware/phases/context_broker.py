"""Phase 1: what the later phases need to know."""

import asyncio
import hashlib
from bisect import bisect
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

from toolaware._support import threads
from toolaware._support.json_values import cut, is_small
from toolaware._support.lru import LRU
from toolaware.dto import ContextBundle, Message, ToolPreview
from toolaware.errors import innermost
from toolaware.llm.port import LLM
from toolaware.phases.tool_selector import own_words
from toolaware.tools.tool import Tool
from toolaware.turn import template_values
from toolaware.turn.journal import SUMMARY_LEAD, is_instruction
from toolaware.turn.phases import plain_context
from toolaware.turn.turn import Turn
from toolaware.turn.window import as_lines

MAX_SUMMARY_CHARS = 4_000
SHORT_HISTORY_CHARS, SHORT_SUMMARY_CHARS = 600, 500  # each where only the other is given
PREVIEW_CHARS = 200
MESSAGES_SHARE = 0.75  # of the room; past this, old messages are summarised
MAX_MESSAGES = 1_500  # however short: a turn reads no more than 2,000
LEAST_PART_CHARS = 2_000
PARTS_AT_ONCE = 8

_Sized = tuple[Message, int]  # with the characters that it takes in a prompt


class SummarizingBroker:
    """Gives the conversation word for word. Once it outgrows the turn's budget, its older half is summarised.

    With `summarize_over`, history over so many characters is summarised, less its latest exchange. A summary has
    about `summary_chars`; it is cached, and extended by what was said since. With `wait=False` it is made beside the
    turn, for the next one, as long as this turn has room for the messages themselves.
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
        tools: Collection[Tool] = (await turn.tools()).values()
        if len(tools) > self.preview_tools:
            tools = await turn.best_tools(own_words(turn), self.preview_tools)
        preview = [ToolPreview(name=t.name, description=cut(t.description, PREVIEW_CHARS)) for t in tools]
        try:
            summary, covered = await self._summary(turn)
        except Exception as error:
            turn.fall_back(cast(Exception, innermost(error)))
            summary, covered = "", 0
        text = "\n".join(filter(None, [summary and SUMMARY_LEAD + summary, as_lines(turn.history[covered:])]))
        fields = {"conversation_summary": text, "covered": covered, "tool_registry_preview": preview}
        return plain_context(turn).model_copy(update=fields)

    async def _summary(self, turn: Turn) -> tuple[str, int]:
        """The summary to show, and how many messages it stands for."""
        history, limits = turn.history, await turn.limits()
        sizes = limits.history_sizes
        if self._over is None:
            most = int(limits.room * MESSAGES_SHARE)
            weights = [max(size, most / MAX_MESSAGES) for size in sizes]
        else:
            weights, most = [len(message.content) for message in history], self._over
        if sum(weights) <= most:
            return "", 0
        older = _before_latest_exchange(history)
        keys = await threads.work_if(
            not is_small(history), partial(_prefix_keys, turn.user.id, history[:older])
        )
        earlier, covered = self._known(history, keys)
        since = weights[covered:] if self._over is None else weights[covered:older]
        if self._over is None:  # half stays, so that many turns pass before the next summary
            staying = bisect(list(accumulate(reversed(weights))), most // 2)
            older = _start_of_exchange(history, min(older, len(history) - staying))
        if older <= covered or (earlier and len(earlier) + sum(since) <= most):
            return earlier, covered

        async def summarize() -> str:
            chars = min(most // 8, MAX_SUMMARY_CHARS) if self._over is None else SHORT_SUMMARY_CHARS
            chars = self.summary_chars or max(chars, SHORT_SUMMARY_CHARS // 2)
            room = max(limits.message_chars - chars, LEAST_PART_CHARS, 4 * chars)
            messages = list(zip(history, sizes, strict=True))[covered:older]
            summary = await self._notes(turn, earlier, messages, chars, room)
            await turn.keep_summary(summary, older)
            return self._summaries.put(keys[older - 1], summary)

        if self._wait or len(earlier) + sum(sizes[covered:]) > limits.room:
            return await summarize(), older
        turn.run_beside(summarize)
        return earlier, covered

    async def _notes(
        self, turn: Turn, earlier: str, messages: Sequence[_Sized], chars: int, room: int
    ) -> str:
        """More than one call can read is summarised in parts, side by side, and then their notes are."""
        parts = await threads.work_if(not is_small(messages), lambda: list(_parts(messages, room)))
        slots = asyncio.Semaphore(PARTS_AT_ONCE)

        async def note(part: list[dict[str, Any]], so_far: str = "") -> str:
            values = {"earlier_summary": so_far, "messages": part, "max_chars": chars}
            async with slots:
                return cut(await turn.ask("history_summary", values, llm=self.llm), chars * 6 // 5)

        if len(parts) <= 1:
            return await note(parts[0], earlier) if parts else earlier
        notes = []
        async with asyncio.TaskGroup() as group:
            for part in parts:
                notes.append(group.create_task(note(part)))
                await asyncio.sleep(0)  # or all their requests would be built in one pass of the event loop
        messages = [(Message("assistant", each.result()), 0) for each in notes]
        return await self._notes(turn, earlier, messages, chars, room)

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


def _start_of_exchange(history: Sequence[Message], place: int) -> int:
    return next((at for at in range(place, len(history)) if history[at].role == "user"), place)


def _prefix_keys(user_id: str, messages: Sequence[Message]) -> list[bytes]:
    digest, keys = hashlib.sha256(user_id.encode()), []
    for message in messages:
        calls = [(result.tool_id, result.args, result.error_code) for result in message.results]
        digest.update(f"\0{len(message.content)}{as_lines([message])}{calls!a}".encode())
        keys.append(digest.digest())
    return keys


def _parts(messages: Sequence[_Sized], room: int) -> Iterator[list[dict[str, Any]]]:
    """The messages in lots that each fit one call, so that every word is read. Their results are cut."""
    part: list[dict[str, Any]] = []
    left = room
    for message, least in messages:
        if is_instruction(message):
            continue
        results = template_values.results(message.results, least - len(message.content))
        for text in _pieces(message.content, room // 2):
            size = len(text) + len(str(results))
            if part and size > left:
                yield part
                part, left = [], room
            part.append({"role": message.role, "content": text, "results": results})
            left, results = left - size, []
    if part:
        yield part


def _pieces(text: str, limit: int) -> Iterator[str]:
    """Parted between words: a piece of an address would escape masking."""
    while len(text) > limit:
        end = text.rfind(" ", limit // 2, limit) + 1 or limit
        yield text[:end]
        text = text[end:]
    yield text
