"""Tool calls in the markup of open models' chat templates, which reach us where a server does not parse them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolaware._support import exact_json

TOKEN = r"<[|\uff5c][\w\u2581:./-]{1,40}[|\uff5c]>"  # a control token; DeepSeek's have wide bars

_NAME = r"[\w.-]{1,200}+"
_PREFIX = r"(?:\w{1,20}:|[|\uff5c]DSML[|\uff5c])?"
_WRAPPER = rf"{_PREFIX}(?:tool_calls?|function_calls?|TOOLCALL)>"
_ELEMENT = rf"""<{_PREFIX}(?:function=|(?:invoke|function)[ ]name=)["']?(?P<name>{_NAME})["']?>"""
_RECIPIENT = rf"(?:<\|start\|>assistant|<\|channel\|>\w{{1,20}})[ ]to=(?:functions\.)?(?P<to>{_NAME})"
_OPENER = rf"""<{_WRAPPER}|\[TOOL_CALLS\]|<\|tool_call>|<start_function_call>
    |<[|\uff5c](?:tool[_\u2581]calls?(?:(?:_section)?[_\u2581](?:begin|start))?|python_(?:tag|start)
    |START_ACTION|action_start)[|\uff5c]>"""
_BEGINS_PYTHON = rf"{_NAME}\(\s*+(?:\w+\s*=|\))"

START = re.compile(f"{_OPENER}|{_ELEMENT}|{_RECIPIENT}", re.VERBOSE)
BARE = re.compile(rf"\[(?={_BEGINS_PYTHON})")  # Llama's list of calls has no mark, and is the whole answer

_OPENS = re.compile(rf"{_OPENER}|[\[,](?=\s*+{_BEGINS_PYTHON})", re.VERBOSE)
_FILLER = re.compile(
    rf"\s+|[\],;]|```(?:json)?|</{_WRAPPER}|</s>|<tool_call\|>|<turn\|>|<end_function_call>|{TOKEN}"
)
_ELEMENT_HEAD = re.compile(_ELEMENT)
_ELEMENT_END = re.compile(rf"\s*+</{_PREFIX}(?:function|invoke|tool_call)>")
_PARAMETER = re.compile(
    rf"""\s*+(?:<{_PREFIX}param(?:eter)?(?P<form>=|[ ]name=)["']?(?P<key>[^"'<>\n]{{1,200}})["']?
    (?:[ ]string="(?P<is_text>true|false)")?>|<arg_key>(?P<arg>[^<>\n]{{1,200}})</arg_key>\s*+<arg_value>)""",
    re.VERBOSE,
)
_VALUE_EDGE = re.compile(
    rf"(</{_PREFIX}(?:param|parameter|arg_value)>)|<{_PREFIX}param(?:eter)?(?:=| name=)|<arg_key>"
)
_RECIPIENT_HEAD = re.compile(rf"{_RECIPIENT}(?:(?!<\|message\|>).){{0,80}}(?:<\|message\|>)?\s*")
_PAIRS_HEAD = re.compile(rf"({_NAME})(?=\s*+(?:<arg_key>|</tool_call>))")
_JSON_HEAD = re.compile(
    rf"""(?:function{TOKEN}|functions\.)?({_NAME})(?::\d+)?
    (?:\[CALL_ID\]\w+|\[ARGS\]|{TOKEN}|```json|\s)*+(?=\{{)""",
    re.VERBOSE,
)
_PYTHON_HEAD = re.compile(rf"(?={_BEGINS_PYTHON})({_NAME})")
_GEMMA_HEAD = re.compile(rf"call:({_NAME})(?=\{{)")
_GEMMA_STRING = r"""(?P<edge><\|"\|>|<escape>)(?P<text>.*?)(?P=edge)"""
_BRACKETS = re.compile(rf"""{_GEMMA_STRING}|{exact_json.STRING}|<escape>|[\[\]{{}}()"']""", re.DOTALL)
_KEYS = re.compile(rf"""{_GEMMA_STRING}|{exact_json.STRING}|(?P<key>[\w-]++)(?P<sign>\s*+[=:])?""", re.DOTALL)
_NAMES_IN_JSON = re.compile(rf"""["'](?:name|tool_name|tool_id)["']\s*:\s*["']({_NAME})""")


class Written(NamedTuple):
    """`arguments` is an object or JSON text. With no `name`, it is JSON that holds whole calls."""

    name: str | None
    arguments: Any


@dataclass
class Markup:
    """`is_broken` if a call was cut off or can be read in two ways; `has_prose` if other text follows one."""

    calls: list[Written] = field(default_factory=list)
    is_broken: bool = False
    has_prose: bool = False

    def names(self) -> Iterator[str]:
        for name, arguments in self.calls:
            yield from [name] if name else _NAMES_IN_JSON.findall(arguments)


def read(text: str, position: int) -> Markup:
    """The calls from `position` on, where `START` or `BARE` matches. None, if the first mark opens no call."""
    markup, is_opened = Markup(), False
    while position < len(text):
        if found := _call(text, position, is_opened):
            call, end = found
            markup.calls.append(call)
            if end is None:
                markup.is_broken = True
                break
            position, is_opened = end, False
        elif opener := _OPENS.match(text, position):
            position, is_opened = opener.end(), True
        elif filler := _FILLER.match(text, position):
            position = filler.end()
        else:
            markup.has_prose = True
            if is_opened and markup.calls:
                break
            if not (markup.calls and (more := START.search(text, position + 1))):
                break
            position, is_opened = more.start(), False
    markup.is_broken |= is_opened and bool(markup.calls)  # a later call was begun, and no more
    return markup


def closing(text: str, start: int) -> int | None:
    """Where the bracket at `start` has been closed, if it ever is."""
    depth = 0
    for token in _BRACKETS.finditer(text, start):
        depth += (token[0] in ("{", "[", "(")) - (token[0] in ("}", "]", ")"))
        if depth == 0:
            return token.end()
        if token[0] in ('"', "'", "<escape>"):
            break
    return None


def _call(text: str, position: int, is_opened: bool) -> tuple[Written, int | None] | None:
    """The call that begins here, and its end if it is whole. A bare name begins one only after a mark."""
    if head := _ELEMENT_HEAD.match(text, position):
        return _element(text, head["name"], head.end())
    if head := _RECIPIENT_HEAD.match(text, position):
        return _bracketed(text, head["to"], head.end())
    if text.startswith(("{", "["), position) and not _OPENS.match(text, position):
        return _bracketed(text, None, position)
    if not is_opened:
        return None
    if head := _PAIRS_HEAD.match(text, position):
        return _element(text, head[1], head.end())
    if head := _GEMMA_HEAD.match(text, position) or _PYTHON_HEAD.match(text, position):
        (name, body), end = _bracketed(text, head[1], head.end())
        return Written(name, f"{{{_KEYS.sub(_as_json, body[1:-1])}}}" if end else body), end
    head = _JSON_HEAD.match(text, position)
    return _bracketed(text, head[1], head.end()) if head else None


def _bracketed(text: str, name: str | None, start: int) -> tuple[Written, int | None]:
    end = closing(text, start) if text.startswith(("{", "[", "("), start) else None
    return Written(name, text[start:end]), end


def _as_json(part: re.Match[str]) -> str:
    if part["edge"]:
        # Escaped so that no backslash is in doubt: this text had no escapes.
        return '"' + re.sub(r'["\\\x00-\x1f]', lambda sign: f"\\u{ord(sign[0]):04x}", part["text"]) + '"'
    return f'"{part["key"]}":' if part["sign"] else part[0]


def _element(text: str, name: str, position: int) -> tuple[Written, int | None]:
    """Values stay text, as they are written. The tool's schema says later which of them spell something else."""
    args: dict[str, Any] = {}
    while parameter := _PARAMETER.match(text, position):
        key, edge = parameter["key"] or parameter["arg"], _VALUE_EDGE.search(text, parameter.end())
        if key in args or not (edge and edge[1]):
            return Written(name, args), None
        args[key] = value = text[parameter.end() : edge.start()]
        if parameter["form"] == "=":  # this form puts each value on lines of its own
            args[key] = value.removeprefix("\n").removesuffix("\n")
        elif parameter["is_text"] == "false":
            with suppress(ValueError):
                args[key] = exact_json.loads(value)
        position = edge.end()
    call = Written(name, args)
    if not args and (brace := re.compile(r"\s*+\{").match(text, position)):
        call, end = _bracketed(text, name, brace.end() - 1)
        if end is None:
            return call, None
        position = end
    closer = _ELEMENT_END.match(text, position)
    return call, closer.end() if closer else None
