"""Whether a phrase that looks like a date may mean something else, by the words around it.

A missing row costs a model some arithmetic, while a wrong one is believed. So any doubt is enough.
"""

import re
from typing import Literal

_REACH = 40  # characters on each side of a phrase


def _ending(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{words})[ ]$", re.IGNORECASE | re.VERBOSE)


def _starting(words: str) -> re.Pattern[str]:
    return re.compile(rf"[ ](?:{words})\b", re.IGNORECASE | re.VERBOSE)


_LABEL = _ending(
    r"""option|choice|plan|step|item|number|no\.|room|floor|gate|seat|table|line|row|page|chapter|section|part
    |version|release|build|order|ticket|invoice|issue|phase|level|tier|group|team|route|bus|flight|platform"""
)
_IN_A_NUMBER = re.compile(r"(?:\d[.:,]|[#$€£])$")
_NUMBER_GOES_ON = re.compile(r"[.:/]\d|,\d{3}\b|[ ]?[%°]")
_BEFORE_A_DAY = _ending(
    r"(?:on|by|from|to|until|till|through|since|before|after|between|and|or|for|due|of|is)(?:[ ]the)?"
)
_NO_VERB_FOLLOWS = re.compile(
    r"\s*(?:$|[.?!;:)\n–-]|,(?![ ]?(?:however|in[ ]fact|of[ ]course|though))|\d)"
    r"|[ ](?:at|to|and|or|from|for|until|till|through|with|please|is|was|in[ ]the)\b",
    re.IGNORECASE,
)
_VERB = _starting("be|not|have|also|well|still|never")
_UNIT = _starting(r"people|percent|times|am|pm|k?m|kg|(?:mile|step|minute|hour|day|week|dollar|euro|pound)s?")
_PLURAL = re.compile(r"[ ](?!(?:works|suits|sounds|looks|seems|does|thanks)\b)[a-z]{2,}[^\Waisu]s\b")
_BARE_NUMBER = re.compile(r"[ ]\d\d?(?:st|nd|rd|th)?\b(?![:.]\d|[ ]?[ap]\.?m)", re.IGNORECASE)
_OTHER_YEAR = _starting(r"(?:of[ ])?(?:this|next|last)[ ]year")
_SHIFTED = _ending("next|last|every|each")
_NAMED_DAY = _ending(
    """black|cyber|good|easter|palm|ash|maundy|holy|shrove|fat|whit|pentecost|trinity|advent|mothering|super
    |giving|bloody|blue|green|casual|taco|pancake|patch|business|remembrance|holiday|thanksgiving|bowl|ruby"""
)
_NAME_GOES_ON = _starting("times|telegraph|night[ ]live")
_OTHER_WEEK = _ending(
    r"""every|each|any|other|that|following|previous|past|first|second|third|fourth|final|\d(?:st|nd|rd|th)
    |(?:next|last)[ ]week(?:,|'s)?(?:[ ]on)?|weeks?(?:[ ]on)?(?<!this[ ]week)(?<!this[ ]week[ ]on)"""
)
_PLACED = re.compile(
    r""",?[ ](?:(?:the[ ])?\d\d?(?:st|nd|rd|th)\b|\d{4}[-./]\d|\d\d?/\d|week\b|next[ ]month
    |(?:after|before)[ ](?!\d|noon|lunch|dinner|work|school|midday|midnight)|in[ ]\w+[ ]weeks?\b
    |(?:to|until|till|through|and|or)[ ]\w+day[ ](?:of[ ])?(?:this|next|last)[ ]week)""",
    re.IGNORECASE | re.VERBOSE,
)
_PART_OF = _starting(r"of|in[ ](?:(?:jan|febr)uary|march|april|may|june|july|august|\w+[eo]m?ber|\d{4})")
_RATE = _ending("once|twice|times|hours|minutes|days")
_PART_OF_DAY = re.compile(r"[ ](?:Morning|Afternoon|Evening|Night)\b")
_CAPITAL_AHEAD = re.compile(r"[ ][A-Z][a-z]")
_CAPITAL_BEHIND = re.compile(r"(?:[\w,][ ][A-Z][a-z]+|\b[A-Z]{3,})[ ]$")
_LEADS_IN = _ending("on|for|by|from|to|until|and|or|is")
_ADDRESS_AHEAD = re.compile(r"@|\.(?:com|org|net|io|txt|md|pdf|csv|json|docx?|xlsx?)\b")
_ADDRESS_BEHIND = re.compile(r"(?:@|://\S*)$")

