"""Secrets, known by their shape or by the name that they stand under.

Every pattern starts at a literal and is bounded or never backtracks, which keeps the time linear.
"""

import re
from collections.abc import Iterator

from toolaware.redaction.spans import GUESSED, Span, occurrences

_VENDORS = re.compile(
    r"""(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2}))(?:
      sk-(?:ant|proj|svcacct|admin|or)-[\w-]{12,} | sk-(?=[\w-]{0,40}[A-Z0-9])[\w-]{20,} | sk-[a-z]{20,}
    | [sr]k_(?:live|test)_\w{10,} | whsec_[\w+/=]{16,}                       # Stripe
    | gh[pousr]_\w{20,} | github_pat_\w{20,} | gl(?:pat|rt|dt|ptt)-[\w-]{16,}  # GitHub, GitLab
    | x(?:ox[abeoprs]|app)-[\w-]{10,}                                        # Slack
    | (?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16,}                                   # AWS
    | AIza[\w-]{30,} | ya29\.[\w.-]{20,}[\w-] | GOCSPX-[\w-]{20,}                  # Google
    | (?:hf|gsk|npm|r8|lin_api|ntn|sbp|pul|figd|shp(?:at|ss|ca|pa)|do[opr]_v1)_[A-Za-z0-9]{28,}[\w-]*
    | (?:xai|pplx|tvly|key)-[A-Za-z0-9]{30,} | (?:pypi-Ag|nvapi-|ATATT3|hv[sb]\.|sq0(?:atp|csp)-)[\w=-]{20,}
    | SG\.[\w-]{16,64}\.[\w-]{16,} | (?:SK|dapi)[0-9a-f]{32}\b               # SendGrid, Twilio, Databricks
    | AGE-SECRET-KEY-1\w{20,} | [0-9]{8,10}:AA[\w-]{30,}                     # age, Telegram
    | eyJ[\w-]{8,}(?:\.[\w-]*+){2}(?:\.[\w-]+)* | (?P<not_jwt>eyJ[\w-]*)
    )""",
    re.VERBOSE | re.ASCII,
)
_LONG_WORD = re.compile(b"a" * 16 + b"+")  # a literal start is what makes `re` quick
_PLAIN_ID = re.compile(r"[0-9a-fTZ:.+-]+")
_WORDS = bytes(97 if chr(c).isalnum() or chr(c) in "_-.:+/=%" else 32 for c in range(128)).ljust(256)
_WEBHOOK = re.compile(r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})")
# A key that was cut off has no last line, so it ends with the last thing that looks like its body.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
    r"(?:(?:[^-]|-(?!----))*+-----END [A-Z0-9 ]{1,50}-----"
    r"|(?:(?:\s|\\+[nr])*+(?:[A-Z][\w-]{2,12}: [^\n\\]*|[A-Za-z0-9+/=]{16,}))*+"
    r"(?:(?:\n|\r\n|\\+n)[A-Za-z0-9+/=]+)?)"
)
URL_PASSWORD = re.compile(
    r"""://[^\s:/"]{0,128}:(?![0-9]{1,5}(?:[/?#,;]|\s))([^\s/"]{1,256}|[^\s@"]{1,256})@(?=[\w\[])"""
)

