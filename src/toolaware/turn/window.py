"""What a model is shown of the transcript: all of it, less secrets, as far as the budget goes."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, as_json, is_small, shares
from toolaware.dto import Attachment, ContextBundle, Document, Item, Message, ToolResult
from toolaware.notices.catalogue import Words
from toolaware.trust.fields import HANDLE_START
from toolaware.turn import transcript
from toolaware.turn.attachments import ATTACHMENT_CHARS, labelled
from toolaware.turn.budget import ITEM_CHARS, STUB_CHARS, excerpt, is_stub, result_text, shortened, stub
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import CONTENT, Privacy

M = TypeVar("M", bound=BaseModel)

_SHORT_CHARS = STUB_CHARS + 2 * ITEM_CHARS  # no longer than an old result with the note of its cut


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
        return any(item.handle or HANDLE_START in item.text for item in (*self.past, *self.own))


class _Piece:
    """An entry, measured once. `least` is the characters that it takes once its `output` has shrunk."""

    def __init__(self, item: Item, result: ToolResult | None = None, place: int | None = None) -> None:
        self.item, self.result, self.place = item, result, place
        self.last = -1, item  # the limit with which it was last shown, and how
        self.is_output = item.kind == "result"
        self.output, self.least = 0, len(item.text) + 10
        if item.kind == "result":
            self.output = item.size if result else len(item.text)
            self.least = ITEM_CHARS + len(item.name) + min(self.output, _SHORT_CHARS)
        elif item.kind == "call":
            self.least = ITEM_CHARS + len(item.name) + (item.size or len(as_json(item.arguments)))

    def shown(self, limit: int) -> Item:
        """With so many characters of its output."""
        last = self.last = limit, _rendered(self.item, self.result, limit) if self.is_output else self.item
        return last[1]


class _Past(NamedTuple):
    """The history from some message on. `sizes` has the least that each message takes, by its place."""

    pieces: list[_Piece]
    sizes: list[int]
    is_large: bool


class Window:
    """The history and the documents are each cleaned once: at first use, or ahead of that and off the event loop."""

    def __init__(self, journal: Journal, privacy: Privacy, words: Words) -> None:
        self._journal, self._privacy, self._words = journal, privacy, words
        self._history: list[Message] | None = None
        self._documents: list[Document] | None = None
        self._past: dict[int, _Past] = {}  # by its first message
        self._pieces: dict[int, _Piece] = {}  # this turn's, by their place in it
        self._lead: tuple[ContextBundle | None, str] = None, ""

    def history(self) -> list[Message]:
        if self._history is None:
            notice = self._words.say("failure.model_refused")
            history = transcript.without_refused(self._journal.inputs.history, notice)
            self._history = list(map(self._message, history)) if self._may_change(history) else history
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

    async def past(self, first: int = 0) -> _Past:
        if first not in self._past:
            history = self.history()
            is_large = not is_small(history, QUICK_CHARS)
            self._past[first] = await threads.work_if(is_large, partial(_read, history, first, is_large))
        return self._past[first]

    async def shown(self, said: list[Item], room: int) -> Shown:
        """The transcript within `room` characters, with this turn opened by `said`."""
        context = self._journal.context
        past, own = await self.past(context.covered if context else 0), self._own()
        is_large = past.is_large or sum([piece.output for piece in own]) > QUICK_CHARS
        return await threads.work_if(is_large, partial(self._shown, past, said, own, room))

    def _own(self) -> list[_Piece]:
        """This turn's items, with a result for each call."""
        journal, defanged = self._journal, self._privacy.defanged
        results = {step.id: defanged(step.outcome(), *CONTENT) for step in journal.steps}
        items = (*journal.transcript, *transcript.open_results(journal))
        pieces = []
        for at, item in enumerate(items):
            result, piece = results[item.step_id] if item.handle else None, self._pieces.get(at)
            if not (piece and piece.item is item and piece.result is result):
                piece = self._pieces[at] = _Piece(item, result)
            pieces.append(piece)
        return pieces

    def _summary(self) -> str:
        """What the broker's summary says beyond the messages that are shown anyway."""
        context = self._journal.context
        if context and context is not self._lead[0]:
            lines = as_lines(self.history()[context.covered :])
            self._lead = context, context.conversation_summary.removesuffix(lines).rstrip("\n")
        return self._lead[1]

    def _shown(self, read: _Past, said: list[Item], own: list[_Piece], room: int) -> Shown:
        journal, history = self._journal, self.history()
        own = [*map(_Piece, said), *own]
        room -= ATTACHMENT_CHARS * len(journal.inputs.attachments)
        lead, past = _within(self._summary(), read, room - sum(piece.least for piece in own))
        kept = history[past[0].place :] if past else ()
        room -= len(lead) + ATTACHMENT_CHARS * sum([len(message.attachments) for message in kept])
        pieces = [*past, *own]
        # A result is written out again only when its limit changes, also from one turn to the next.
        limits = zip(pieces, _limits(pieces, room), strict=True)
        items = [
            last[1] if (last := piece.last)[0] == limit else piece.shown(limit) for piece, limit in limits
        ]
        items = transcript.with_own_ids(items)
        returned: dict[int | None, list[Attachment]] = {
            at: m.attachments for at, m in enumerate(history) if m.role == "assistant" and m.attachments
        }
        returned[None] = [each for step in journal.steps for each in step.attachments]
        _name_attachments(items, pieces, returned)
        if self._privacy.masking:
            items = list(map(self._defanged, items, pieces))
        return Shown(lead, items[: len(past)], items[len(past) : len(past) + 2], items[len(past) + 2 :])

    def _defanged(self, item: Item, piece: _Piece) -> Item:
        if item.kind == "user" or piece.result:
            return item
        return self._privacy.defanged(item, "text", "arguments")

    def _may_change(self, history: list[Message]) -> bool:
        """Most histories are shown as they are, and one pass over all their texts tells so."""
        if self._privacy.masking or [1 for m in history for result in m.results if result.untrusted_fields]:
            return True
        # A text in front would make it a command line.
        texts = [None, *[m.content for m in history if m.untrusted]]
        return len(texts) > 1 and self._privacy.vault.strip_secrets(texts) != texts

    def _message(self, message: Message) -> Message:
        if any(self._privacy.masking or result.untrusted_fields for result in message.results):
            results = list(map(self._privacy.for_phases, message.results))
            message = message.model_copy(update={"results": results})
        return self._untrusted(message, "content") if message.untrusted else message

    def _untrusted(self, value: M, *fields: str) -> M:
        return self._privacy.defanged(self._privacy.stripped(value, *fields), *fields)


