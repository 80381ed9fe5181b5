"""Which attachments a model is sent, and with which message.

A prompt names an attachment by its label, so it goes wherever a template, built in or not, shows its message.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from toolaware._support import threads
from toolaware._support.json_values import as_json
from toolaware.dto import Attachment, Message
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS
from toolaware.llm.port import LLMRequest, PromptMessage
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
    if not any(message.attachments for message in history):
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


def attach(request: LLMRequest, journal: Journal, reads: bool) -> LLMRequest:
    """`request` with this turn's attachments, and the earlier ones that it names. It says which are left out."""
    own = journal.inputs.attachments
    of_tools = [each for step in reversed(journal.steps) for each in reversed(step.attachments)]
    earlier = [
        each for m in reversed(journal.inputs.history) for each in reversed(m.attachments) if each.data
    ]
    if request.phase in ("broker", "cross_check") or not (own or of_tools or earlier):
        return request
    if request.phase == "summarizer":
        own, earlier = [], []
    last, places = len(request.messages) - 1, dict[Attachment, int]()
    for attachment in (*reversed(own), *of_tools):
        places.setdefault(attachment, last)
    for attachment in earlier:
        name = label(attachment)
        named = (at for at, (role, text) in enumerate(request.messages) if role == "user" and name in text)
        if (place := next(named, 0 if name in request.system else None)) is not None:
            places.setdefault(attachment, place)
    sent = list(fitting(places))[::-1] if reads else []
    return _with(
        request, {each: places[each] for each in sent}, [each for each in places if each not in sent]
    )


def without_attachments(request: LLMRequest) -> LLMRequest:
    return _with(request, {}, request.attachments)


def _with(request: LLMRequest, places: dict[Attachment, int], left_out: Sequence[Attachment]) -> LLMRequest:
    *messages, (role, text) = request.messages
    if left_out:
        text = f"{text}\n\n{UNSEEN.format(' '.join(map(label, left_out)))}"
    return replace(
        request,
        messages=(*messages, PromptMessage(role, text)),
        attachments=tuple(sent := sorted(places, key=places.__getitem__)),
        attached_to=tuple(places[each] for each in sent),
    )
