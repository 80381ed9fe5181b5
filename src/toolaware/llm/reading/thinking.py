"""Telling a model's answer from what its chat template put around it: reasoning, control tokens and calls.

A mark that the answer only mentions stays: one in code or in a JSON string, one that stands in a sentence, and
any of a kind that the model was shown, since someone may have asked about it.
"""

import re
import weakref
from contextlib import suppress
from functools import cached_property

from toolaware.llm.names import wire_names
from toolaware.llm.port import LLM, LLMRequest, label
from toolaware.llm.reading import markup

CALLS_FOLLOW = (
    "\ufdd0"  # no character of any text; where tools were offered, the calls' markup comes after it
)
LOOK_AHEAD = 300  # characters that show what a mark is
MAX_EMPTY_MARKS = 20  # that open no call; each has the rest of the text read
PLAIN_REPLIES = 3  # after so many with no reasoning, a model's text is no longer held back

_REASONING = {  # how it opens, and how it ends
    "<think>": re.compile("</think>"),
    "<thinking>": re.compile("</thinking>"),
    "<seed:think>": re.compile("</seed:think>"),
    "[THINK]": re.compile(r"\[/THINK\]"),
    "<|START_THINKING|>": re.compile(r"<\|END_THINKING\|>"),
    "<|channel>thought": re.compile(r"<channel\|>"),
    "<|channel|>analysis<|message|>": re.compile(r"<\|end\|>|(?=<\|(?:start|channel)\|>)"),
}
_OPENS = re.compile("|".join(map(re.escape, _REASONING)))
_CLOSES = re.compile(r"</(?:seed:)?think>")
_CONTROL = re.compile(
    rf"""(?:<\|(?:im_start|start|start_header_id)\|>|<start_of_turn>|<\|turn>)
        (?:(?P<own>assistant|model)|(?P<other>user|system|tool|ipython))\b
    |(?P<user><[|\uff5c](?:[Uu]ser|observation)[|\uff5c]>)|<\|channel\|>(?:final|commentary)|<\|constrain\|>\w*
    |{markup.TOKEN}|<(?:start_of_turn|end_of_turn|eos|bos|/s)>|<\|(?:turn|channel)>|<(?:turn|channel)\|>""",
    re.VERBOSE,
)
_SIGN = re.compile(r"[<\[]")
_JSON_LISTS = ("[{", '["', "[]")
_UNFINISHED = re.compile(
    r"<[^<>\s]{0,220}\Z|<\S{0,30}(?:invoke|function)[ ][^<>\n]{0,220}\Z|\[[\w./(-]{0,80}\Z"
)
_NESTING = re.compile(r"""`+|~~~+|\\[\\"']|[\n{}"']""")
_GOES_ON = re.compile(r"[.,;:!?)]|[ ][a-z(]")
_QUOTES = dict(zip("\"'*(\u201c\u2018\u00ab\u300c", "\"'*)\u201d\u2019\u00bb\u300d", strict=True))
# Families whose chat template may open the reasoning itself.
_NAMED_A_REASONER = re.compile(
    r"(?<!no)(?<!no-)(?<!non-)(think|reason)|\br1\b|qwq|minimax-?m|nemotron-?(3|nano)|exaone-?deep|step-?3"
    r"|qwen-?(3[._p-][5-9]|[4-9])(?![\d.]*b)|glm-?(4[._p][7-9]|[5-9]|z1)(?![\d.]*b)",
    re.IGNORECASE,
)

_replies_to_hold: dict[int, int] = {}  # by the id of a living model


class _Place:
    """Where the text so far has got to. Reasoning is no Markdown: a backtick in it opens nothing."""

    def __init__(self, *, is_markdown: bool) -> None:
        self._is_markdown = is_markdown
        self.tail = ""  # its last characters
        self._code = self._quote = ""
        self._braces = 0
        self._read, self._unread = "", list[str]()  # most answers hold no mark, and are never looked into

    @property
    def is_literal(self) -> bool:
        """Whether it is in code, or in a string of JSON."""
        if self._unread:
            self._catch_up()
        return bool(self._code or self._quote)

    def drop_stray_code(self, rest: str, is_whole: bool) -> bool:
        """Leave the code that is open here, unless `rest` closes it. False if only more text can tell."""
        if not (self.is_literal and self._code):
            return True
        if len(self._code) < 3:  # it ends with its line
            rest, line_break, _ = rest.partition("\n")
            is_whole = is_whole or bool(line_break)
        if is_whole and rest.count(self._code) % 2 == 0:
            self._code = ""
        return is_whole

    def advance(self, more: str) -> None:
        self._unread.append(more)
        self.tail = (self.tail + more[-40:])[-40:]

    def _catch_up(self) -> None:
        text = "".join([self._read, *self._unread])
        for match in _NESTING.finditer(text, len(self._read)):
            sign = match[0]
            if sign == "\n":
                self._quote, self._code = "", self._code if len(self._code) >= 3 else ""
            elif self._quote:
                self._quote = "" if sign == self._quote else self._quote
            elif self._code:
                self._code = "" if sign.startswith(self._code) else self._code
            elif sign[0] in "`~":
                self._code = sign if self._is_markdown else ""
            elif sign in "{}":
                self._braces = max(self._braces + (1 if sign == "{" else -1), 0)
            elif self._braces and sign in "\"'":
                before = text[max(match.start() - 40, 0) : match.start()].rstrip()
                self._quote = sign if before.endswith(("{", "[", ",", ":")) else ""
        self._read, self._unread = self.tail, []


