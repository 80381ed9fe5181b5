"""Reading what a model wrote. Repairs here never guess: what was cut off, or is in doubt, stays unreadable."""

import html
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from pydantic import AliasChoices, BaseModel, TypeAdapter, ValidationError

from toolaware._support import exact_json
from toolaware._support.json_schema import location
from toolaware._support.json_values import normalise
from toolaware.dto import InputNeeded, Lookup, PlanStep, ToolPlan
from toolaware.dto.base import valid_text
from toolaware.llm.names import wire_names
from toolaware.llm.port import ASK_USER, FIND_TOOLS, READ_RESULT, REPLAN, LLMReply, LLMRequest
from toolaware.llm.reading import markup
from toolaware.llm.reading.thinking import CALLS_FOLLOW, Thinking

M = TypeVar("M", bound=BaseModel)

MAX_CANDIDATES = 20  # objects in one answer that are tried as its DTO
_KEYS_OF_A_CALL = {*PlanStep.model_fields, "name", "tool_name", "arguments", "parameters", "type", "index"}
_KEYS_OF_A_CALL |= {"call_id", "tool_call_id", "step_id"}

_JSON_OPENERS = ("{", "[{", "[\n", "```json")
_NO_REPLY = ("NONE", "NO_TOOL")
_BEGUN_JSON, _BEGUN_NO_REPLY = (
    {word[:end] for word in words for end in range(len(word) + 1)} for words in (_JSON_OPENERS, _NO_REPLY)
)
_JSON_START = re.compile(r"""\{\s*["'}]|\[\s*[{\]]""")
_NO_LETTER = re.compile(r"\\+[nrt]|[\W_]")
_NO_TOOL = re.compile(r'\bNO_TOOL\b|"no_tool": ?true')
_TEMPLATE_IN_NAME = re.compile(
    rf"(?:^assistant)?<\|(?:start|channel|constrain)\|> ?\w*(?: json\b)?|{markup.TOKEN}|\bto=|\[ARGS\]|\[TOOL_CALLS\]"
)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_TYPED_ESCAPE = re.compile(r"\\([bf]|[nrt](?=[^\WA-Z]|[.-]\w))([\w.-]{0,20}\w|)")
_PATH_OR_COMMAND = re.compile(r"^\W*\\|\\[^nrt]|\.[A-Za-z]\w{0,4}\W{0,3}$")
# "one\ntwo" is two lines there.
_PROSE = re.compile(r"(?:content|text|body|message|description)$", re.IGNORECASE)


class Unreadable(Exception):
    """The message is written for the model, which may be asked to try again."""


class Call(NamedTuple):
    name: str
    arguments: Any
    why: str = ""
    id: str = ""


class Prose:
    """Passes on the text that `Thinking` gives a planner, and holds back what is or may turn into a tool call.

    Where it `expects_calls`, any JSON in the text is taken for them.
    """

    def __init__(self, request: LLMRequest, expects_calls: bool = False) -> None:
        self._request, self._expects_calls = request, expects_calls
        self._has_markup = self._is_prose = False
        self._text = self.held = ""

    def feed(self, piece: str) -> str:
        """What can be shown now."""
        said, has_markup, calls = ("", True, piece) if self._has_markup else piece.partition(CALLS_FOLLOW)
        self._text, self.held, ready = self._text + said, self.held + said, ""
        if said and not self._may_be_no_reply():
            ready, self.held = self.held, ""
        self._has_markup, self.held = bool(has_markup), self.held + calls
        return ready

    def _may_be_no_reply(self) -> bool:
        if self._is_prose:
            return False
        text = self._text
        is_json = len(text) == len(self.held) and (text.startswith(_JSON_OPENERS) or text in _BEGUN_JSON)
        self._is_prose = not (is_json or text.strip() in _BEGUN_NO_REPLY)
        return not self._is_prose

    def is_plain(self, chars: int) -> bool:
        """Whether so much has been written, with no sign of a call."""
        return len(self._text) > chars and not (self._has_markup or _JSON_START.search(self._text))

    def calls_in(self, reply: LLMReply) -> LLMReply | None:
        """`reply` as `read_calls` takes it; `None` for prose, or JSON that the user asked for, even about tools."""
        if self._expects_calls:
            return reply
        if not reply.tool_calls and self._is_copied(
            self.held if self._has_markup or self._request.may_reply else self._text
        ):
            return None
        if reply.tool_calls or self._has_markup or self._text.strip() in ("", *_NO_REPLY):
            return reply if reply.text == self.held else replace(reply, text=self.held)
        is_unshown = not self._request.may_reply and self._text.rstrip("` \n").endswith(("}", "]"))
        text = self._text if is_unshown else self.held
        try:
            outlines = [exact_json.outline(each) for each in _bracketed(text)]
        except (Unreadable, ValueError):
            return None
        if not outlines:
            return None
        names = wire_names(self._request.tool_names)
        values = [item for value in outlines for item in (value if isinstance(value, list) else [value])]
        offered = {*names, *names.values()}
        if values and all(isinstance(value, dict) and _is_call(value, offered) for value in values):
            return replace(reply, text=text)
        return None

    def _is_copied(self, text: str) -> bool:
        """Whether a result holds this, however it is spaced or escaped there. To quote a call is not to make it."""
        if "{" in text:
            text = text[text.find("{") : text.rfind("}")]
        elif not self._has_markup:
            return False
        letters, items = _letters(text), (*self._request.transcript, *self._request.rounds)
        results = (item.text for item in items if item.kind == "result" and item.status != "rejected")
        return bool(letters) and any(letters in _letters(result) for result in results)