def as_lines(messages: Sequence[Message]) -> str:
    return "\n".join(
        [f"{m.role}: {labelled(m.content, m.attachments) if m.attachments else m.content}" for m in messages]
    )


def _read(history: Sequence[Message], first: int, is_large: bool) -> _Past:
    pieces, sizes = [], [0] * len(history)
    for entry in transcript.read(history, first):
        piece = entry.piece = entry.piece or _Piece(entry.item, entry.result, entry.place)
        place = entry.place or 0
        sizes[place] = (sizes[place] or ATTACHMENT_CHARS * len(history[place].attachments)) + piece.least
        pieces.append(piece)
    return _Past(pieces, sizes, is_large)


def _within(lead: str, past: _Past, room: int) -> tuple[str, list[_Piece]]:
    """The latest messages, where no summary has made room for all. The last exchange is only shortened."""
    left, dropped = sum(past.sizes), 0
    if len(lead) + left <= room:
        return lead, past.pieces
    lead = shortened(lead, max(room // 2, room - left))
    room -= len(lead) + STUB_CHARS
    places = [place for place, size in enumerate(past.sizes) if size]
    while left > room and dropped < len(places) - 2:
        left, dropped = left - past.sizes[places[dropped]], dropped + 1
    kept = [piece for piece in past.pieces if (piece.place or 0) >= places[dropped]]
    spoken = [at for at, piece in enumerate(kept) if piece.item.kind in ("user", "model", "note")]
    lengths = [len(kept[at].item.text) for at in spoken]
    for at, limit in zip(spoken, shares(lengths, room - left + sum(lengths)), strict=True):
        piece = kept[at]
        kept[at] = _Piece(piece.item.but(text=shortened(piece.item.text, limit)), piece.result, piece.place)
    if left > room:  # it would bring back the text that was cut
        kept = [piece for piece in kept if piece.item.kind != "reasoning"]
    return "\n".join(filter(None, [lead, f"[cut: {dropped} earlier messages]" * bool(dropped)])), kept


def _limits(pieces: Sequence[_Piece], room: int) -> list[int]:
    """How many characters of each piece's output are shown.

    It goes through the transcript as it grew, so what was decided for one request holds for the next. When the
    room runs out, half of it is cleared: the provider's cache is then lost once, and not in every request.
    """
    limits = [piece.output for piece in pieces]
    more: dict[int, int] = {}  # what each result takes beyond its line
    latest: list[int] = []
    taken = 0
    at = 0
    for is_output, group in groupby(pieces, attrgetter("is_output")):
        latest = [] if is_output else latest
        for piece in group:
            room -= piece.least
            if piece.output > _SHORT_CHARS:
                latest.append(at)
                more[at] = piece.output - STUB_CHARS
                taken += more[at]
            at += 1
        if taken > room:
            more = _cleared(more, latest, max(room, 0))
            taken = sum(more.values())
    return [
        limit if limit <= _SHORT_CHARS else STUB_CHARS + more.get(at, 0) for at, limit in enumerate(limits)
    ]


def _cleared(more: dict[int, int], latest: Sequence[int], room: int) -> dict[int, int]:
    """The latest round stays, cut if it must be. Of the others the large ones go first, and then the oldest."""
    sizes = [more[at] for at in latest]
    kept = dict(zip(latest, sizes if sum(sizes) <= room else shares(sizes, room * 2 // 3), strict=True))
    left = min(room, max(room // 2, sum(kept.values()) + room // 8)) - sum(kept.values())
    for _, _, at in sorted([(more[at] > room // 8, -at, at) for at in more.keys() - kept.keys()]):
        if (left := left - more[at]) < 0:
            break
        kept[at] = more[at]
    return kept


def _rendered(item: Item, result: ToolResult | None, limit: int) -> Item:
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
    items: list[Item], pieces: Sequence[_Piece], returned: dict[int | None, list[Attachment]]
) -> None:
    """Name each file that a tool returned in the result that holds its digest, or else in that turn's last."""
    for place, attachments in returned.items():
        for attachment in attachments:
            results = {at: p.result for at, p in enumerate(pieces) if p.place == place and p.result}
            holders = (at for at, result in results.items() if attachment.sha256 in result_text(result))
            if (at := next(holders, max(results, default=None))) is not None:
                items[at] = items[at].but(text=f"{items[at].text} {labelled('', [attachment])}")