class Thinking:
    """Passes on the answer in a model's text as it streams. With no `request`, the text is for code to read.

    Reasoning that the template opened shows only by its end. So text is held until then, or until it is
    complete, where nobody reads along or the model is known to begin that way.
    """

    def __init__(self, request: LLMRequest | None = None, llm: LLM | None = None) -> None:
        self._request, self._llm = request, llm
        self._declared: bool | None = getattr(llm, "starts_in_reasoning", None)
        self._expected = _to_hold(llm) > 0 if llm and self._declared is None else bool(self._declared)
        self._may_be_reasoning = self._declared is not False
        self._holds = self._may_be_reasoning and (self._expected or not (request and request.stream))
        self._unread, self._place = "", _Place(is_markdown=bool(request) and not self._declared)
        self._ready: list[str] = []
        self._until: re.Pattern[str] | None = None
        self._opened: set[str] = set()  # tags that the answer itself has opened
        self._in_prompt: dict[re.Pattern[str], bool] = {}
        self._empty_marks = 0
        self._has_sent = self._has_reasoned = self._is_over = self._shows_calls = False

    def feed(self, text: str) -> str:
        self._unread += text.replace(CALLS_FOLLOW, "\ufffd") if self._request else text
        self._scan(is_whole=False)
        return "" if self._holds else self._release()

    def finish(self, is_cut: bool = False) -> str:
        self._scan(is_whole=True)
        if is_cut:
            return self.broken_off()
        # A schema keeps a model from reasoning, so such an answer says nothing of its habits.
        if self._llm and self._request and not self._request.schema:
            was_plain = self._expected and self._may_be_reasoning
            _hold(self._llm, max(_to_hold(self._llm) - was_plain, 0))
        return self._release()

    def broken_off(self) -> str:
        """What was held back when the model failed, unless it is likely to be reasoning."""
        return "" if self._expected and self._holds else self._release()

    def _release(self) -> str:
        text, self._ready = "".join(self._ready), []
        self._has_sent |= bool(text)
        return text

    def _show(self, text: str) -> None:
        if text := text if self._place.tail else text.lstrip():
            self._ready.append(text)
            self._place.advance(text)

    def _scan(self, is_whole: bool) -> None:
        text, position = self._unread, 0
        while position < len(text) and not self._is_over:
            if self._until:
                if not (end := self._until.search(text, position)):
                    position = max(position, len(text) - 20)  # its end may have begun
                    break
                position, self._until = end.end(), None
            elif not (sign := _SIGN.search(text, position)):
                rest = text[position:]
                if not is_whole:  # these count by the run, which may go on
                    rest = rest[: max(len(rest.rstrip("`~\\")), len(rest) - LOOK_AHEAD)]
                self._show(rest)
                position += len(rest)
                break
            else:
                self._show(text[position : sign.start()])
                position = sign.start()
                if (after := self._mark(text, position, is_whole)) is None:
                    break
                position = after
        self._unread = "" if self._is_over else text[position:]

    def _mark(self, text: str, start: int, is_whole: bool) -> int | None:
        """Deal with what begins here, and say where to go on; or `None`, to wait for more text."""
        place, end = self._place, start + 1
        if self._may_be_reasoning and "</think>".startswith(text[start : start + 8]):
            is_seen = is_whole or text.startswith("</think>", start)
            if not (is_seen and place.drop_stray_code(text[start:], is_whole)):
                return None
        if (place.tail and text.startswith(_JSON_LISTS, start)) or place.is_literal:
            pass
        elif not is_whole and _UNFINISHED.match(text, start):
            return None
        elif call := markup.START.match(text, start) or (not place.tail and markup.BARE.match(text, start)):
            if not is_whole and len(text) < call.end() + 2:
                return None
            if not (self._shows_calls or self._in_a_sentence(call)):
                if not is_whole:
                    return None
                if self._takes_calls(text, call):
                    return len(text)
            end = call.end()
        elif mark := _OPENS.match(text, start) or _CLOSES.match(text, start) or _CONTROL.match(text, start):
            if not is_whole and len(text) < mark.end() + (LOOK_AHEAD if mark.re is _CONTROL else 2):
                return None
            if self._drops(mark):
                return mark.end()
            end = mark.end()
        elif text.startswith("<s>", start):
            self._opened.add("</s>")
        self._show(text[start:end])
        return end

    def _drops(self, mark: re.Match[str]) -> bool:
        has_spoken = bool(self._place.tail)
        if mark.re is _OPENS:
            is_mentioned = self._in_a_sentence(mark) and self._prompt_has(_OPENS)
            if is_mentioned or (has_spoken and (mark[0][1] != "|" or self._prompt_has(_CONTROL))):
                self._opened.add(mark[0].replace("<", "</"))
                return False
            self._until, self._has_reasoned = _REASONING[mark[0]], True
            self._may_be_reasoning = self._holds = False
            if not has_spoken:
                self._place = _Place(is_markdown=bool(self._request))
            return True
        if mark.re is _CLOSES:
            return self._ends_reasoning(mark)
        begins_answer = self._has_reasoned and not has_spoken
        if mark[0] in self._opened or self._in_a_sentence(mark):
            return False
        if self._prompt_has(_CONTROL) and not begins_answer:
            return False
        if has_spoken and (mark["other"] or mark["user"]):  # the model goes on with somebody else's part
            self._is_over = True
        elif has_spoken and mark["own"]:
            self._show("\n\n")
        return True

    def _ends_reasoning(self, mark: re.Match[str]) -> bool:
        if not self._may_be_reasoning:
            return False
        if self._request and not self._declared:
            tail = self._place.tail
            if self._in_a_sentence(mark) or re.search(r"[\w,:;] \Z", tail):
                return False
            if mark[0] in self._opened and not self._expected:
                return False
            is_own_line = not tail or tail.endswith("\n")
            if mark[0] in self._prompt and (not is_own_line or f"\n{mark[0]}" in self._prompt):
                return False
        if self._llm:
            _hold(self._llm, PLAIN_REPLIES)
        self._may_be_reasoning = self._holds = False
        self._has_reasoned, self._shows_calls = True, False
        self._place = _Place(is_markdown=bool(self._request))
        self._ready = ["\n\n"] if self._has_sent else []
        return True

    def _takes_calls(self, text: str, mark: re.Match[str]) -> bool:
        """Take the rest of the text, if it is calls that the model means to make and no example of them."""
        request, rest = self._request, text[mark.start() :]
        end = _CLOSES.search(rest) if self._may_be_reasoning else None
        # A call in the reasoning is only thought of. If the tag breaks the call, it is in an argument.
        if end and not markup.read(rest[: end.start()], 0).is_broken:
            self._shows_calls = True
            return False
        if request is None:
            self._ready.append(rest)
        elif not self._are_meant(request, rest, is_bare=mark.re is markup.BARE):
            return False
        elif request.tools:
            self._ready += [CALLS_FOLLOW, rest]
        return True

    def _are_meant(self, request: LLMRequest, rest: str, is_bare: bool) -> bool:
        found, lead = markup.read(rest, 0), self._place.tail.rstrip()
        if not found.calls:  # a mark with nothing after it was cut off
            self._empty_marks += 1
            self._shows_calls = self._empty_marks >= MAX_EMPTY_MARKS
            return not (self._prompt_has(markup.START) or (found.has_prose and lead))
        wire, names = wire_names(request.tool_names), set(found.names())
        if wire:
            is_known = bool(names & {*wire, *wire.values()})
        else:  # the prompt still names the tools that have run, but so may a question about one
            is_set_out = lead.endswith(":") and found.has_prose
            is_known = not (is_set_out or names.isdisjoint(re.findall(r"[\w.-]*\w", self._prompt)))
        ends_reply = not (found.has_prose or lead.endswith(":"))
        if is_bare or self._prompt_has(markup.START):
            is_new = not found.is_broken and rest.strip() not in self._prompt
            meant = bool(wire) and is_known and ends_reply and is_new
        elif found.is_broken:
            meant = is_known or not (lead and names)
        else:
            meant = is_known or ends_reply or not lead
        self._shows_calls = not meant
        return meant

    def _in_a_sentence(self, mark: re.Match[str]) -> bool:
        before, after = self._place.tail[-1:], mark.string[mark.end() : mark.end() + 2]
        if self._request is None or mark.re is markup.BARE:
            return False
        is_quoted = before in _QUOTES and after.startswith(_QUOTES[before])
        return is_quoted or (not before.strip() and bool(_GOES_ON.match(after)))

    @cached_property
    def _prompt(self) -> str:
        messages = self._request.messages if self._request else ()
        return "\n".join(message.content for message in messages if message.role == "user")

    def _prompt_has(self, marks: re.Pattern[str]) -> bool:
        if marks not in self._in_prompt:
            self._in_prompt[marks] = bool(marks.search(self._prompt))
        return self._in_prompt[marks]


def is_known(llm: LLM) -> bool:
    """Whether its streamed text can be told from reasoning that has no opening tag."""
    llm = getattr(llm, "llms", [llm])[0]  # of several, the one that answers as a rule
    return id(llm) in _replies_to_hold or getattr(llm, "starts_in_reasoning", None) is not None


def _to_hold(llm: LLM) -> int:
    if id(llm) in _replies_to_hold:
        return _replies_to_hold[id(llm)]
    if getattr(llm, "parses_reasoning", False):
        return 0
    return 1 if _NAMED_A_REASONER.search(label(llm)) else 0


def _hold(llm: LLM, replies: int) -> None:
    with suppress(TypeError):  # nothing can be remembered of an object that takes no weak reference
        if id(llm) not in _replies_to_hold:
            weakref.finalize(llm, _replies_to_hold.pop, id(llm), None)
        _replies_to_hold[id(llm)] = replies
