"""What a model is shown of the transcript: all of it, less secrets, as far as the budget goes."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, as_json, is_small, shares
from toolaware.dto import Attachment, ContextBundle, Document, Item, Message, ToolResult
from toolaware.notices.catalogue import Words
from toolaware.turn import transcript
from toolaware.turn.attachments import ATTACHMENT_CHARS, labelled
from toolaware.turn.budget import ITEM_CHARS, STUB_CHARS, excerpt, is_stub, result_text, shortened, stub
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import CONTENT, Privacy
from toolaware.turn.transcript import Entry

M = TypeVar("M", bound=BaseModel)


class Shown(NamedTuple):
    """`lead` stands for what `past` leaves out. `said` opens this turn, and `own` is what came of it.

    An item that has a `handle` is not whole.
    """

    lead: str
    past: list[Item]
    said: list[Item]
    own: list[Item]

    @property
    def has_cuts(self) -> bool:
        return any(item.handle for item in (*self.past, *self.own))


class _Past(NamedTuple):
    """The history as `context` has it shown. `lead` is what that says beyond the messages."""

    context: ContextBundle | None
    lead: str
    entries: list[Entry]
    is_large: bool


class Window:
    """The history and the documents are each cleaned once: at first use, or ahead of that and off the event loop."""

    def __init__(self, journal: Journal, privacy: Privacy, words: Words) -> None:
        self._journal, self._privacy, self._words = journal, privacy, words
        self._history: list[Message] | None = None
        self._documents: list[Document] | None = None
        self._past: _Past | None = None

    def history(self) -> list[Message]:
        if self._history is None:
            notice = self._words.say("failure.model_refused")
            history = transcript.without_refused(self._journal.inputs.history, notice)
            self._history = list(map(self._message, history))
        return list(self._history)

    def documents(self) -> list[Document]:
        if self._documents is not None:
            return list(self._documents)
        return [self._untrusted(document, "text", "title") for document in self._journal.documents]

    async def prepare_history(self) -> None:
        inputs = self._journal.inputs
        if not is_small([inputs.message, inputs.history]):
            await self._privacy.scrub(self._privacy.vault.read_inputs)
            await self._privacy.scrub(self.history)

    async def prepare_documents(self) -> None:
        """Only once the tools have run, whose secrets a document may hold too."""
        if self._documents is None and not is_small(self._journal.documents):
            self._documents = await self._privacy.scrub(self.documents)

    def own(self) -> list[Entry]:
        """This turn's items, with a result for each call."""
        journal, defanged = self._journal, self._privacy.defanged
        results = {step.id: defanged(step.outcome(), *CONTENT) for step in journal.steps}
        items = (*journal.transcript, *transcript.open_results(journal))
        return [Entry(item, results[item.step_id] if item.handle else None) for item in items]

    async def shown(self, message: str, room: int) -> Shown:
        """The transcript within `room` characters, with `message` as the user's last words."""
        if self._past is None or self._past.context is not self._journal.context:
            is_large = not is_small(self.history(), QUICK_CHARS)
            self._past = await threads.work_if(is_large, partial(self._read_past, is_large))
        own = self.own()
        is_large = self._past.is_large or not is_small([entry.result for entry in own], QUICK_CHARS)
        return await threads.work_if(is_large, partial(self._shown, self._past, message, own, room))

    def _read_past(self, is_large: bool) -> _Past:
        history, context = self.history(), self._journal.context
        summary, first = (context.conversation_summary, context.covered) if context else ("", 0)
        lead = summary and summary.removesuffix(as_lines(history[first:])).rstrip("\n")
        return _Past(context, lead, transcript.read(history, first), is_large)

    def _shown(self, read: _Past, message: str, own: list[Entry], room: int) -> Shown:
        journal, history = self._journal, self.history()
        said = [Entry(Item(kind="user", text=message)), Entry(transcript.time_note(journal.inputs))]
        room -= ATTACHMENT_CHARS * len(journal.inputs.attachments)
        for_past = room - sum(map(_least, (*said, *own)))
        lead, past = _within(read.lead, read.entries, history, for_past)
        room -= len(lead) + ATTACHMENT_CHARS * sum(len(m.attachments) for m in history[_start(past) :])
        entries = transcript.with_own_ids([*past, *said, *own])
        items = list(map(_rendered, entries, _limits(entries, room)))
        returned: dict[int | None, list[Attachment]] = {
            at: m.attachments for at, m in enumerate(history) if m.role == "assistant" and m.attachments
        }
        _name_attachments(
            items, entries, {**returned, None: [a for s in journal.steps for a in s.attachments]}
        )
        if self._privacy.masking:
            items = [self._defanged(item, entry) for item, entry in zip(items, entries, strict=True)]
        return Shown(lead, items[: len(past)], items[len(past) : len(past) + 2], items[len(past) + 2 :])

    def _defanged(self, item: Item, entry: Entry) -> Item:
        if item.kind == "user" or entry.result:
            return item
        return self._privacy.defanged(item, "text", "arguments")

    def _message(self, message: Message) -> Message:
        if message.results and self._privacy.masking:
            results = [self._privacy.defanged(result, *CONTENT) for result in message.results]
            message = message.model_copy(update={"results": results})
        return self._untrusted(message, "content") if message.untrusted else message

    def _untrusted(self, value: M, *fields: str) -> M:
        return self._privacy.defanged(self._privacy.stripped(value, *fields), *fields)


def as_lines(messages: Sequence[Message]) -> str:
    return "\n".join(f"{m.role}: {labelled(m.content, m.attachments)}" for m in messages)


