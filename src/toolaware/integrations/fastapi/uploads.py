"""The files in a JSON body. They are set aside as the body arrives, so that no parser has to read them."""

import base64
import json
import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from toolaware import Attachment
from toolaware.dto.attachments import MAX_ATTACHMENTS, MAX_NAME_CHARS
from toolaware.integrations.fastapi.problems import Problem, check_size
from toolaware.integrations.front_ends import File
from toolaware.integrations.json_pieces import SMALL_CHARS, aside, cut
from toolaware.notices import Words

EACH = "*"  # in a path: every item of a list
_SHORTEST = 1024  # a shorter text stays in the body
_LOOKBACK = 2048  # more than a match of `_start`, with what it looks ahead at
_IN_A_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(rb"\\(?:u[0-9A-Fa-f]{0,3})?\Z")


@dataclass(frozen=True)
class Room:
    """What a body may hold: `other` bytes, and at `path` the files of so many `messages`, `files` bytes for each."""

    other: int
    files: int = 0
    path: tuple[str, ...] = ()
    messages: int = 1

    @property
    def encoded(self) -> int:
        """The files of one message as base64 in JSON. Some writers escape `/` or `+`."""
        return self.files * 3 // 2

    @property
    def whole(self) -> int:
        return self.other + self.encoded * self.messages

    def check(self, size: int) -> None:
        if self.files and size > self.whole:
            limits = f"{self.files:,} bytes of files in a message, and {self.other:,} bytes besides"
            raise Problem(413, "body_too_large", f"The body is over the limit of {limits}.")
        check_size(size, self.whole)


class Uploads:
    """Splits a body into long texts of base64 and the `rest`, in which a name stands for each.

    Only the latest are kept, as many as one message may have: those of a thread's earlier messages are not needed.
    """

    def __init__(self, room: Room) -> None:
        self._room, self._mark = room, secrets.token_hex(8)
        key = re.escape(room.path[-1]).encode()
        self._start = re.compile(
            rb'"%b"\s{0,64}:\s{0,64}"(?:data:[^",]{0,300},)?(?=[\w+/=\\-]{%d})' % (key, _SHORTEST)
        )
        self._rest, self._unread = bytearray(), b""
        self._texts: dict[str, list[bytes]] = {}
        self._oldest: deque[str] = deque()
        self._open: str | None = None
        self._count = self._kept = 0

    def feed(self, piece: bytes) -> None:
        """Take the next piece. A body with too much besides files is refused as soon as that shows."""
        data, at = self._unread + piece, 0
        while True:
            if self._open:
                end = _end_of_string(data, at)
                self._keep(self._open, data[at:end])
                if data[(at := end) : end + 1] != b'"':
                    break
                self._open = None
            elif found := self._start.search(data, at):
                self._count += 1
                self._open = f"{self._mark}{self._count:08x}"
                self._texts[self._open] = []
                self._oldest.append(self._open)
                self._rest += data[at : found.end()] + self._open.encode()
                at = found.end()
            else:
                self._rest += data[at : (at := max(at, len(data) - _LOOKBACK))]
                break
        self._unread = data[at:]
        check_size(len(self._rest), self._room.other)

    def _keep(self, name: str, piece: bytes) -> None:
        if name in self._texts:
            self._texts[name].append(piece)
            self._kept += len(piece)
        while self._kept > max(self._room.encoded, self._room.other):
            self._kept -= sum(map(len, self._texts.pop(self._oldest.popleft())))

    def rest(self) -> bytes:
        check_size(len(self._rest) + len(self._unread), self._room.other)
        return bytes(self._rest + self._unread)

    def put_back(self, body: Any) -> None:
        """Return to `body` each text that is no file by its place, and count it against the limit of the rest."""
        size, key = len(self._rest), self._room.path[-1]
        files, todo = set(map(id, _at(body, self._room.path[:-1]))), [body] * bool(self._count)
        while todo:
            node = todo.pop()
            todo += (
                n for n in (node.values() if isinstance(node, dict) else node) if isinstance(n, dict | list)
            )
            for field, text in node.items() if isinstance(node, dict) else ():
                if isinstance(text, str) and self._mark in text and not (field == key and id(node) in files):
                    lead, _, number = text.partition(self._mark)
                    pieces = self._texts.get(self._mark + number)
                    size += self._room.whole if pieces is None else sum(map(len, pieces))
                    check_size(size, self._room.other)
                    node[field] = lead + json.loads(b'"%b"' % b"".join(pieces or ()))

    def pieces(self, text: str) -> Iterable[bytes] | None:
        """The pieces of a file's base64; `None` if there was no room for them."""
        if not text.startswith(self._mark):
            return cut(text.encode(errors="replace"))
        return _unescaped(self._texts[text]) if text in self._texts else None


