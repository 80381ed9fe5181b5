"""What a renderer or an autolinker could take for an address."""

import re
from collections.abc import Mapping

# The endings that autolinkers accept on a name with no scheme and no path.
_COUNTRY = (
    "a[cdefgilmnoqrstuwxz]|b[abd-jmnorstvwyz]|c[acdf-ik-oru-z]|d[ejkmoz]|e[cegrstu]|f[ijkmor]|g[abd-ilmnp-uwy]|"
    "h[kmnrtu]|i[del-oq-t]|j[emop]|k[eghimnprwyz]|l[abcikr-vy]|m[acdeghk-z]|n[acefgilopruz]|om|"
    "p[ae-hk-nrstwy]|qa|r[eosuw]|s[a-eg-ortuvxyz]|t[cdfghj-ortvwz]|u[agksyz]|v[aceginu]|w[fs]|y[et]|z[amw]"
)
_CLASSIC = f"{_COUNTRY}|com|org|net|edu|gov|biz|info|name|pro|web|xxx|aero|asia|coop|museum|shop|рф"
_ENDING = rf"(?:{_CLASSIC}|app|dev|xyz|top|site|online|cloud|link|ss|xn--[\w-]+)(?![a-z0-9])"

# A stretch of text that one address could fill. Brackets count only as in `?ids[]=1`.
RUN = r"""(?:[^\s<>\[\]`"|\x00-\x1f\u2013-\u2026\u3000-\u303f\uff00-\uff65]|\[\w*\](?=[=\[]))++"""
# The signs of an address that carries more than a name: a scheme, `//`, `www.`, or a path after a name.
_LOCATION = (
    r":\\?/\\?/|//(?=localhost|[^/.@]{0,255}+(?:@|\.[^.]))|(?<![a-z0-9])www\\?\.(?=.)|(?:mailto|xmpp):(?=.)"
    r"|\.(?!(?:js|ts|txt|csv|json|pdf)\b)[a-z]{2,24}(?::\d+)?(?:/|[?#]\w)|(?:\.\d{1,3}){3}(?::\d+)?/[a-z?]"
)
LOCATION = re.compile(_LOCATION, re.IGNORECASE)
LINKABLE = re.compile(rf"{_LOCATION}|(?<=[^.\s])\.{_ENDING}", re.IGNORECASE)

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
_OPENING = "(*_~'{"
_CLOSING = ".,;:!?*_~'}\\"


def split(run: str) -> tuple[str, str, str]:
    """A run as what leads up to its address, the address, and the sentence's punctuation after it."""
    scheme = _SCHEME.search(run)
    start = scheme.start() if scheme else len(run) - len(run.lstrip(_OPENING))
    end = len(run)
    unopened = run.count(")", start) - run.count("(", start)
    while end > start and (run[end - 1] in _CLOSING or (run[end - 1] == ")" and unopened > 0)):
        end -= 1
        unopened -= run[end] == ")"
    return run[:start], run[start:end], run[end:]


def addresses(value: object) -> set[str]:
    """The addresses in a text, or in the keys and values of anything JSON-like."""
    found: set[str] = set()
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            if "." in item or ":" in item:
                found.update(*(_in_word(word) for word in item.split() if "." in word or ":" in word))
        elif isinstance(item, Mapping | list | tuple | set | frozenset) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
    return found


def _in_word(word: str) -> list[str]:
    found = []
    for run in _RUN.findall(word):
        if LINKABLE.search(run):
            _, address, tail = split(run)
            # Nothing says whether a last `_` or `.` belongs to the address, so both readings count.
            found += [address, address + tail] if tail and not tail.strip("._~") else [address]
    return found
