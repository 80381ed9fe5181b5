"""What a renderer or an autolinker could take for an address."""

import re
from collections.abc import Mapping

from toolaware._support.yielding import giving_way

# The endings that autolinkers accept on a name with no scheme and no path.
_COUNTRY = (
    "a[cdefgilmnoqrstuwxz]|b[abd-jmnorstvwyz]|c[acdf-ik-oru-z]|d[ejkmoz]|e[cegrstu]|f[ijkmor]|g[abd-ilmnp-uwy]|"
    "h[kmnrtu]|i[del-oq-t]|j[emop]|k[eghimnprwyz]|l[abcikr-vy]|m[acdeghk-z]|n[acefgilopruz]|om|"
    "p[ae-hk-nrstwy]|qa|r[eosuw]|s[a-eg-ortuvxyz]|t[cdfghj-ortvwz]|u[agksyz]|v[aceginu]|w[fs]|y[et]|z[amw]"
)
_CLASSIC = f"{_COUNTRY}|com|org|net|edu|gov|biz|info|name|pro|web|xxx|aero|asia|coop|museum|shop|рф"
_RECENT = "app|dev|xyz|top|site|online|cloud|link|ss"  # some link these too, most readily before a path

# A stretch of text that one address could fill. Brackets count only as in `?ids[]=1`.
RUN = r"""(?:[^\s<>\[\]`"|\x00-\x1f\x7f\u2013-\u2026\u3000-\u303f\uff00-\uff65]|\[\w*\](?=[=\[]))++"""
# Scripts that put no space between a word and an address: Thai, Lao, Myanmar, Khmer, Chinese, Japanese, Korean.
UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af\uff00-\uff9f]"

# The signs of an address that is more than a name: a scheme that autolinkers know, `//`, `www.`, or a
# query in front of a mailbox.
_LOCATION = (
    r"(?:https?|ftp)\\?:\\?/\\?/(?=[^\s.,)]|[.,)]\S)|(?<![a-z0-9:/])//(?=localhost|[^/.@\s]{0,255}+(?:@|\.[^.\s]))"
    r"|(?<![a-z0-9])www\\?\.(?=\S)|(?:mailto|xmpp):(?=\S)|\?[^\s@?]{0,64}+@"
)
LOCATION = re.compile(_LOCATION, re.IGNORECASE)
# A name is linked unless it is the middle of a path or of an identifier: `docs/a.md`, `my_a.py`, `a.py.bak`.
_NAME = (
    r"(?:(?<![a-z0-9.:/@_-])|(?<=_)(?<![a-z0-9\\]_))(?:(?:[a-z0-9]|(?<=[^ !-#%-*,-{}]|[=^`])[.-])[a-z0-9.-]{0,700}?)??"
    r"(?<=[^\s!-#%-*,-/:-<>-@\[\]_`{}])\."
    rf"(?:(?:{_CLASSIC}|xn--[a-z0-9-]+)(?![^\W_]|-|(?:\.|_++)[a-z0-9])|(?:{_RECENT})(?=[/?#]\w))"
)
LINKABLE = re.compile(rf"{_LOCATION}|{_NAME}", re.IGNORECASE)
# What is noted as seen, where too much does no harm.
_MENTION = re.compile(
    rf"(?i){_LOCATION}|://|(?<=[^.\s])\.(?:{_CLASSIC}|{_RECENT}|xn--[\w-]+)(?![a-z0-9])"
    r"|\.(?!(?:js|ts|txt|csv|json|pdf)\b)[a-z]{2,24}(?::\d+)?(?:/|[?#]\w)|(?:\.\d{1,3}){3}(?::\d+)?/[a-z?]"
)
_SIGN = re.compile(r"[.:/?]\S")  # each of those holds one, and this is found far sooner

_DOMAIN = r"(?:[a-z0-9]{1,63}+(?:-{1,2}[a-z0-9]{1,63}+){0,9}+\.){1,9}"
_USER = r"[a-z0-9]++(?:[._+-][a-z0-9]++)*+"
# Scheme, host and path of an address whose host no parser can read in another way.
WEB = re.compile(rf"(?ia)(https?://)?((?:{_DOMAIN})?[a-z0-9]{{1,63}})(?::[1-5]?\d{{1,4}})?([/?#].*)?")
MAILBOX = re.compile(rf"(?ia)(?:mailto:)?{_USER}@{_DOMAIN}[a-z]{{2,24}}")
# What is exempt in an e-mail address: its domain, and a name such as `jane.li` where all would link as one.
EMAIL = re.compile(
    rf"""(?ia)(?:^[ "]?(?:\(|\*\*(?=[^*]+\w\*\*[.,:]?$))?(?:mailto:)?(?!www\.){_USER}"""
    rf"""(?=@{_DOMAIN}(?:{_CLASSIC})[*).,;:!?]*[ "]?$)|(?<=[a-z0-9]))"""
    rf"""@{_DOMAIN}[a-z]{{2,24}}(?=[*_).,;:!?']*+(?:$|[ <>\[\]`"|])|[,;]|'s|[^\x00-\u2012])"""
)

_RUN = re.compile(RUN)
_SCHEME = re.compile(r"https?://|(?<![a-z0-9+])[a-z][a-z0-9+]{0,30}://|mailto:", re.IGNORECASE | re.ASCII)
_WORDS_BEFORE = re.compile(rf"[^.]*{UNSPACED}(?=[A-Za-z0-9])")
_WORDS_AFTER = re.compile(rf"(?<=[!-~]){UNSPACED}")
_NUMBERS, _CONTAINERS = (int, float), (dict, list, Mapping, tuple, set, frozenset)
_OPENING = "(*_~'{"
_CLOSING = ".,;:!?*_~'}\\"


def split(run: str) -> tuple[str, str, str]:
    """A run as what leads up to its address, the address, and the sentence's punctuation after it."""
    if scheme := _SCHEME.search(run):
        start = scheme.start()
    elif words := _WORDS_BEFORE.match(run):
        start = words.end()
    else:
        start = len(run) - len(run.lstrip(_OPENING))
    end = len(run)
    unopened = run.count(")", start) - run.count("(", start)
    while end > start and (run[end - 1] in _CLOSING or (run[end - 1] == ")" and unopened > 0)):
        end -= 1
        unopened -= run[end] == ")"
    return run[:start], run[start:end], run[end:]


def before_words(address: str) -> str:
    """An address up to where the words of an unspaced script may have run into it."""
    words = _WORDS_AFTER.search(address)
    return split(address[: words.start()])[1] if words else address


def addresses(value: object) -> set[str]:
    """The addresses in a text, or in the keys and values of anything JSON-like."""
    words: set[str] = set()
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            if "." in item or ":" in item:
                words.update([word for word in item.split() if "." in word or ":" in word])
        elif type(item) not in _NUMBERS and isinstance(item, _CONTAINERS) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
    return {address for word in giving_way(words) if may_hold_address(word) for address in _in_word(word)}


def may_hold_address(text: str) -> bool:
    return bool(_SIGN.search(text) and _MENTION.search(text))


def _in_word(word: str) -> list[str]:
    found = []
    for run in _RUN.findall(word):
        _, address, tail = split(run)
        if _MENTION.search(address):
            # Nothing says whether a last `_` or `.` belongs to the address, so both readings count.
            found += [address, address + tail] if tail and not tail.strip("._~") else [address]
            if _MENTION.search(shorter := before_words(address)):
                found.append(shorter)
    return found
