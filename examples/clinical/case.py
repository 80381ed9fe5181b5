"""One patient's values, read by code from what the user typed.

A value counts only if its whole clause was understood. Whatever else was typed leads to a question, so a
wording that is not listed costs the user an answer, and never a point.
"""

import re
from dataclasses import dataclass, field

from .quantities import ANY_DRUG, DRUGS, NUMBER, QUANTITIES, numbers
from .sofa import sofa_score

REQUIRED = sofa_score.parameters["required"]
UNREAD = ""  # in place of an argument: the question about words that were not understood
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
    "drugs": ANY_DRUG
}
_MENTION = re.compile(
    rf"(?<!\w)(?:(?P<no>{_NO}) (?:on |an?y? |the )*)?"
    rf"(?:{'|'.join(f'(?P<{name}>{pattern})' for name, pattern in _NAMES.items())})(?![^\W\d])"
    rf"{_LINK}(?:(?P<answer>yes|no|none)(?= *(?:[,;.\n]|$))|{_AMOUNT})",
    re.IGNORECASE,
)
_BARE = re.compile(rf"(?:it is |it['’]s |that is |in )*(?:(?P<answer>yes|no|none)|{_AMOUNT})", re.IGNORECASE)
_NOTHING_MORE = re.compile(
    r"(?:no[,.]? )?(?:no|nothing (?:else|more)|none of (?:these|those|them))", re.IGNORECASE
)


@dataclass
class Doubt:
    question: str
    number: str = ""  # it waits for its unit


@dataclass
class Case:
    values: dict[str, float] = field(default_factory=dict)
    doubts: dict[str, Doubt] = field(default_factory=dict)
    readings: dict[str, str] = field(default_factory=dict)  # how a value that is not as typed came about
    unread: list[str] = field(default_factory=list)

    def hear(self, message: str) -> None:
        """Take in one more message. What it says of a value replaces what was said before."""
        bare = " ".join(message.split()).strip(".!")
        if self.unread and _NOTHING_MORE.fullmatch(bare):
            self.unread = []
        elif not ((answer := _BARE.fullmatch(bare)) and self._answer(answer)):
            self._read(message)

    def overhear(self, message: str) -> None:
        """Take in what was said to another tool. It sets no value, yet may name one that would count as absent."""
        if any(map(_is_optional, _MENTION.finditer(message))):
            self.unread.append(message)

    def questions(self) -> dict[str, str]:
        """All that must be answered before there is a score, by argument."""
        asked = {name: ask_for(name) for name in REQUIRED if name not in self.values}
        asked |= {name: doubt.question for name, doubt in self.doubts.items()}
        if self.unread and not asked:
            quoted = ", ".join(f"“{text[:80]}”" for text in self.unread[:5])
            more = f" and {len(self.unread) - 5} more" if len(self.unread) > 5 else ""
            asked[UNREAD] = (
                f"I did not understand {quoted}{more}. If that changes a value, or is about vasopressors, urine "
                "output or respiratory support, give the value with its name. If not, say “nothing else”."
            )
        return asked

    def _answer(self, answer: re.Match) -> bool:
        """An answer with no name is taken only where it is clear which question it is for."""
        if answer["unit"] and not answer["number"]:
            held = {name: doubt.number for name, doubt in self.doubts.items() if doubt.number}
            fitting = [name for name in held if _factor(name, answer["unit"])]
            for name in fitting:
                self._take(name, held[name], answer["unit"])
            return bool(fitting)
        asked = list(self.questions())
        if len(asked) == 1 and asked != [UNREAD]:
            self._state(asked[0], answer)
        return bool(asked)  # if it was not taken, the questions come again

    def _read(self, message: str) -> None:
        mentions, was_asked = list(_MENTION.finditer(message)), UNREAD in self.questions()
        starts, ends = [0, *(m.end() for m in mentions)], [*(m.start() for m in mentions), len(message)]
        gaps = [_BREAK.split(message[start:end]) for start, end in zip(starts, ends, strict=True)]
        said: dict[str, float | None] = {}
        if was_asked and sum(map(_is_optional, mentions)) >= len(self.unread):
            self.unread = []
        for mention, before, after in zip(mentions, gaps, gaps[1:], strict=False):
            name = next(name for name in _NAMES if mention[name])
            if _FILLER.sub(
                "", f"{before[-1]} {after[0]}"
            ):  # as in "platelets under 20" or "dopamine 5 stopped"
                clause = f"{before[-1]}{mention[0]}{after[0]}".strip()[:80]
                self._doubt(name, f"I did not understand “{clause}”. {ask_for(name)}")
            else:
                self._state(name, mention)
            if name in said and said[name] != self.values.get(name):
                self._doubt(name, f"There is more than one {QUANTITIES[name].label}. {ask_for(name)}")
            if name in QUANTITIES:
                said[name] = self.values.get(name)
        if any(said.get(drug) for drug in DRUGS):  # this says which vasopressor was meant
            self.doubts.pop("drugs", None)
        self.unread += [clause.strip() for gap in gaps for clause in gap if _FILLER.sub("", clause)]

    def _state(self, name: str, found: re.Match) -> None:
        fields = found.groupdict()
        is_denied = bool(fields.get("no")) or (found["answer"] or "yes").lower() != "yes"
        if name == "drugs":
            if not is_denied or found["number"]:
                return self._doubt(name, ask_for(name))
            self.doubts.pop(name, None)
            for drug in DRUGS:
                if self.values.get(drug):  # "no inotropes" may or may not be meant to take it back
                    self._doubt(drug, ask_for(drug))
                elif drug not in self.doubts:
                    self._set(drug, 0)
            return None
        quantity, word = QUANTITIES[name], fields.get(name) or ""
        meant = [value for words, value in quantity.words.items() if re.fullmatch(words, word, re.IGNORECASE)]
        if meant and not (is_denied or found["number"]):
            self._set(name, meant[0], f"“{word}”")
        elif meant or (is_denied and (found["number"] or quantity.none is None)):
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
    if name == "drugs":
        return "Which vasopressor, and at what dose in µg/kg/min?"
    if name == "respiratory_support":
        return "Is there respiratory support, yes or no?"
    quantity = QUANTITIES[name]
    return f"What is the {quantity.label}{f', in {quantity.unit}' if quantity.unit else ''}?"


def _is_optional(mention: re.Match) -> bool:
    return not any(map(mention.group, REQUIRED))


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