def _letters(text: str) -> str:
    return _NO_LETTER.sub("", html.unescape(text))


def _is_call(value: dict[str, Any], offered: Container[str]) -> bool:
    name, rest = value.get("name"), value.keys() - {"name", "type", "id"}
    is_named = isinstance(name, str) and name in offered and rest in ({"arguments"}, {"args"}, {"parameters"})
    return is_named or "plan_steps" in value


def json_values(text: str) -> Iterator[Any]:
    """Each object or list in `text`, in fences or among sentences, but never a part of a broken one."""
    return map(_decode, _bracketed(text))


def _whole(text: str) -> list[Any]:
    """The object that is all of `text`, if one is. Such is most that is held to a schema, and it hides no reasoning."""
    with suppress(ValueError):
        return [exact_json.loads(text)] if text.startswith("{") else []
    return []


def _bracketed(text: str) -> Iterator[str]:
    position = 0
    while start := _JSON_START.search(text, position):
        if (end := markup.closing(text, start.start())) is None:
            raise Unreadable("the JSON is not complete")
        position = end
        yield text[start.start() : position]


def _decode(text: str) -> Any:
    try:
        return exact_json.loads(text, repair=True)
    except ValueError as error:
        raise Unreadable(f"the JSON is not valid ({error})") from None


def after_reasoning(text: str) -> str:
    """`text` less its reasoning and control tokens, for code to read. Calls and JSON strings are untouched."""
    thinking = Thinking()
    return thinking.feed(text) + thinking.finish()


def _validated(output: type[M], value: Any) -> M:
    try:
        return output.model_validate(_without_nulls(value, output))
    except ValidationError as error:
        raise Unreadable("; ".join(f"{location(e['loc'])}: {e['msg']}" for e in error.errors()[:5])) from None


def _without_nulls(value: Any, output: type[BaseModel]) -> Any:
    """A null stands for "not given" only in a field that has a default and cannot be None."""
    if not isinstance(value, dict):
        return value
    given = normalise(value)[0]
    for name, field in output.model_fields.items() if None in given.values() else ():
        alias = field.validation_alias
        keys = [name, *(alias.choices if isinstance(alias, AliasChoices) else [alias])]
        nulls = {key for key in keys if isinstance(key, str) and key in given and given[key] is None}
        if nulls and not field.is_required() and not _is_nullable(field.annotation):
            given = {key: item for key, item in given.items() if key not in nulls}
    return given


def _is_nullable(hint: Any) -> bool:
    try:
        TypeAdapter(hint).validate_python(None)
    except Exception:  # a validator of the host's may raise anything at a value that it does not expect
        return False
    return True


def read_dto(text: str, output: type[M]) -> M:
    problem = Unreadable("it holds no JSON object")
    for value in _whole(text) or islice(json_values(after_reasoning(text)), MAX_CANDIDATES):
        try:
            return _validated(output, value)
        except Unreadable as error:
            problem = error
    raise problem


def read_plan(reply: LLMReply, names: Mapping[str, str]) -> ToolPlan:
    return as_plan(read_calls(reply, names), reply, names)


def read_calls(reply: LLMReply, names: Mapping[str, str]) -> list[Call]:
    """Native calls, calls written as text, or those of a plan's own JSON. `names` maps wire names back."""
    native = [Call(call.name, call.arguments, id=call.id) for call in reply.tool_calls]
    calls = native or _written_calls(reply.text)
    return [Call(tool_name(call.name, names), _arguments(call), call.why, call.id) for call in calls]


def tool_name(written: str, names: Mapping[str, str]) -> str:
    """The registry's name for one that a model wrote, less what its server left in it of the chat template."""
    if written in names or written in names.values():
        return names.get(written, written)
    bare = _TEMPLATE_IN_NAME.sub(" ", written).strip()
    unprefixed = bare.removeprefix("functions.")
    if unprefixed in names or unprefixed in names.values():
        bare = unprefixed
    return names.get(bare, bare) or written


