"""A host's own history, in whatever shape its chat library stores it, as `Message`s."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from pydantic import ValidationError

from toolaware._support.json_values import cut, normalise
from toolaware.dto import Attachment, Message, ToolResult
from toolaware.dto.attachments import MEDIA_TYPES
from toolaware.dto.messages import Role
from toolaware.history.blocks import (
    Content,
    Fields,
    NoText,
    fields_of,
    first,
    folded,
    holds_more,
    output_text,
)
from toolaware.inputs import MAX_MESSAGE_CHARS, Refusal
from toolaware.turn.budget import STUB_CHARS
from toolaware.turn.journal import is_instruction

MAX_HISTORY_MESSAGES = 2_000
MAX_HISTORY_CHARS = 1_000_000
MAX_HISTORY_RESULT_CHARS = 2_000_000

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "chatbot", "response"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "data", "activity"), "tool"),
}
_PROMPTS: dict[str, Role] = {"userprompt": "user", "systemprompt": "system", "instruction": "system"}
_NOT_MESSAGES = {"reasoning", "functioncall", "remove"}
_BODIES = ("parts", "blocks", "contentblocks", "content", "text")
_FILE_LISTS = ("experimentalattachments", "attachments")
_READ = {*_BODIES, *_FILE_LISTS, "toolinvocations", "refusal", "audio"}


def read_history(history: Iterable[Any] | None) -> list[Message]:
    """`Message`s from ours or the SDKs'. Past the limits the oldest are dropped, and that is stated."""
    if isinstance(history, str | bytes | Mapping):
        raise Refusal("invalid_history", detail="The history must be a list of messages.")
    items = list(history or ())
    kept: list[Message] = []
    room, position = MAX_HISTORY_CHARS, len(items)
    for_results = MAX_HISTORY_RESULT_CHARS
    while position and room > 0 and len(kept) < MAX_HISTORY_MESSAGES:
        position -= 1
        for message in reversed(list(_messages(items[position], position))):
            content = cut(message.content, MAX_MESSAGE_CHARS)
            room -= len(content)
            if content is not message.content:  # a reply that is cut can no longer be known as a trusted one
                untrusted = message.untrusted or message.role == "assistant"
                message = Message(message.role, content, untrusted, message.results, message.attachments)
            if message.results:
                message, for_results = _with_plain_results(message, for_results)
            kept.append(message)
    if position:
        # What is kept may have been made from a tool message that is dropped.
        dropped = [message for at, item in enumerate(items[:position]) for message in _messages(item, at)]
        marked = any(message.untrusted or message.attachments for message in dropped)
        kept.append(Message("system", f"[cut: {position:,} earlier messages]", marked))
        if prompt := [message.content for message in takewhile(is_instruction, dropped)]:  # the host's
            kept.append(Message("system", cut("\n\n".join(prompt), MAX_MESSAGE_CHARS)))
    return kept[::-1]


def latest_results(of_each: Iterable[list[ToolResult]]) -> list[ToolResult]:
    """Of each message's results, those that `{{prev.s1}}` reaches."""
    return next((each for each in reversed(list(of_each)) if any(result.success for result in each)), [])


def _with_plain_results(message: Message, room: int) -> tuple[Message, int]:
    """The message with its results as bounded JSON, each cut stated in place, and the room that is left."""
    results = []
    for result in message.results:
        value, size = normalise(result.result, max(room, STUB_CHARS))
        results.append(result.model_copy(update={"args": normalise(result.args)[0], "result": value}))
        room -= size
    return message.model_copy(update={"results": results}), room


def _messages(item: Any, position: int) -> list[Message]:
    if isinstance(item, Message):
        return [item] if item.content.strip() or item.untrusted or item.results or item.attachments else []
    fields = _unwrapped(item)
    # LangChain's types are class names, such as "AIMessageChunk".
    named = folded(first(fields, "role", "type", "kind")).removesuffix("chunk").removesuffix("message")
    try:
        if named in _NOT_MESSAGES:
            return []
        if named == "request":
            return list(_request(fields))
        if named in _ROLES and fields.get("type") != "additional_tools":
            return list(_said(_ROLES[named], fields))
    except (NoText, RecursionError):
        raise Refusal(
            "invalid_history",
            detail=f"History item {position} has no text that can be found. Put it in `content`.",
        ) from None
    kind = str(fields.get("type") or "")
    is_item = kind and named and (fields.get("role") is None or kind == "additional_tools")
    if is_item and (kind.endswith(("_call", "_output")) or first(fields, *_BODIES) is None):
        # One of the Responses API's many items that are no message. All can carry text from outside.
        output = first(fields, "output", "outputs", "results", "error")
        result = fields.get("result") if kind.endswith("_output") else None  # in a call, it is an image
        return [Message("tool", output_text(result if output is None else output) or f"[{cut(kind, 100)}]")]
    raise Refusal(
        "invalid_history", detail=f"History item {position} needs a role (user, assistant, tool or system)."
    )