_NAME = re.compile(
    r"(?:pass(?:word|wd|phrase|code|wort)s?|pwd|secrets?|authorization|cookies?|credentials?|token"
    r"|(?:api|access|secret|private|signing|encryption|master|account|subscription|license|auth|app)keys?"
    r"|(?:api|access|auth|refresh)tokens|(?:db|smtp|mail|user|admin|root|redis|ftp|proxy|^)pass"
    r"|^(?:auth|jwt|bearer|otp|cvv|cvc))(?:value|hash|confirm|confirmation|base|[0-9])?$"
)
_HARMLESS = re.compile(
    r"(?:pag(?:e|ing|ination)|next|prev|previous|continuation|cursor|sync|delta|resume|idempotency"
    r"|max|min|num|per|first|stop|[be]os|pad)token$"
)
_SEPARATORS = re.compile(r"[\s_.-]")
# These run on lower-case text. The words only find candidates; `is_secret_name` decides.
_KEYWORDS = ["pass", "pwd", "secret", "auth", "cookie", "credential", "token", "key", "jwt", "otp", "cvv"]
_KEYWORDS += ["cvc", "sig", "bearer", "basic"]
_MENTION = re.compile(
    r"[a-z0-9_]{3,26}+"
    r"""(?=(?P<link>\\{0,3}["']?\]?[ \t]{0,8}(?:=>|:=|:(?!:)|={1,2})[ \t]{0,40}|>(?=[^<]{1,200}</)|"""
    r"(?: (?:for|of|on) [^\n,:=]{1,80}?)? (?:is|was|to):? +(?:now )?| )[^\s])"
)
_QUOTED = re.compile(
    r"""(?:\[\s*|SecretStr\()?[bru]?(?:"((?:[^"\\\n]|\\.)*+)|'((?:[^'\\\n]|\\.)*+)|`([^`\n]*+)|“([^”\n]*+)"""
    r"""|(?P<escape>\\{1,3})"((?:(?!(?P=escape)")(?:\\\\\\"|[^\n]))*+))"""
)
_NEXT_IN_LIST = re.compile(r"""\\{0,3}["']\s{0,8},\s{0,40}""")
_BARE = re.compile(
    r"""(?i:(?:bearer|basic|token|bot|negotiate|apikey) +)?(?!\{[\s"'\\{}]|\[[\s{\]])"""
    r"""((?:[^\s"'\\&;,<]|["'](?=\w)|\\(?![nr"'])|<(?!/)|[&;,](?![\w.-]{1,40}=|\\?["']))++)"""
)
_COOKIES = re.compile(r"""([^\s=;"'\\]{1,100}=[^\s;"'\\]*(?:; ?[^\s=;"'\\]{1,100}=[^\s;"'\\]*)*+)""")
_CREDENTIAL = re.compile(r"[\w.~+/-]{8,}=*", re.ASCII)
_SAID_OUTRIGHT = re.compile(r"""["'`]\w|(?=\S{6})[^\s\d(]{0,40}\d""")  # "log in with password hunter2"
_ORDINARY = re.compile(r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,15})(?:[ _'-][a-z]{1,12}|_[A-Z]{1,12})?[.!?]?")
_NO_VALUE = re.compile(
    r"true|false|null|none|nil|undefined|str|string|int|integer|bool|boolean|[\W_]*"
    r"|[\W_]*+enc1[a-z2-7]{45,}+[\W_]*",  # what `data.protect` gives, which is made to be passed around
    re.I,
)
_DESCRIPTION = re.compile(
    r"\w+(?:ed|ing|ly|ble)|.{1,3}|(?:in)?(?:correct|valid|secure)|wrong|weak|strong|empty|blank|short|long"
    r"|still|also|just|very|never|always|same|safe|good|fine|lost|gone|sent|reset|optional|what|that|this"
    r"|your|being|about|case.\w+|secret|private|mandatory|different|stolen|forgotten|hidden|unknown"
)


def is_secret_name(name: str) -> bool:
    """Whether a value under this name is a secret: `db_password` and `X-Api-Key`, but not `max_tokens`."""
    name = _SEPARATORS.sub("", name[-64:].lower())
    return bool(_NAME.search(name)) and not _HARMLESS.search(name)


def is_ordinary(value: str) -> bool:
    """Whether `value` reads as a plain word or two, such as "required" or "not set"."""
    return bool(_ORDINARY.fullmatch(value))


def find_credentials(text: str, plain: str, lower: str) -> Iterator[Span]:
    """Where the secrets are. `plain` and `lower` are `text` folded to ASCII, with the same offsets."""
    for word in _LONG_WORD.finditer(plain.encode().translate(_WORDS)):
        if not _PLAIN_ID.fullmatch(plain, *(span := word.span())):
            yield from (
                Span(*m.span(), "SECRET") for m in _VENDORS.finditer(plain, *span) if not m["not_jwt"]
            )
    if "://" in text:
        for pattern in (URL_PASSWORD, _WEBHOOK) if "@" in text else (_WEBHOOK,):
            for match in pattern.finditer(text):  # "user:password@host" may well be an example
                yield Span(*match.span(1), "SECRET", GUESSED if is_ordinary(match[1]) else 1.0)
    if "-----BEGIN" in text:
        yield from (Span(*m.span(), "SECRET") for m in _PRIVATE_KEY.finditer(text))
    done = 0
    for at in sorted(occurrences(_KEYWORDS, lower)):
        if at >= done and (mention := _MENTION.match(lower, at)):
            done = mention.end()
            for start, done in _values(text, lower, mention):
                if not _NO_VALUE.fullmatch(text, start, done):
                    yield Span(start, done, "SECRET", GUESSED)


def _values(text: str, lower: str, mention: re.Match[str]) -> Iterator[tuple[int, int]]:
    """The secret values, if any, that follow a word such as "password"."""
    word, link, start = mention[0], mention["link"], mention.end("link")
    if link == " " and word in ("bearer", "basic"):
        found = _CREDENTIAL.match(text, start)
        value = found[0].rstrip(".") if found else ""
        encoded = len(value) % 4 == 0 and not value[1:].islower() and not value.isupper()
        if value and not is_ordinary(value) and (word == "bearer" or encoded):
            yield start, start + len(value)
        return
    before = lower[max(0, mention.start() - 40) : mention.start()]
    prefix = before[len(before.rstrip("abcdefghijklmnopqrstuvwxyz0123456789_.-")) :]
    name, before = prefix + word, before[: len(before) - len(prefix)]
    if name in ("key", "token") and before.endswith(" "):  # "API key", "page token"
        name = before[:-1].rpartition(" ")[2] + name
    if link == " " and not name.startswith("--"):
        if not (name in ("password", "apikey") and _SAID_OUTRIGHT.match(text, start)):
            return
    elif (link[0] == "]" and word[-1].isdigit()) or (link == ">" and not before.endswith("<")):
        return  # a placeholder; not a tag
    signature = link == "=" and name.rpartition("-")[2] in ("sig", "signature")
    if not (signature or is_secret_name(name)) or (name == "pass" and link.startswith((":", " "))):
        return
    if quoted := _QUOTED.match(text, start):
        while quoted:
            yield quoted.span(quoted.lastindex or 0)
            comma = _NEXT_IN_LIST.match(text, quoted.end()) if text[start] == "[" else None
            quoted = comma and _QUOTED.match(text, comma.end())
    elif bare := (_COOKIES if word.startswith("cookie") else _BARE).match(text, start):
        value = bare[1].rstrip(".,;:)}")
        if value.endswith("]") and "[" not in value:
            value = value.rstrip("]})")
        is_prose = link[0] == " " and link.strip()[:1].isalpha() and ":" not in link
        if is_prose and (is_ordinary(value) or len(value) < 4):
            named_outright = word.startswith("pass") and not link.endswith("to ")
            if not named_outright or _DESCRIPTION.fullmatch(value.rstrip("!?").lower()):
                value = ""
        yield bare.start(1), bare.start(1) + len(value)
