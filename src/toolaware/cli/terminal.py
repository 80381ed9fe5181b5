"""The only way to the screen. No text that passes here can carry an escape or markup."""

import errno
import io
import json
import re
import sys
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

LABEL_WIDTH = 12

# Controls but for tab and newline, bidi overrides and isolates, and lone surrogates. Each is replaced by
# itself, so it does not matter where a stream is split.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Python calls these printable, but they draw nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, "The reader has left.")


_data: TextIO
_out: Console
_err: Console
_mid_line = False


def attach(as_json: bool) -> None:
    """Take the streams as they are now. With `as_json`, standard output is kept for `emit`."""
    global _data, _out, _err, _mid_line
    for stream, errors in ((sys.stdin, "replace"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    _data, _err, _mid_line = sys.stdout, _Console(file=sys.stderr, soft_wrap=True), False
    _out = _err if as_json else _Console(file=sys.stdout, soft_wrap=True)


def _text(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", "")), style)


def exact(value: Any, indent: int | None = None) -> str:
    """`value` as JSON in which every character can be seen."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    return "".join(
        c if c == "\n" or (c.isprintable() and not _BLANK.match(c)) else json.dumps(c)[1:-1] for c in text
    )


def write(text: str, style: str = "") -> None:
    """A piece of a line."""
    global _mid_line
    if text:
        _out.print(_text(text, style), end="")
        _mid_line = not text.endswith("\n")


def end_line() -> None:
    if _mid_line:
        write("\n")


def say(text: str = "", style: str = "") -> None:
    """A line of its own."""
    end_line()
    _out.print(_text(text, style))


def note(text: str, style: str = "yellow") -> None:
    """A line on standard error."""
    if not _out.quiet:
        end_line()
    _err.print(_text(text, style))


def field(label: str, text: str, style: str = "") -> None:
    """`text` wrapped beside a label, so that none of its lines can pass for a label."""
    end_line()
    for line in _text(text, style).wrap(_out, max(_out.width - LABEL_WIDTH, 20), overflow="fold"):
        line = Text.assemble(_text(f"{label:{LABEL_WIDTH - 1}} ", "bold"), line)
        line.rstrip()
        _out.print(line)
        label = ""


def ask(prompt: str) -> str | None:
    """The next line of input, or `None` at its end."""
    global _mid_line
    end_line()
    write(prompt, "bold")
    line = sys.stdin.readline().removeprefix("\ufeff")  # a file that is piped in may have a BOM
    if line.endswith("\n") and interactive():
        _mid_line = False
    else:  # no terminal echoed it
        write(f"{line.rstrip()}\n")
    return line.strip() if line else None


def interactive() -> bool:
    return sys.stdin.isatty()


def emit(value: Any, indent: int | None = None) -> None:
    """JSON on standard output: ASCII, and by default one line unless a person is reading."""
    print(json.dumps(value, indent=2 if _data.isatty() else indent), file=_data, flush=True)


def short(text: str, limit: int) -> str:
    """The start of `text`, on one line."""
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