def _unwrapped(item: Any) -> Fields:
    """The item's fields, out of the three forms that LangChain wraps them in."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return {"role": item[0], "content": item[1]}
    fields = fields_of(item) or {}
    if "lc" in fields and isinstance(path := fields.get("id"), list) and path:
        inner, kind = fields_of(fields.get("kwargs")), path[-1]
    elif "type" in fields and "role" not in fields:
        inner, kind = fields_of(fields.get("data")), fields["type"]
    else:
        return fields
    return fields if inner is None else {**fields, "id": None, "data": None, **inner, "type": kind}


def _request(fields: Fields) -> Iterator[Message]:
    """In a request of pydantic-ai's, each part has an author of its own."""
    if not isinstance(parts := fields.get("parts"), list | tuple):
        raise NoText
    for part in parts:
        inner = fields_of(part) or {}
        if role := _PROMPTS.get(folded(inner.get("partkind"))):
            yield from _said(role, inner)
        else:
            content = Content([part])
            yield from (Message("tool", text) for text in (*content.outputs, *content.words))


def _said(role: Role, fields: Fields) -> Iterator[Message]:
    """The tool output that a message carries, and then its own text, to which nothing is ever added."""
    bodies = [fields[name] for name in _BODIES if fields.get(name) is not None]
    if role == "tool":
        yield Message(
            "tool", output_text(next(filter(None, bodies), first(fields, *_BODIES, "output", "result")))
        )
        return
    if not (_READ | {"toolcalls", "functioncall"}) & fields.keys():
        raise NoText
    if attachments := _attachments(fields.get("attachments")):
        fields = {**fields, "attachments": None}
    content = _content(bodies, fields)
    yield from (Message("tool", output) for output in content.outputs)
    text = "\n".join(filter(None, content.words))
    results = _results(fields.get("results"))
    untrusted = content.cites or _is_marked({**fields, "results": None} if results else fields)
    if not text.strip() and content.attached:
        text = " ".join(content.attached)
    if text.strip() or untrusted or results or attachments:
        yield Message(role, text, untrusted, results, attachments)


def _attachments(given: Any) -> list[Attachment]:
    """`Message.attachments` as JSON. Anything else under that name is another library's list of files."""
    try:
        read = [Attachment.model_validate(each) for each in _listed(given)]
    except ValidationError:
        return []
    return read if all(each.media_type in MEDIA_TYPES for each in read) else []


def _results(given: Any) -> list[ToolResult]:
    """`Message.results` as JSON. Anything else under that name is a field that we cannot read."""
    try:
        return [ToolResult.model_validate(each) for each in _listed(given)]
    except ValidationError:
        return []


def _content(bodies: list[Any], fields: Fields) -> Content:
    """Vercel's messages hold their text and their results twice, in `parts` and beside them."""
    audio = fields_of(fields.get("audio")) or {}
    content, beside = Content(), Content([fields.get("refusal"), audio.get("transcript")])
    for call in _listed(fields.get("toolinvocations")):
        beside.add_call(call)
    for file in (file for name in _FILE_LISTS for file in _listed(fields.get(name))):
        beside.add_file(fields_of(file) or {})
    for other in (*map(Content, bodies), beside):
        known = set(content.outputs)
        content.outputs += [output for output in other.outputs if output not in known]
        content.words = content.words if any(content.words) else other.words
        content.attached += other.attached
        content.cites |= other.cites
    return content


def _listed(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value] if value else []


def _is_marked(fields: Fields) -> bool:
    """Where the host keeps no mark of ours, a field that we cannot read may be what the message was made from."""
    places = (fields_of(fields.get(name)) for name in ("metadata", "responsemetadata", "additionalkwargs"))
    if any(place and place.get("untrusted") for place in (fields, *places)):
        return True
    return "untrusted" not in fields and holds_more(fields, _READ)
