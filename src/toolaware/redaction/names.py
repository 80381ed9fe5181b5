"""What a field's name says of its value, and which values can be a credential under such a name."""

import re
import string

from toolaware.redaction import languages

# The kinds of name, from the surest down.
SECRET = "secret"  # password, api_key: any value but a remark such as "required"
SECRETS = "secrets"  # the same in the plural, which may stand over a count
DIRECTORY = "pwd"  # the same, or a working directory
LOGIN = "login"  # pass, credentials: a lone word may be a password, a count or a phrase is none
TOKEN = "token"  # token, cookie: nor is a short word one
RELATED = "related"  # prior_authorization, or the `status` of a token: only what looks random
KINDS = frozenset((SECRET, SECRETS, DIRECTORY, LOGIN, TOKEN, RELATED))

_SEPARATORS = re.compile(r"""[\s_.'"\\-]""")


def normalised(name: str) -> str:
    """`name` without its case and separators, so that `X-Api-Key` and `x_api_key` are one name."""
    return _SEPARATORS.sub("", name.lower())


def _any_of(words: tuple[str, ...]) -> str:
    return "|".join(map(normalised, words))


_PASSWORD = r"pass(?:word|wd|phrase|code)"
_KEY = r"(?:api|access|secret|private|signing|encryption|master|account|subscription|license|auth|app)key"
_ACCESS = r"(?:api|access|auth|refresh|bearer|session|secret)token"
_NAME = re.compile(
    rf"(?:(?P<{SECRET}>{_PASSWORD}|secret|{_KEY}|{_ACCESS}|^(?:jwt|otp|cvv|cvc)"
    rf"|(?:db|smtp|mail|user|admin|root|redis|ftp|proxy)pass"
    rf"|(?:{_any_of(languages.PASSWORDS)})(?:(?:del?|d[aou])?{languages.QUALIFIER})?)"
    rf"|(?P<{SECRETS}>(?:{_PASSWORD}|passwort|secret|{_KEY}|{_ACCESS})s)|(?P<{DIRECTORY}>pwd)"
    rf"|(?P<{LOGIN}>^pass|^auth|^mdp|credentials?|(?:^|^x|proxy|http|headers?)authorization)"
    rf"|(?P<{TOKEN}>token|cookies?|^bearer|{_any_of(languages.AMBIGUOUS)})|(?P<{RELATED}>authorization))"
    r"(?:value|hash|confirm|confirmation|base|[0-9])?$"
)
_CURSOR = re.compile(
    r"(?:pag(?:e|ing|ination)|next|prev|previous|continuation|cursor|sync|delta|resume|idempotency"
    r"|max|min|num|per|first|stop|[be]os|pad)token$"
)
_FLAGS = frozenset(("has", "is", "needs", "require", "requires", "use", "show", "num", "total"))
# Fields that describe a secret, beside the one that holds it.
_DESCRIBES = re.compile(
    r"(?:client|user|chain|project|tenant)?id|\w*(?:name|type|status|date|count|length|url)|kind|symbol|title"
    r"|(?:creat|updat|issu|expir|modifi|chang|rotat|lastus|lastchang)\w{0,8}|scopes?|description|label|decimals"
    r"|address|domain|path|host|port|region|provider|issuer|method|scheme|amount|price|currency|balance|email"
)
_KEEPS = frozenset(("pw", "pin", "key"))

