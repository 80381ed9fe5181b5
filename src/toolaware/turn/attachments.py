"""Which attachments a model is sent, and with which message.

A prompt names an attachment by its label, so it goes wherever a template, built in or not, shows its message.
"""

from collections.abc import Iterable, Iterator, Sequence

from toolaware._support import threads
from toolaware._support.json_values import as_json
from toolaware.dto import Attachment, Item, Message
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS
from toolaware.llm.port import LLMRequest
from toolaware.turn.journal import Journal

ATTACHMENT_CHARS = 3_000  # what one takes of a prompt's budget
UNSEEN = "(You are not shown these attachments. Say so if that bears on the answer: {})"


def label(attachment: Attachment) -> str:
    name = f" {as_json(attachment.name)}" if attachment.name else ""
    if not attachment.data:
        return f"[attachment, no longer shown: {attachment.media_type}{name}]"
    return f"[attachment {attachment.sha256[:8]}: {attachment.media_type}{name}]"


def labelled(text: str, attachments: Sequence[Attachment]) -> str:
    return "\n".join(filter(None, [text, *map(label, attachments)])) if attachments else text


def fitting(attachments: Iterable[Attachment]) -> Iterator[Attachment]:
    """The first ones, as far as one request holds them."""
    size = 0
    for count, attachment in enumerate(attachments):
        if count == MAX_ATTACHMENTS or (size := size + len(attachment.data)) > MAX_ATTACHMENT_BYTES:
            return
        yield attachment


def with_latest(history: list[Message], own: Sequence[Attachment]) -> list[Message]:
    """`history` without the bytes that no request of this turn could hold."""
    if not [message for message in history if message.attachments]:
        return history
    latest = (each for message in reversed(history) for each in reversed(message.attachments) if each.data)
    kept = set(map(id, fitting([*own, *latest])))

    def trimmed(message: Message) -> Message:
        attachments = [each if id(each) in kept else each.emptied() for each in message.attachments]
        return message.model_copy(update={"attachments": attachments})

    return [trimmed(message) if message.attachments else message for message in history]


async def with_digests(attachments: Sequence[Attachment]) -> None:
    """Work out off the event loop the digests that each then keeps."""
    await threads.work_if(bool(attachments), lambda: [each.sha256 for each in attachments])


def attach(items: list[Item], journal: Journal, phase: str, reads: bool) -> list[Item]:
    """`items` with this turn's attachments, and the earlier ones that they name. A note says which are left out."""
    own = journal.inputs.attachments
    of_tools = [each for step in reversed(journal.steps) for each in reversed(step.attachments)]
    earlier = [
        each for m in reversed(journal.inputs.history) for each in reversed(m.attachments) if each.data
    ]
    if phase in ("broker", "cross_check") or not (own or of_tools or earlier):
        return items
    if phase == "summarizer":
        own, earlier = [], []
    holders = [at for at, item in enumerate(items) if item.kind in ("user", "result")]
    places: dict[Attachment, int] = {}
    for attachment in (*reversed(own), *of_tools, *earlier):
        named = [at for at in holders if label(attachment) in items[at].text]
        if attachment in own or attachment in of_tools:
            places.setdefault(attachment, (named or holders)[-1])
        elif named:
            places.setdefault(attachment, named[0])
    sent = list(fitting(places))[::-1] if reads else []
    return _with(items, {each: places[each] for each in sent}, [each for each in places if each not in sent])


def without_attachments(request: LLMRequest) -> LLMRequest:
    return request.with_transcript(_with(request.transcript, {}, request.attachments))


def _with(items: Sequence[Item], places: dict[Attachment, int], left_out: Sequence[Attachment]) -> list[Item]:
    placed = [
        item.but(attachments=tuple(each for each in places if places[each] == at))
        for at, item in enumerate(items)
    ]
    unseen = UNSEEN.format(" ".join(map(label, left_out)))
    return [*placed, Item(kind="note", text=unseen)] if left_out else placed