_PAST = re.compile(
    r"""\b(?:(?:did|was|were|had)(?:n['\u2019]?t)?|been|since|ago|so[ ]far|back[ ](?:in|on)|[a-z]+[a-df-z]ed
    |went|gone|came|got|took|taken|made|gave|given|saw|seen|met|said|told|spoke|sent|spent|sold|bought|paid|won|lost
    |wrote|written|ran|ate|drank|slept|drove|flew|fell|rose|grew|broke|began|held|kept|left|found|felt|heard|forgot
    |brought|caught|taught|built|chose|withdrew|done|how[ ](?:has|have))\b""",
    re.IGNORECASE | re.VERBOSE,
)
_ONLY_LOOKS_PAST = re.compile(
    r"""^\W*(?:am|is|are)(?:[ ]\w+){1,3}[ ]\w+ed\b|(?:\b(?:am|is|are|be)|['\u2019](?:m|re))[ ]\w+ed\b
    |(?<!\bi[ ])(?<!\bwe[ ])(?<!\bwho[ ])\b(?:booked|planned|scheduled|lined)\b
    |(?:\bhave|['\u2019]ve)(?:[ ]\w+)?[ ]got\b
    |\ban?(?:[ ]\w+){1,2}[ ](?:called|named|titled)\b|(?<=\w[ ])(?-i:[A-Z][a-z]+ed)\b|\bhundred\b""",
    re.IGNORECASE | re.VERBOSE,
)
_PAST_DAY = re.compile(
    r"\b(?:yesterday|(?:last|past) (?:night|week|weekend|month|year|\w+day))\b", re.IGNORECASE
)
_PRESENT = re.compile(r"\b(?:am|is|are|do|does|can|have (?:i|we) got)\b|\bwhat['\u2019]?s\b", re.IGNORECASE)
_FUTURE = re.compile(
    r"""\b(?:will|shall|going[ ]to|upcoming|coming|tomorrow|next|free|available|remind
    |book|schedule|reschedule|plan|reserve|create|add|set[ ]up|move|shift|cancel)\b|['\u2019]ll\b""",
    re.IGNORECASE | re.VERBOSE,
)
_SURELY_PAST = _ending(
    r"""since(?:[ ]the)?|(?:did[ ](?:i|we)[ ](?:have|do|sell|spend|earn|meet|work)|was[ ]i|were[ ]we|happened)
    (?:[ ](?:anything|busy|any[ ]\w+))?(?:[ ]on(?:[ ]the)?)?"""
)
_SURELY_FUTURE = _ending(
    r"(?:am[ ]i|are[ ]we|will[ ](?:i|we)[ ]be)(?:[ ](?:free|busy|available))?(?:[ ]on(?:[ ]the)?)?"
)
_ENDS_A_CLAUSE = re.compile(
    r"\s*(?:$|[.?!])|,?[ ](?:at|morning|afternoon|evening|night|until|please)\b", re.IGNORECASE
)
_TO_AN_END = re.compile(
    r"\b(?:to|until|till?|through|thru|end\w*|return\w*|back|out)\b|^ ?[-\u2013\u2014] ?$", re.IGNORECASE
)

Tense = Literal["past", "future", "open"]


def tense_of(sentence: str, before: Tense) -> Tense:
    """Where a sentence may point. One with no verb, such as "And Tuesday?", points where the one `before` did."""
    if _PAST.search(_ONLY_LOOKS_PAST.sub("", sentence)):
        return "past"
    if _FUTURE.search(sentence):
        return "future"
    if _PAST_DAY.search(sentence):
        return "past"
    return "open" if _PRESENT.search(sentence) else before


def sure_tense(match: re.Match[str]) -> Tense:
    """Where the phrase itself points. In "Did I book anything for Friday?" the verb's tense does not say."""
    before = match.string[max(match.start() - _REACH, 0) : match.start()]
    if not _ENDS_A_CLAUSE.match(match.string, match.end()):  # "since Monday is a holiday"
        return "open"
    if _SURELY_PAST.search(before):
        return "past"
    return "future" if _SURELY_FUTURE.search(before) else "open"