async def decoded(
    files: Sequence[File], uploads: Uploads | None, limit: int, words: Words
) -> list[Attachment]:
    """The files as attachments, of `limit` bytes together at most."""
    megabytes = limit // 10**6 if limit % 10**6 == 0 else limit / 10**6
    message = words.say("refusal.attachments_too_large", count=MAX_ATTACHMENTS, megabytes=megabytes)
    too_large = Problem(413, "attachments_too_large", message)

    def decode() -> list[Attachment]:
        attachments, left = [], limit
        for number, file in enumerate(files, 1):
            pieces = uploads.pieces(file.data) if uploads else cut(file.data.encode(errors="replace"))
            if pieces is None:
                raise too_large
            if len(file.name or "") > MAX_NAME_CHARS:
                fault = f"The name of attachment {number} has more than {MAX_NAME_CHARS} characters."
                raise Problem(422, "invalid_attachment", fault)
            try:
                data = b"".join(_from_base64(pieces))
            except ValueError:
                raise Problem(422, "invalid_attachment", f"Attachment {number} is not base64.") from None
            if (left := left - len(data)) < 0:
                raise too_large
            name = file.name and file.name.encode(errors="replace").decode()
            attachments.append(Attachment(data=data, media_type=file.media_type, name=name))
            hash(attachments[-1])  # its digest is kept, and would otherwise be worked out on the event loop
        return attachments

    if len(files) > MAX_ATTACHMENTS:
        raise too_large
    return await aside(not uploads and sum(len(file.data) for file in files) <= SMALL_CHARS, decode)


def _end_of_string(data: bytes, at: int) -> int:
    """The place of the closing quote, or of the first byte that cannot be judged yet."""
    end = len(data) if (quote := data.find(b'"', at)) < 0 else quote
    escaped = _IN_A_STRING.match(data, at) if data.find(b"\\", at, end) >= 0 else None
    return escaped.end() if escaped else end


def _at(node: Any, path: Sequence[str]) -> Iterator[Any]:
    if not path:
        yield node
    elif path[0] == EACH and isinstance(node, list):
        for item in node:
            yield from _at(item, path[1:])
    elif path[0] != EACH and isinstance(node, dict):
        yield from _at(node.get(path[0]), path[1:])


def _unescaped(pieces: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for piece in pieces:
        text = held + piece
        unfinished = _UNFINISHED_ESCAPE.search(text, max(len(text) - 5, 0))
        text, held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, b"")
        yield json.loads(b'"%b"' % text).encode() if b"\\" in text else text
    yield held


def _from_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Either alphabet. Only the last group of four may be padded, so that one is always held back."""
    held = b""
    for piece in pieces:
        text = held + piece
        ready = max(len(text) - 1, 0) // 4 * 4
        text, held = text[:ready], text[ready:]
        if b"=" in text:
            raise ValueError
        yield base64.b64decode(text, b"-_", validate=True)
    yield base64.b64decode(held, b"-_", validate=True)