_REMARK = re.compile(
    r"(?:not[ _])?(?:set|required|provided|configured|found|available)|missing|invalid|incorrect|expired|unset"
    r"|revoked|optional|unchanged|changed|updated|redacted|n/a|none|null|yes|no|true|false|([*•])\1+"
    r"|\$\{[\w.]+\}|\{\{[\w. \[\]-]+\}\}|<(?:your[ _-])?[a-z _-]*(?:password|key|token|secret)(?:[ _-]here)?>"
    r"|(?:[a-z]+ ){0,4}(?:(?:must|should|cannot|may not|does not) (?:not )?(?:be|contain|have|include|match)"
    r"|is (?:required|invalid|incorrect|missing)|too (?:short|long|weak|common))(?: [a-z0-9]{1,12},?){0,16}\.?",
    re.I,
)
_STATUS = re.compile(
    r"(?:(?:not|pre|un|in)[ _-]?)?(?:(?:approv|deni|declin|reject|grant|pass|fail|skipp|verifi|accept|enabl|disabl"
    r"|authori[sz]|authenticat|complet|cancell?|certifi|licens|need|request)ed|pending|valid|active|complete)"
    r"|pass|fail|success|failure|error|okay|unknown|basic|bearer|digest|oauth ?2?|saml|ldap|include|omit"
    r"|same-origin|daily|weekly|monthly|annual",
    re.I,
)
_FIGURES = re.compile(
    r"[\[\s]*+(?:[+-]?(?:[0-9]{1,9}\.[0-9]{1,2}|[0-9]\.[0-9]+|[0-9]{1,3})(?![0-9.]) ?%?[,/\]\s]*+)++"
    r"|[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.+Z-]{5,21})?"
)
# "USDC", "PhD", "stETH", "USDC.e", "PA-C", "M.D."
_ABBREVIATION = re.compile(
    r"(?:[a-z]{0,3}[A-Z]{2,5}|[A-Z][a-z]{0,4}\.?[A-Z]|[A-Z]{1,2}[a-z]|[A-Z](?=\.))(?:[./-][A-Z]{1,5}){0,3}(?:\.[a-z]?)?"
)
_IN_A_PHRASE = re.compile(
    r"""[("]?(?:([^\W\d_]{1,20}(?:['.-]{1,2}[^\W\d_]{1,20}){0,2})|[0-9]{1,3}|20[0-9]{2}|[&-])[).,;!?"]{0,2}"""
)
_SCHEME = re.compile(r"(?:bearer|basic|token|bot|negotiate|digest|api-?key|key) \S+|bearer .+", re.I)
_CALLED_SECRET = re.compile(r"token|secret|pass|key|test")
_PATH = re.compile(r"(?:~|/(?:home|Users|root|tmp|var|usr|opt|srv|mnt|etc|app|work\w*)|[A-Z]:)(?:[/\\].*)?|/")
_NO_KEY = re.compile(r"0x[0-9a-fA-F]{40}|[a-z]+://\S+|\S+@\S+\.\w+|/[a-z0-9/_.-]*")
_LONGEST_PHRASE = 500


def kind_of(name: str) -> str:
    """One of `KINDS` for `db_password` and `X-Api-Key`, and "" for `max_tokens`."""
    name = normalised(name[-64:])
    found = _NAME.search(name)
    if not found or _CURSOR.search(name):
        return ""
    return TOKEN if name[: found.start()] in _FLAGS else found.lastgroup or ""


def kind_inside(name: str, outer: str) -> str:
    """The kind of a field whose own name says nothing, in an object under a name of the kind `outer`."""
    name = normalised(name[-64:])
    if outer == RELATED:
        return ""
    if _DESCRIBES.fullmatch(name):
        return RELATED
    return LOGIN if outer in (LOGIN, TOKEN) and name not in _KEEPS else SECRET


def is_credential(value: str, kind: str) -> bool:
    """Whether `value` can be a secret, under a name of this kind."""
    value = value.strip()
    if kind not in KINDS or not value:
        return False
    if kind == RELATED:
        return bool(_SCHEME.fullmatch(value)) or _looks_random(value)
    if len(value) > _LONGEST_PHRASE:
        return True
    if _REMARK.fullmatch(value):
        return False
    if kind == DIRECTORY:
        return not _PATH.fullmatch(value)
    if kind == SECRETS:
        return not (value.isdecimal() and len(value) < 3)
    if kind == SECRET:
        return True
    if _STATUS.fullmatch(value) or _FIGURES.fullmatch(value):
        return False
    words = value.replace(",", ", ").split()
    return not (_is_label(value, kind) if len(words) == 1 else _is_phrase(words, kind))


def _is_word(text: str) -> bool:
    return text.isalpha() and text[1:] == text[1:].lower()


def _is_label(word: str, kind: str) -> bool:
    """Whether a lone word is a symbol or a name rather than a password that someone chose."""
    lower = word.lower()
    if lower in string.ascii_lowercase or _CALLED_SECRET.search(lower):
        return False
    if _ABBREVIATION.fullmatch(word):
        return True
    longest = (5 if word.istitle() else 3) if kind == LOGIN else (12 if word.istitle() else 7)
    return _is_word(word) and len(word) <= longest


def _is_phrase(words: list[str], kind: str) -> bool:
    text = " ".join(words)
    if _SCHEME.fullmatch(text) or max(map(len, words)) < 2:
        return False
    if kind == LOGIN and len(words) > 3 and text.islower() and all(map(str.isalpha, words)):
        return False  # a passphrase
    for word in words:
        if not _ABBREVIATION.fullmatch(word.strip("(),;")):
            found = _IN_A_PHRASE.fullmatch(word)
            if not found or not all(map(_is_word, re.findall(r"\w+", found[1] or ""))):
                return False
    return any(map(str.isalpha, text))


def _looks_random(value: str) -> bool:
    if len(value) < 8 or " " in value or _NO_KEY.fullmatch(value) or _FIGURES.fullmatch(value):
        return False
    if not any(map(str.isdigit, value)):
        return len(value) >= 20 and value.isalpha() and not _is_word(value)
    has_lower = value != value.upper()
    return len(value) >= 20 or (has_lower and (value.isalnum() or value != value.lower()))
