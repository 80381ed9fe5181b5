"""Secrets, known by their shape.

Every pattern starts at a literal and is bounded or never backtracks, which keeps the time linear.
"""

import re
from collections.abc import Iterator

from toolaware.redaction.spans import GUESSED, Span

_VENDORS = re.compile(
    r"""(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2})|(?<=bot)(?=[0-9]))(?:
      sk-(?:ant|proj|svcacct|admin|or)-[\w-]{12,} | sk-(?=[\w-]{0,40}[A-Z0-9])[\w-]{20,} | sk-[a-z]{20,}
    | [sr]k_(?:live|test)_\w{10,} | whsec_[\w+/=]{16,}                       # Stripe
    | gh[pousr]_\w{20,} | github_pat_\w{20,} | gl(?:pat|rt|dt|ptt)-[\w-]{16,}  # GitHub, GitLab
    | x(?:ox[abeoprs]|app)-[\w-]{10,}                                        # Slack
    | (?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16,}                                   # AWS
    | AIza[\w-]{30,} | ya29\.[\w.-]{20,}[\w-] | GOCSPX-[\w-]{20,}                  # Google
    | (?:hf|gsk|npm|r8|lin_api|ntn|sbp|pul|figd|shp(?:at|ss|ca|pa)|do[opr]_v1)_[A-Za-z0-9]{28,}[\w-]*
    | (?:xai|pplx|tvly|key)-[A-Za-z0-9]{30,} | (?:pypi-Ag|nvapi-|ATATT3|hv[sb]\.|sq0(?:atp|csp)-)[\w=-]{20,}
    | SG\.[\w-]{16,64}\.[\w-]{16,} | (?:SK|dapi)[0-9a-f]{32}\b               # SendGrid, Twilio, Databricks
    | AGE-SECRET-KEY-1\w{20,} | [0-9]{6,12}(?::|%3[Aa])AA[\w-]{30,}           # age, Telegram
    | eyJ[\w-]{8,}(?:\.[\w-]*+){2}(?:\.[\w-]+)* | (?P<not_jwt>eyJ[\w-]*)
    )""",
    re.VERBOSE | re.ASCII,
)
_LONG_WORD = re.compile(b"a" * 16 + b"+")  # a literal start is what makes `re` quick
_PLAIN_ID = re.compile(r"[0-9a-fTZ:.+-]+")
_WORDS = bytes(97 if chr(c).isalnum() or chr(c) in "_-.:+/=%" else 32 for c in range(128)).ljust(256)
_WEBHOOK = re.compile(
    r"/(?:hooks\.slack\.com/(?:services|workflows|triggers)|api/(?:v[0-9]+/)?webhooks(?=/[0-9]{17})"
    r"|(?:\w{1,9}\.)?discord(?:app)?\.com/api/webhooks|IncomingWebhook|hooks/catch|bot/v2/hook|with/key"
    r"|[\w-]{1,40}\.infura\.io/v3|[\w-]{1,40}\.g\.alchemy\.com/v2)/([\w/-]{14,})"
)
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
_VARIABLE = re.compile(r"\$?\{{1,2}[A-Za-z_.]+\}{1,2}|\$[A-Z]+_[A-Z_]+|<[A-Za-z_-]+>|%s")
_ORDINARY = re.compile(r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,15})(?:[ _'-][a-z]{1,12}|_[A-Z]{1,12})?[.!?]?")


def is_ordinary(value: str) -> bool:
    """Whether `value` reads as a plain word or two, such as "required" or "not set"."""
    return bool(_ORDINARY.fullmatch(value))


def find_credentials(text: str, plain: str) -> Iterator[Span]:
    """Where the secrets are. `plain` is `text` folded to ASCII, with the same offsets."""
    for word in _LONG_WORD.finditer(plain.encode().translate(_WORDS)):
        if not _PLAIN_ID.fullmatch(plain, *(span := word.span())):
            yield from (
                Span(*m.span(), "SECRET") for m in _VENDORS.finditer(plain, *span) if not m["not_jwt"]
            )
    if "://" in text:
        for pattern in (URL_PASSWORD, _WEBHOOK) if "@" in text else (_WEBHOOK,):
            for match in pattern.finditer(text):  # "user:password@host" may well be an example
                if not _VARIABLE.fullmatch(match[1]):
                    yield Span(*match.span(1), "SECRET", GUESSED if is_ordinary(match[1]) else 1.0)
    if "-----BEGIN" in text:
        yield from (Span(*m.span(), "SECRET") for m in _PRIVATE_KEY.finditer(text))