def is_range(start: re.Match[str], end: re.Match[str]) -> bool:
    """Whether two phrases that follow each other may be the ends of one stretch of time."""
    before, between = (
        start.string[max(start.start() - _REACH, 0) : start.start()],
        start.string[start.end() : end.start()],
    )
    return len(between) < _REACH and bool(_TO_AN_END.search(between) or "between" in before.lower())


def is_label(text: str, start: int) -> bool:
    """Whether the number at `start` names a thing, as in "Option 2", or ends a time or an amount."""
    before = text[max(start - _REACH, 0) : start]
    is_cardinal = not re.match(r"\d+(?:st|nd|rd|th)", text[start : start + 4])
    return bool(_IN_A_NUMBER.search(before) or (is_cardinal and _LABEL.search(before)))


def is_in_doubt(match: re.Match[str]) -> bool:
    """For a match of the phrases in `dates`, whose groups say what it was taken for."""
    text, (start, end) = match.string, match.span()
    before, after = text[max(start - _REACH, 0) : start], text[end : end + _REACH]
    if _ADDRESS_BEHIND.search(before) or _ADDRESS_AHEAD.match(after):
        return True
    if match["iso"]:
        return match["sign"] == "." and bool(_LABEL.search(before) or _NUMBER_GOES_ON.match(after))
    if month := match["month"] or match["month2"] or match["whole"]:
        return not (match["year"] or match["year2"]) and _month_in_doubt(match, month, before, after)
    if match["weekday"]:
        return not match["of"] and _weekday_in_doubt(match, before, after)
    if match["near"]:  # "USA Today", "The Tonight Show"
        opens = not before.strip() or before.rstrip(" ")[-1] in ".?!:\n"
        return not opens and _is_in_a_name(match[0], before, after)
    if match["reach"] and match["reach"].lower() == "in":  # "twice in a week"
        return bool(_RATE.search(before))
    is_last = not match[0].lower().startswith(("this", "next"))  # "the last week of March"
    return is_last and bool(_PART_OF.match(after))


def _month_in_doubt(match: re.Match[str], month: str, before: str, after: str) -> bool:
    if _OTHER_YEAR.match(after) or _SHIFTED.search(before):
        return True
    is_led = bool(match["whole"] or not before.strip() or _BEFORE_A_DAY.search(before))
    day = match["day"] or match["day2"] or ""
    if month.lower() in ("may", "march", "mar") and not re.search(
        r"day\b|\d\w* of ", match[0], re.IGNORECASE
    ):
        may_be_verb = not month.istitle() or _VERB.match(after) or re.match(r" [A-Z]", after)
        is_ordinal = not day.isdigit()
        if match["month2"]:  # no verb takes an ordinal
            if not month.istitle() and not (is_led or is_ordinal or _NO_VERB_FOLLOWS.match(after)):
                return True
        elif may_be_verb and not ((is_led or is_ordinal) and _ends_a_date(month, after)):
            return True
    if match["whole"]:  # "for June Smith"
        return bool(_CAPITAL_AHEAD.match(after))
    if not day.isdigit():
        return False
    if match["month2"] and (_NUMBER_GOES_ON.match(after) or _UNIT.match(after)):  # "in May 20 people came"
        return True
    return not is_led and bool(_PLURAL.match(after) or (match["month"] and _BARE_NUMBER.match(after)))


def _ends_a_date(month: str, after: str) -> bool:
    return bool(_NO_VERB_FOLLOWS.match(after) or (month.istitle() and after.startswith((" I ", " I'"))))


def _weekday_in_doubt(match: re.Match[str], before: str, after: str) -> bool:
    if _PLACED.match(after) or _PART_OF.match(after):  # "Friday the 13th", "the last Friday of June"
        return True
    if match["which"]:
        return False
    is_named = _NAMED_DAY.search(before) or _NAME_GOES_ON.match(after)
    return bool(is_named or _OTHER_WEEK.search(before)) or _is_in_a_name(match[0], before, after)


def _is_in_a_name(phrase: str, before: str, after: str) -> bool:
    """Whether it is one of several capitalised words, as in "Sunday Times"."""
    if part := _PART_OF_DAY.match(after):
        after = after[part.end() :]
    follows = _CAPITAL_BEHIND.search(before) and not _LEADS_IN.search(before)
    return phrase.istitle() and bool(follows or _CAPITAL_AHEAD.match(after))
