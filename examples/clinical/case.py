"""One patient's values, read by code from what the user typed.

A value counts only if its whole clause was understood. Whatever else was typed leads to a question, so a
wording that is not listed costs the user an answer, and never a point.
"""

import re
from dataclasses import dataclass, field

from .quantities import DRUGS, GROUPS, NUMBER, QUANTITIES, numbers
from .sofa import sofa_score

REQUIRED = sofa_score.parameters["required"]
UNREAD = ""  # in place of an argument: the question about words that were not understood
PATIENT = "patient"  # likewise: the question whether this is still the same patient
_FILLER = re.compile(
    r"(?<!\w)(?:sofa|score|calculate|compute|what|please|thanks|hello|hi|can|you|give|me|for|an?|the|of|in|is|are"
    r"|it|that|has|on|at|now|if|about|actually|sorry|he|she|his|her|my|this|patient|another|new|next|['’]s"
    r"|\d{1,3}[- ]years?[- ]old|man|woman)(?!\w)|['’]s\b|[\s:=()\"'“”*•]|(?<!\S)-(?=\s)",
    re.IGNORECASE,
)
_BREAK = re.compile(r"(?<!\d)[,.]|[,.](?!\d)|[;?!\n]|\b(?:and|with|plus)\b", re.IGNORECASE)
_NO = r"no|none|not|without|off"
_LINK = r"(?:[ \t:=]|-(?= )|\?(?= (?:yes|no)\b)|['’]s|\b(?:is|of|at|in|now|dose|level)\b){0,8}"
_UNIT = "|".join(dict.fromkeys(unit for each in QUANTITIES.values() for unit in each.units))
_AMOUNT = rf"(?P<number>{NUMBER})? ?(?:\(?(?P<unit>{_UNIT}|mls?|cc)(?![^\W\d]))?"
_NAMES = {name: "|".join([each.names, *each.words]) for name, each in QUANTITIES.items()} | {
    name: words for name, (words, _) in GROUPS.items()
}
_MENTION = re.compile(
    rf"(?<!\w)(?:(?P<no>{_NO}) (?:on |an?y? |the )*)?"
    rf"(?:{'|'.join(f'(?P<{name}>{pattern})' for name, pattern in _NAMES.items())})(?![^\W\d])"
    rf"{_LINK}(?:(?P<answer>yes|no|none)(?= *(?:[,;.\n]|$))|{_AMOUNT})",
    re.IGNORECASE,
)
_BARE = re.compile(rf"(?:it is |it['’]s |that is |in )*(?:(?P<answer>yes|no|none)|{_AMOUNT})", re.IGNORECASE)
_NOTHING_MORE = re.compile(
    r"(?:^(?:no[,.]? )?|[,;.] ?(?:and )?| and )(?:nothing (?:else|more)|^none of (?:these|those|them))[.!]*$",
    re.IGNORECASE,
)
_WHO = re.compile(
    r"\W*(?:(?:now|sofa|score|for|it is|this is|an?|the) )*"
    r"(?:(?P<same>same)|another|new|next|different)(?: (?:patient|pt)\b|(?: one)?\W*$)",
    re.IGNORECASE,
)
_SOMEONE = re.compile(r"\b(?:another|new|next|other|different|years?[- ]old|man|woman)\b", re.IGNORECASE)


@dataclass
class Doubt:
    question: str
    number: str = ""  # it waits for its unit
    besides: frozenset[str] = frozenset()  # drugs that were named already, and so do not answer it