def least_size(message: Message) -> int:
    """The characters that it takes once its results have shrunk."""
    return sum(map(_least, transcript.read([message]))) + ATTACHMENT_CHARS * len(message.attachments)


def _output_size(entry: Entry) -> int:
    if entry.item.kind != "result":
        return 0
    return entry.item.size if entry.result else len(entry.item.text)


def _least(entry: Entry) -> int:
    item = entry.item
    if item.kind == "result":
        return ITEM_CHARS + len(item.name) + min(_output_size(entry), STUB_CHARS + 2 * ITEM_CHARS)
    if item.kind == "call":
        return ITEM_CHARS + len(item.name) + (item.size or len(as_json(item.arguments)))
    return len(item.text) + 10


def _start(past: Sequence[Entry]) -> int:
    return past[0].place or 0 if past else 2**31


def _within(lead: str, past: list[Entry], history: Sequence[Message], room: int) -> tuple[str, list[Entry]]:
    """The latest messages, where no summary has made room for all. The last exchange is only shortened."""
    messages = [list(entries) for _, entries in groupby(past, lambda entry: entry.place)]
    sizes = [
        sum(map(_least, entries)) + ATTACHMENT_CHARS * len(history[_start(entries)].attachments)
        for entries in messages
    ]
    if len(lead) + sum(sizes) <= room:
        return lead, past
    lead = shortened(lead, max(room // 2, room - sum(sizes)))
    left, dropped = sum(sizes), 0
    room -= len(lead) + STUB_CHARS
    while left > room and dropped < len(messages) - 2:
        left, dropped = left - sizes[dropped], dropped + 1
    kept = [entry for entries in messages[dropped:] for entry in entries]
    spoken = [at for at, entry in enumerate(kept) if entry.item.kind in ("user", "model", "note")]
    lengths = [len(kept[at].item.text) for at in spoken]
    for at, limit in zip(spoken, shares(lengths, room - left + sum(lengths)), strict=True):
        kept[at] = kept[at]._replace(item=kept[at].item.but(text=shortened(kept[at].item.text, limit)))
    if left > room:  # it would bring back the text that was cut
        kept = [entry for entry in kept if entry.item.kind != "reasoning"]
    return "\n".join(filter(None, [lead, f"[cut: {dropped} earlier messages]" * bool(dropped)])), kept


def _limits(entries: Sequence[Entry], room: int) -> list[int]:
    """How many characters of each entry's output are shown.

    It goes through the transcript as it grew, so what was decided for one request holds for the next. When the
    room runs out, half of it is cleared: the provider's cache is then lost once, and not in every request.
    """
    limits = list(map(_output_size, entries))
    more: dict[int, int] = {}  # what each result takes beyond its line
    latest: list[int] = []
    taken = 0
    for is_output, group in groupby(range(len(entries)), lambda at: entries[at].item.kind == "result"):
        places = list(group)
        room -= sum(_least(entries[at]) for at in places)
        if is_output:
            latest = [at for at in places if limits[at] > STUB_CHARS + 2 * ITEM_CHARS]
            more |= {at: limits[at] - STUB_CHARS for at in latest}
            taken += sum(more[at] for at in latest)
        if taken > room:
            more = _cleared(more, latest, max(room, 0))
            taken = sum(more.values())
    is_short = [limit <= STUB_CHARS + 2 * ITEM_CHARS for limit in limits]
    return [limit if is_short[at] else STUB_CHARS + more.get(at, 0) for at, limit in enumerate(limits)]


def _cleared(more: dict[int, int], latest: Sequence[int], room: int) -> dict[int, int]:
    """The latest round stays, cut if it must be. Of the others the large ones go first, and then the oldest."""
    sizes = [more[at] for at in latest]
    kept = dict(zip(latest, sizes if sum(sizes) <= room else shares(sizes, room * 2 // 3), strict=True))
    left = min(room, max(room // 2, sum(kept.values()) + room // 8)) - sum(kept.values())
    for at in sorted(more.keys() - kept.keys(), key=lambda at: (more[at] > room // 8, -at)):
        if (left := left - more[at]) < 0:
            break
        kept[at] = more[at]
    return kept


def _rendered(entry: Entry, limit: int) -> Item:
    item, result = entry.item, entry.result
    if item.kind != "result":
        return item
    if result is None:
        return item if len(item.text) <= limit else item.but(text=shortened(item.text, limit))
    if limit >= item.size and not is_stub(result):
        whole = result_text(result) if item.step_id else result.result  # another library's is text already
        return item.but(text=whole + item.text, handle="")
    return item.but(text=f"{_cut(result, limit)} {transcript.reading_on(item.handle)}{item.text}")


def _cut(result: ToolResult, limit: int) -> str:
    if limit > 2 * STUB_CHARS and not is_stub(result):
        return excerpt(result, result_text(result), limit)
    return stub(result) or result_text(result)


def _name_attachments(
    items: list[Item], entries: Sequence[Entry], returned: dict[int | None, list[Attachment]]
) -> None:
    """Name each file that a tool returned in the result that holds its digest, or else in that turn's last."""
    for place, attachments in returned.items():
        for attachment in attachments:
            results = {at: e.result for at, e in enumerate(entries) if e.place == place and e.result}
            holders = (at for at, result in results.items() if attachment.sha256 in result_text(result))
            if (at := next(holders, max(results, default=None))) is not None:
                items[at] = items[at].but(text=f"{items[at].text} {labelled('', [attachment])}")