def refuse_lost_backslashes(calls: Sequence[Call], reply: LLMReply, typed: str) -> None:
    """The user's `docs\\new.txt`, copied into JSON unescaped, is valid but has a line break. Raises `Unreadable`."""
    if "\\" not in typed:
        return
    raw = [reply.text, *(call.arguments for call in reply.tool_calls if isinstance(call.arguments, str))]
    if any("\\u000" in text for text in raw):  # that is how a model says it means one
        return
    texts = [pair for call in calls for pair in _texts(call.arguments, "")]
    for word in dict.fromkeys(word for word in typed.split() if "\\" in word):
        is_plainly_meant = _PATH_OR_COMMAND.search(word)
        suspects = [text for key, text in texts if is_plainly_meant or not _PROSE.search(key)]
        for escape in _TYPED_ESCAPE.finditer(word):
            before = word[max(escape.start() - 3, 0) : escape.start()].rpartition("\\")[2].lstrip("\"'`(")
            misread = before + _CONTROLS[escape[1]] + escape[2]
            if misread not in typed and any(misread in text for text in suspects):
                raise Unreadable(str(exact_json.single_backslash(word)))


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each text in `value`, after the name that it stands under."""
    if isinstance(value, str):
        yield key, value
    for name, item in value.items() if isinstance(value, dict) else ():
        yield "", name
        yield from _texts(item, name)
    for item in value if isinstance(value, list) else ():
        yield from _texts(item, key)


def as_plan(calls: Sequence[Call], reply: LLMReply, names: Mapping[str, str]) -> ToolPlan:
    steps, needs, lookups = [], [], []
    for name, args, why, _ in calls:
        if name in (FIND_TOOLS, READ_RESULT):
            lookups.append(_validated(Lookup, {**args, "tool_id": name}))
        elif name == ASK_USER:
            need = _validated(InputNeeded, args)
            needs.append(need.model_copy(update={"tool_id": names.get(need.tool_id, need.tool_id)}))
        elif name != REPLAN:
            steps.append(PlanStep(tool_id=valid_text(name), args=args, why=valid_text(why)))
    replan = any(call.name == REPLAN for call in calls)
    no_tool = not calls and bool(_NO_TOOL.search(after_reasoning(reply.text)))
    return ToolPlan(plan_steps=steps, inputs_needed=needs, replan=replan, lookups=lookups, no_tool=no_tool)


def _written_calls(text: str) -> list[Call]:
    values = _whole(text) or _marked_up(text := after_reasoning(text)) or list(json_values(text))
    if not values and markup.START.search(text):
        raise Unreadable("a call is begun, but names no tool")
    calls: list[Call] = []
    while values:
        value = values.pop(0)
        if isinstance(value, list):
            values[:0] = value
        elif not isinstance(value, dict):
            raise Unreadable("a call must be an object with `name` and `arguments`")
        elif isinstance(name := value.get("name", value.get("tool_id", value.get("tool_name"))), str):
            arguments = value.get("arguments", value.get("args", value.get("parameters")))
            if not arguments and (stray := value.keys() - _KEYS_OF_A_CALL):  # it would run on its defaults
                raise Unreadable(f"put the arguments of {name} under `arguments`, not in `{min(stray):.40}`")
            calls.append(Call(name, arguments, str(value.get("why") or "")))
        elif value.keys() <= {*ToolPlan.model_fields, "selected_tool_ids"} or "plan_steps" in value:
            needs = value.get("inputs_needed") or []
            values[:0] = [
                value.get("plan_steps") or [],
                [
                    {"name": ASK_USER, "args": need}
                    for need in (needs if isinstance(needs, list) else [needs])
                ],
                [{"name": each.get("tool_id"), "args": each} for each in _objects(value.get("lookups"))],
                [{"name": REPLAN}] if value.get("replan") is True else [],
            ]
        else:
            values.insert(0, value.get("tool_calls", value.get("function")))
    return calls


def _marked_up(text: str) -> list[Any]:
    """The calls that `text` has as markup, as JSON values. Markup inside JSON is somebody's argument."""
    start, json_start = markup.BARE.match(text) or markup.START.search(text), _JSON_START.search(text)
    if not start or (json_start and json_start.start() < start.start()):
        return []
    found = markup.read(text, start.start())
    if found.is_broken:
        raise Unreadable("a call is not complete, or names an argument twice. Close each tag and bracket")
    return [{"name": name, "arguments": args} if name else _decode(args) for name, args in found.calls]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _arguments(call: Call) -> Any:
    args = call.arguments
    for _ in range(3):  # encoded once is the rule; twice happens
        if isinstance(args, str):
            args = _decode(args) if args.strip() else None
    if not isinstance(args, Mapping | None):
        raise Unreadable(f"the arguments of {call.name} are not an object")
    return dict(args or {})