@dataclass
class Case:
    values: dict[str, float] = field(default_factory=dict)
    doubts: dict[str, Doubt] = field(default_factory=dict)
    readings: dict[str, str] = field(default_factory=dict)  # how a value that is not as typed came about
    unread: list[str] = field(default_factory=list)
    alone: "Case | None" = None  # what holds instead, if the latest messages are about someone else
    note: str = ""  # what became of the earlier values

    def hear(self, message: str) -> None:
        """Take in one more message. The earlier values are neither kept nor dropped in silence."""
        who = _WHO.match(message)
        rest = message[who.end() :] if who else message
        names = {_name(mention) for mention in _MENTION.finditer(rest)}
        if who and not who["same"]:
            if self.values or self.doubts:
                vars(self).update(vars(self.alone if self.alone and not names else Case()))
                self.note = "This is a new patient, so I dropped the earlier values."
        else:
            if names and self.values and (self.alone or names & self.values.keys() or not self.questions()):
                self.note = "I kept the other values from before. For someone else, start with “new patient”."
            if who:
                self.alone = None
            elif not self.alone and self._may_be_new(rest, names):
                self.alone = Case()
        if self.alone:
            if _BARE.fullmatch(rest.strip(" .!")):  # it does not say which, so the question comes again
                return
            self.alone._read(_NOTHING_MORE.sub("", rest))
        self._hear(rest)
        if self.alone and self.alone._held() == self._held():  # it makes no difference
            self.alone, self.note = None, ""

    def overhear(self, message: str) -> None:
        """Take in what was said to another tool. It sets no value, yet may name one that would count as absent."""
        if self.values and not self.alone and _SOMEONE.search(message):
            self.alone = Case()
        if any(_name(mention) not in REQUIRED for mention in _MENTION.finditer(message)):
            for case in filter(None, (self, self.alone)):
                case.unread.append(message)

    def questions(self) -> dict[str, str]:
        """All that must be answered before there is a score, by argument."""
        if self.alone:
            return {
                PATIENT: "Is this the same patient, whose other values I keep, or a new one? Say “same” or “new”."
            }
        asked = {name: ask_for(name) for name in REQUIRED if name not in self.values}
        asked |= {name: doubt.question for name, doubt in self.doubts.items()}
        if self.unread and not asked:
            quoted = ", ".join(f"“{text[:80]}”" for text in self.unread[:5])
            more = f" and {len(self.unread) - 5} more" if len(self.unread) > 5 else ""
            asked[UNREAD] = (
                f"I did not understand {quoted}{more}. If that changes a value, or is about vasopressors, urine "
                "output or respiratory support, give the value with its name. When I have all that counts, say "
                "“nothing else”."
            )
        return asked

    def strays(self) -> int:
        """How many of the unread clauses name no value at all."""
        return sum(not _MENTION.search(clause) for clause in self.unread)

    def _held(self) -> tuple:
        return self.values, self.doubts, self.unread

    def _may_be_new(self, message: str, names: set[str]) -> bool:
        is_answer = names and names <= self.questions().keys()
        return bool(self.values or self.doubts) and bool(
            _SOMEONE.search(message)
            or (re.search(r"\bsofa\b", message, re.IGNORECASE) and not is_answer)
            or len(names & self.values.keys() & {*REQUIRED}) > len(REQUIRED) / 2
        )

    def _hear(self, message: str) -> None:
        """What a message says of a value replaces what was said before."""
        asked, bare = self.questions(), " ".join(message.split()).strip(".!")
        rest, is_all = _NOTHING_MORE.subn("", message.strip())
        # Code cannot tell which value stands for words that it could not read, so only the user closes them.
        if UNREAD in asked and (is_all or bare.lower() == "no"):
            self.unread = []
        if not (bare and (answer := _BARE.fullmatch(bare)) and self._answer(answer, list(asked))):
            self._read(rest)
        dosed = {drug for drug in DRUGS if self.values.get(drug)}
        for name in GROUPS.keys() & asked.keys() & self.doubts.keys():
            if (dosed & GROUPS[name][1]) - self.doubts[name].besides or (dosed and is_all):
                del self.doubts[name]

    def _answer(self, answer: re.Match, asked: list[str]) -> bool:
        """An answer with no name is taken only where it is clear which question it is for."""
        if answer["unit"] and not answer["number"]:
            held = {name: doubt.number for name, doubt in self.doubts.items() if doubt.number}
            fitting = [name for name in held if _factor(name, answer["unit"])]
            for name in fitting:
                self._take(name, held[name], answer["unit"])
            return bool(fitting)
        if len(asked) == 1 and asked[0] not in (UNREAD, PATIENT):
            self._state(asked[0], answer)
        return bool(asked)  # if it was not taken, the questions come again

    def _read(self, message: str) -> None:
        mentions = list(_MENTION.finditer(message))
        starts, ends = [0, *(m.end() for m in mentions)], [*(m.start() for m in mentions), len(message)]
        gaps = [_BREAK.split(message[start:end]) for start, end in zip(starts, ends, strict=True)]
        said: dict[str, float | None] = {}
        for mention, before, after in zip(mentions, gaps, gaps[1:], strict=False):
            name = _name(mention)
            if _FILLER.sub(
                "", f"{before[-1]} {after[0]}"
            ):  # as in "platelets under 20" or "dopamine 5 stopped"
                clause = f"{before[-1]}{mention[0]}{after[0]}".strip()[:80]
                self._doubt(name, f"I did not understand “{clause}”. {ask_for(name)}")
                self.unread.append(clause)  # the other words may be a value of their own
            else:
                self._state(name, mention)
            if name in said and said[name] != self.values.get(name):
                self._doubt(name, f"There is more than one {QUANTITIES[name].label}. {ask_for(name)}")
            if name in QUANTITIES:
                said[name] = self.values.get(name)
        for name in GROUPS.keys() & self.doubts.keys() & set(map(_name, mentions)):
            self.doubts[name].besides = frozenset(d for d in DRUGS if self.values.get(d) or d in self.doubts)
        last = len(gaps) - 1  # a gap's first and last clause belong to the mentions around it
        apart = [clause for n, gap in enumerate(gaps) for clause in gap[n > 0 : len(gap) - (n < last)]]
        self.unread += [clause.strip() for clause in apart if _FILLER.sub("", clause)]

    def _state(self, name: str, found: re.Match) -> None:
        fields = found.groupdict()
        is_denied = bool(fields.get("no")) or (found["answer"] or "yes").lower() != "yes"
        if name in GROUPS:
            if not is_denied or found["number"]:
                return self._doubt(name, ask_for(name))
            self.doubts.pop(name, None)
            for drug in DRUGS:
                if self.values.get(drug):  # "no inotropes" may or may not be meant to take it back
                    self._doubt(drug, ask_for(drug))
                elif drug in GROUPS[name][1] and drug not in self.doubts:
                    self._set(drug, 0)
            return None
        quantity, word = QUANTITIES[name], fields.get(name) or ""
        meant = [value for words, value in quantity.words.items() if re.fullmatch(words, word, re.IGNORECASE)]
        if meant and not (is_denied or found["number"]):
            self._set(name, meant[0], f"“{word}”")
        elif meant or (is_denied and (found["number"] or not self._can_deny(name, word))):
            self._doubt(name, ask_for(name))
        elif is_denied:
            self._set(name, quantity.none)
        elif name == "respiratory_support" and not found["number"]:
            self._set(name, True)
        elif number := found["number"] or (found["unit"] and self.doubts.get(name, Doubt("")).number):
            self._take(name, number, found["unit"])
        else:
            self._doubt(name, ask_for(name))
        return None

    def _can_deny(self, name: str, word: str) -> bool:
        """Whether "no <word>" settles the value. To deny one kind of support says nothing of another."""
        if name != "respiratory_support":
            return QUANTITIES[name].none is not None
        if not word or word.lower().endswith("support"):
            return True
        is_open = word.lower() in ("niv", "cpap", "bipap") or name in self.doubts
        return not self.values.get(name, is_open)

    def _take(self, name: str, number: str, unit: str | None) -> None:
        quantity, typed = QUANTITIES[name], f"{number} {unit or ''}".strip()
        if name == "urine_ml_day" and re.fullmatch("mls?|cc", unit or "", re.IGNORECASE):
            unit = None  # it says nothing of the time
        factor, meanings = _factor(name, unit) if unit else 1, numbers(number)
        converted = {
            n if factor == 1 else round(n * factor, 3) for n in meanings if unit or quantity.is_plain(n)
        }
        possible = [value for value in converted if factor and _is_possible(name, value)]
        # With no unit, a second reading may be the usual one in another unit.
        if len(possible) == 1 and (unit or len(meanings) == 1 or not quantity.other_unit):
            self._set(name, possible[0], typed if factor != 1 else "")
        elif len(possible) > 1:
            self._doubt(name, f"{number} can be read in two ways. {ask_for(name)}")
        elif quantity.other_unit and not unit:
            units = f"{quantity.unit} or {quantity.other_unit}"
            self._doubt(name, f"Is the {quantity.label} of {number} in {units}?", number)
        else:
            self._doubt(name, f"I cannot take “{typed}” as it stands. {ask_for(name)}", number)

    def _set(self, name: str, value: float, read_from: str = "") -> None:
        self.values[name], quantity = value, QUANTITIES[name]
        self.doubts.pop(name, None)
        self.readings.pop(name, None)
        if read_from and quantity.unit:
            self.readings[name] = f"I took {read_from} as a {quantity.label} of {value:g} {quantity.unit}."

    def _doubt(self, name: str, question: str, number: str = "") -> None:
        self.values.pop(name, None)
        self.readings.pop(name, None)
        self.doubts[name] = Doubt(question, number)


def ask_for(name: str) -> str:
    if name in GROUPS:
        return f"Which {name}, and at what dose in µg/kg/min? If I have every dose, say “nothing else”."
    if name == "respiratory_support":
        return "Is there respiratory support, yes or no?"
    quantity = QUANTITIES[name]
    return f"What is the {quantity.label}{f', in {quantity.unit}' if quantity.unit else ''}?"


def _name(mention: re.Match) -> str:
    return next(name for name in _NAMES if mention[name])


def _factor(name: str, unit: str) -> float:
    """0 for a unit that is not this value's."""
    units = QUANTITIES[name].units.items() if name in QUANTITIES else ()
    return next((factor for pattern, factor in units if re.fullmatch(pattern, unit, re.IGNORECASE)), 0)


def _is_possible(name: str, value: float) -> bool:
    if 0 < value < QUANTITIES[name].least:
        return False
    return name != "respiratory_support" and all(
        problem.missing for problem in sofa_score.problems({name: value})
    )
