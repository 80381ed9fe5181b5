"""Secrets that a text names: `password=...`, `"token": "..."`, "my password is ...", "密码是...".

Every pattern starts at a literal and is bounded or never backtracks, which keeps the time linear.
"""

import json
import re
import string
from collections.abc import Container

from toolaware.redaction import languages, names
from toolaware.redaction.credentials import is_ordinary
from toolaware.redaction.languages import CJK, CJK_PUNCTUATION
from toolaware.redaction.spans import Places, occurrences, unescaped

# These run on lower-case text. The words only find candidates; `names.kind_of` decides.
_KEYWORDS = ["pass", "pwd", "secret", "auth", "cookie", "credential", "token", "key", "jwt", "otp", "cvv"]
_KEYWORDS += ["cvc", "sig", "bearer", "basic"]
_SIGN = r"""\\{0,3}["']?\]?(?:\*\*)?[ \t]{0,8}(?:=>|:=|:(?!:)(?:\*\*(?= ))?|={1,2})[ \t]{0,40}"""
_BLOCK = r"(?:[|>][+-]?\n\s{1,40})?"  # YAML's, whose text begins on the next line
# A name and its value in two fields, attributes or tags; and a name that a command sets.
_NAME = rf"(?:name|key)(?:{_SIGN}|>)\\{{0,3}}[\"']?(?P<name>[\w./:-]{{3,100}}+)"
_THEN = r"""\\{0,3}["']?(?:</\w{1,20}>)?[\s,]{0,80}+\\{0,3}["'<]?"""
_VALUE = rf"value(?:{_SIGN}{_BLOCK}|>)(?P<value>)"
_TYPE = rf"""(?:type{_SIGN}\\?["']?\w{{1,20}}{_THEN})?"""
_ANY_VALUE = r"""(?:\\?"[^"\n]{0,256}+|'[^'\n]{0,256}+|[^\s,"']{1,256}+)"""
_SET = r"(?P<name>(?=[a-z/:-]{0,60}[_.])[\w./:-]{3,100}+) (?!(?:to|in|as|is|and|or|for|from|on|with)\b)(?P<value>)"
_PAIRS = (  # each after the word that it waits for
    ("value", re.compile(rf"{_NAME}{_THEN}{_TYPE}(?:parameter)?{_VALUE}")),
    ("value", re.compile(rf"{_VALUE}{_ANY_VALUE}{_THEN}{_NAME}(?!{_THEN}value)")),
    ("env ", re.compile(rf"(?m)^(?:set)?env {_SET}")),
    (" set ", re.compile(rf"config(?:ure)? set {_SET}")),
)
_MENTION = re.compile(
    rf"[a-z0-9_]{{3,26}}+(?=(?P<link>{_SIGN}{_BLOCK}|>(?=[^<]{{1,200}}</)|"
    r"(?: (?:for|of|on) [^\n,:=]{1,80}?)? (?:is|was|to):? +(?:now )?| )[^\s])"
)

_FOREIGN = (*languages.PASSWORDS, *languages.AMBIGUOUS, *languages.SPOKEN_ONLY)
# Each spelling of a word in a text. JSON often has it escaped, and then in either case.
_SPELLINGS = {
    json.dumps(form)[1:-1].lower(): word for word in _FOREIGN for form in (word.title(), word.upper())
}
_SPELLINGS |= {form: word for word in _FOREIGN for form in (json.dumps(word)[1:-1], word)}
_ESCAPED = [form for form in _SPELLINGS if "\\" in form]
# Each search costs time on every text, so words wait for a sign of their script, or for a keyword in them.
_OTHER_SCRIPTS = {word: run[0] for word in _FOREIGN if (run := re.search(r"[^\0-\u03ff]+", word))}
_AT_KEYWORD = tuple(word for word in _FOREIGN if word.startswith(tuple(_KEYWORDS)))
_LATIN = [word for word in _FOREIGN if word not in (*_OTHER_SCRIPTS, *_AT_KEYWORD)]
_WITH_PASSE = [word for word in _LATIN if "passe" in word]
_STEMS = sorted(
    {w.split()[0][:8].encode("ascii", "replace").decode() for w in _LATIN if w not in _WITH_PASSE}
)
_ASCII = bytes(range(128))
_FOREIGN_MENTION = re.compile(
    rf"(?P<word>{'|'.join(map(re.escape, sorted(_SPELLINGS, key=len, reverse=True)))})"
    rf"(?:[ _-]?(?:(?:del?|d[aou])[ _-])?{languages.QUALIFIER})?"
    rf"(?:(?P<sign>{_SIGN.replace(':(?!:)', '[:：＝](?!:)')}|{languages.OWNER} ?: {{0,8}})\u3000?"
    rf"|(?P<verb>{languages.OWNER}?(?: {languages.VERB} ?:?| [—–-]) {{1,8}}| ?{languages.PARTICLE}[:：、]? ?)"
    rf"| |(?<=[{CJK}]))(?=\S)"
)

_QUOTED = re.compile(
    r"""(?:\[\s*|SecretStr\()?[bru]?(?:"((?:[^"\\\n]|\\.)*+)|'((?:[^'\\\n]|\\.)*+)|`([^`\n]*+)"""
    r"""|[“„«「『] ?([^”“»」』\n]{0,200}?)(?= ?[”“»」』])|“([^”\n]*+)"""
    r"""|(?P<escape>\\{1,3})"((?:(?!(?P=escape)")(?:\\\\\\"|[^\n]))*+))"""
)
_NEXT_IN_LIST = re.compile(r"""\\{0,3}["']\s{0,8},\s{0,40}""")
_BARE_UNTIL = (
    r"""(?P<scheme>(?i:bearer|basic|token|bot|negotiate|apikey) +)?(?!\{[\s"'\\{}]|\[[\s{\]])"""
    r"""(?P<value>(?:[^\s"'\\&;,<§]|["'](?=\w)|\\(?![nr"'])|<(?!/)|[&;,](?![\w.-]{1,40}=|\\?["']))++)"""
)
_BARE = re.compile(_BARE_UNTIL.replace("§", CJK_PUNCTUATION))
_BARE_AMID_CJK = re.compile(_BARE_UNTIL.replace("§", CJK_PUNCTUATION + CJK))  # no space ends a word there
_COOKIES = re.compile(r"""[^\s=;"'\\]{1,100}=[^\s;"'\\]*(?:; ?[^\s=;"'\\]{1,100}=[^\s;"'\\]*)*+""")
_CREDENTIAL = re.compile(r"[\w.~+/-]{8,}=*", re.ASCII)
_SAID_OUTRIGHT = re.compile(r"""["'`“„«「『]\w|(?=\S{6})[^\s\d(]{0,40}\d""")  # "log in with password hunter2"
_LATIN_WORD = re.compile(r"[a-z]{6}")
_NO_VALUE = re.compile(
    r"true|false|null|none|nil|undefined|str|string|int|integer|bool|boolean|[\W_]*"
    r"|[\W_]*+enc1[a-z2-7]{45,}+[\W_]*",  # what `data.protect` gives, which is made to be passed around
    re.I,
)
_DESCRIPTION = re.compile(
    r"\w+(?:ed|ing|ly|ble)|.{1,3}|(?:in)?(?:correct|valid|secure)|wrong|weak|strong|empty|blank|short|long"
    r"|still|also|just|very|never|always|same|safe|good|fine|lost|gone|sent|reset|optional|what|that|this"
    r"|your|being|about|case.\w+|secret|private|mandatory|different|stolen|forgotten|hidden|unknown"
    r"|broken|shown|known|kept|written|given|chosen|important|necessary|temporary|unique|confidential|ready"
    r"|easy|hard|simple|complex|common|either|often|only|already|under|less|more|part|like|from|there|their"
)
_OPENS_A_SENTENCE = re.compile(
    r"open|click|select|choose|enter|visit|follow|press|check|contact|please|first|then|when|once|after|simply"
    r"|must|should|cannot|minimum|maximum|leave|navigate|return|raise|print|await|these|those|here|type|make"
    r"|don't|it's|you'll|we'll",
    re.I,
)
_NEXT_WORD = re.compile(r"[,*]{0,2} ([^\W\d_]{1,20}+(?![:=\d_])|[>→])")
_DETERMINERS = frozenset(("the", "your", "a", "an", "our", "all", ">", "→"))
_CONJUNCTIONS = frozenset(("and", "but", "or", "for", "please", "thanks", *languages.CONJUNCTIONS))
_ASKED_ABOUT = re.compile(
    r"(?:reset|change|forgot|forgotten|update|recover|create|choose) (?:your|a|the) (?:new )?$"
)
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]{0,40}+"
_CODE = re.compile(
    # A call or a subscript, with its arguments or at the end of the line.
    rf"""{_IDENTIFIER}(?:(?:\??\.|::|->){_IDENTIFIER}){{0,6}}+"""
    rf"""(?:\((?:\)(?!\w)|\\?[fbr]?\\?["']|\r?\n|\\n|[a-z_.A-Z]{{1,60}}+[(\[,=]|[\w.]{{1,60}}+\)(?![^\s,;.)`"\\]))"""
    r"""|\[(?:\\?["':]|(?:[a-z_]{1,40}+|-?[0-9])\](?![^\s,;.)`"\\])))"""
    r"|(?:self|this|cls|os|sys|process|env|config|settings|args|options|request|req|form|user|data|var)"
    r"(?:\.[A-Za-z_]{1,40}+){1,4}+(?![^\s,;)`\"\\])"
    r"|(?:await|new|lambda) [\w.]{1,60}[(:]|\$(?:\(|\{\{|_[A-Z]+\[|\{[A-Za-z_]\w*[}:]|[A-Z]+_[A-Z_]+\b)"
    r"|\{[a-z_.]{1,40}\}|%(?:\(\w+\))?s\b|\([a-z_.]{1,40}, |\{\{ "
    r"|(?i:<?your[ _-](?:\w+[ _-])?(?:password|key|token|secret))"
)
_VARIABLE = re.compile(r"\$?[A-Za-z_][A-Za-z_.]{0,60}")


def find_mentioned(text: str, lower: str, allowed: Container[str]) -> Places:
    """Where the named secrets are. `lower` is `text` folded to ASCII; `allowed` holds normalised names."""
    keywords, done = sorted(occurrences(_KEYWORDS, lower)), 0
    for at in keywords:
        if at >= done and (mention := _MENTION.match(lower, at)):
            done = mention.end()
            for start, done in _english(text, lower, mention, allowed):
                if not _NO_VALUE.fullmatch(text, start, done):
                    yield start, done
    if keywords:
        yield from (place for place in _paired(text, lower, allowed) if not _NO_VALUE.fullmatch(text, *place))
    starts = occurrences(_STEMS, lower) + [at for at in keywords if lower.startswith(_AT_KEYWORD, at)]
    if keywords and "passe" in lower:
        starts += occurrences(_WITH_PASSE, lower)
    if "\\" in text and "\\u" in text:
        starts += occurrences(_ESCAPED, lower)
    if not text.isascii():
        wide = text.encode(errors="ignore").translate(None, _ASCII).decode().lower()
        words = [word for word, part in _OTHER_SCRIPTS.items() if part in wide]
        if words or starts:
            lower = text.replace("İ", "i").lower()  # the one letter that grows, which would shift the offsets
            starts += occurrences(words, lower)
    done = 0
    for at in sorted(starts):
        if at >= done and (mention := _FOREIGN_MENTION.match(lower, at)):
            done = mention.end()
            for start, done in _foreign(text, lower, mention, allowed):
                if not _NO_VALUE.fullmatch(text, start, done):
                    yield start, done


def _paired(text: str, lower: str, allowed: Container[str]) -> Places:
    """The secret values whose name is itself a value: `name: DB_PASSWORD`, and then `value: ...`."""
    for pair in (pair for word, pattern in _PAIRS if word in lower for pair in pattern.finditer(lower)):
        name, start = re.split("[/:]", pair["name"])[-1], pair.start("value")
        if not (kind := names.kind_of(name)) or _is_allowed(name, "", allowed):
            continue
        if _QUOTED.match(text, start):
            yield from _quoted(text, start, kind)
        elif bare := _BARE.match(text, start):
            value = _trimmed(bare["value"])
            start, end = bare.start("value"), bare.start("value") + len(value)
            if names.is_credential(value, kind) and not _is_code(text, start, end, ""):
                yield start, end


def _name_at(lower: str, mention: re.Match[str], word: str) -> tuple[str, str]:
    """The whole name that ends in `word`, and what stands before it."""
    before = lower[max(0, mention.start() - 40) : mention.start()]
    rest = before.rstrip("abcdefghijklmnopqrstuvwxyz0123456789_.-")
    return before[len(rest) :] + word, rest


def _word_before(before: str) -> str:
    head = before.removesuffix(" ")
    return head[len(head.rstrip(string.ascii_lowercase)) :]


def _is_allowed(name: str, before: str, allowed: Container[str]) -> bool:
    spaced = _word_before(before) + name
    return any(names.normalised(form) in allowed for form in (name, name.rpartition(".")[2], spaced))


def _english(text: str, lower: str, mention: re.Match[str], allowed: Container[str]) -> Places:
    """The secret values, if any, that follow a word such as "password"."""
    word, link, start = mention[0], mention["link"], mention.end("link")
    if link == " " and word in ("bearer", "basic"):
        found = _CREDENTIAL.match(text, start)
        value = found[0].rstrip(".") if found else ""
        encoded = len(value) % 4 == 0 and not value[1:].islower() and not value.isupper()
        if value and not is_ordinary(value) and (word == "bearer" or encoded):
            yield start, start + len(value)
        return
    name, before = _name_at(lower, mention, word)
    if before.endswith(" ") and (name in ("key", "token") or before.endswith("prior ")):
        joined = _word_before(before) + name  # "API key", "page token"
        name = joined if names.kind_of(joined) != names.kind_of(name) else name
    if link == " " and not name.startswith("--"):
        if not (name in ("password", "apikey") and _SAID_OUTRIGHT.match(text, start)):
            return
    elif (link[0] == "]" and word[-1].isdigit()) or (link == ">" and not before.endswith("<")):
        return  # a placeholder; not a tag
    signature = link == "=" and name.rpartition("-")[2] in ("sig", "signature")
    kind = names.SECRET if signature else names.kind_of(name)
    if not kind or (name == "pass" and link.startswith((":", " "))):
        return
    if (word == "passwort" and ":" in link) or (allowed and _is_allowed(name, before, allowed)):
        return  # German prose is for `_foreign` to judge
    if _QUOTED.match(text, start):
        yield from _quoted(text, start, kind)
    elif word.startswith("cookie"):
        if cookies := _COOKIES.match(text, start):
            yield start, start + len(_trimmed(cookies[0]))
    elif bare := (_BARE_AMID_CJK if "：" in text[mention.end() : start] else _BARE).match(text, start):
        value = _trimmed(bare["value"])
        start, end = bare.start("value"), bare.start("value") + len(value)
        if bare["scheme"] and word.startswith("auth"):
            kind = names.SECRET
        if link[0] == " " and link.strip()[:1].isalpha() and ":" not in link:
            named_outright = word.startswith("pass") and not link.endswith("to ")
            is_text = (is_ordinary(value) or len(value) < 4) and (not named_outright or _describes(value))
        else:
            is_text = ":" in link and not bare["scheme"] and _is_prose(text, start, end, before)
        is_value = not (is_text or _is_code(text, start, end, link))
        if is_value and (kind == names.SECRET or names.is_credential(value, kind)):
            yield start, end
        else:
            yield from _skipped(start, end)


def _foreign(text: str, lower: str, mention: re.Match[str], allowed: Container[str]) -> Places:
    """The same for a word of another language, or an English one in a sentence of another."""
    word, start, sign, verb = _SPELLINGS[mention["word"]], mention.end(), mention["sign"], mention["verb"]
    name, before = _name_at(lower, mention, word)
    if word in languages.SPOKEN_ONLY:
        is_field = sign and sign.strip()[0] in "\\\"']*:：=＝"
        if is_field or not (sign or verb) or (verb and verb.split()[-1:] in (["is"], ["is:"], ["to"], ["-"])):
            return
    other_script = word in _OTHER_SCRIPTS
    if not (
        sign or verb or _SAID_OUTRIGHT.match(text, start) or (other_script and _LATIN_WORD.match(text, start))
    ):
        return
    if allowed and _is_allowed(name, before, allowed):
        return
    if not (kind := names.TOKEN if word == "clave" else names.kind_of(name)):
        return
    if _QUOTED.match(text, start):
        yield from _quoted(text, start, kind)
    elif bare := _BARE_AMID_CJK.match(text, start):
        value = _trimmed(bare["value"])
        start, end = bare.start("value"), bare.start("value") + len(value)
        if sign and ("=" in sign or "＝" in sign):
            is_text = False
        elif _is_word(value := value.rstrip("!?")):
            # A Latin word amid another script is no part of the sentence.
            stands_out = other_script and value.isascii() and len(value) > 5
            following = _NEXT_WORD.match(text, end)
            goes_on = following and following[1].lower() not in _CONJUNCTIONS and text[end] != ","
            described = (
                len(value) < 6 or languages.DESCRIPTION.fullmatch(value.lower()) or value[0] > "\u0400"
            )
            is_text = not stands_out and bool(goes_on or described or kind == names.TOKEN)
        else:
            is_text = (
                len(value) < 4 or value.startswith("http") or bool(re.fullmatch(r"\d\d?[-~]\d\d?", value))
            )
        if (
            is_text
            or _is_code(text, start, end, sign or "")
            or not names.is_credential(text[start:end], kind)
        ):
            yield from _skipped(start, end)
        else:
            yield start, end


def _skipped(start: int, end: int) -> Places:
    """An empty place, from which the search goes on. A short value may hold a name; a long one is read once."""
    if end - start > 200:
        yield end, end


def _quoted(text: str, start: int, kind: str) -> Places:
    """The secrets in the quotes at `start`, or in a list of such."""
    quoted = _QUOTED.match(text, start)
    while quoted:
        left, right = quoted.span(quoted.lastindex or 0)
        if names.is_credential(unescaped(text[left:right]), kind):
            yield left, right
        elif text[start] == "[" or text[left - 1] == "“":  # any other ends where the next such value starts
            yield from _skipped(start, right)
        comma = _NEXT_IN_LIST.match(text, quoted.end()) if text[start] == "[" else None
        quoted = comma and _QUOTED.match(text, comma.end())


def _trimmed(value: str) -> str:
    value = value.rstrip(".,;:)}")
    return value.rstrip("]})") if value.endswith("]") and "[" not in value else value


def _is_word(value: str) -> bool:
    letters = value.strip("*").replace("'", "").replace("-", "", 1)
    return letters.isalpha() and letters[1:] == letters[1:].lower()


def _describes(value: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(value.rstrip("!?").lower()))


def _is_prose(text: str, start: int, end: int, before: str) -> bool:
    """Whether what follows a colon is the start of a sentence: "To reset your password: open Settings"."""
    value = text[start:end].strip("*")
    if value.startswith("http"):
        return bool(_ASKED_ABOUT.search(before))
    if re.fullmatch(r"[0-9]{1,2}(?:\+|-[0-9]{1,2})?", value):  # "1. Open Settings", "8 characters"
        return bool(re.match(r"[.)]? [A-Za-z*]{2}", text[end : end + 4]))
    following = _NEXT_WORD.match(text, end)
    if not (following and _is_word(value)):
        return False
    if _OPENS_A_SENTENCE.fullmatch(value) or _ASKED_ABOUT.search(before):
        return True
    if text[end] == "," or following[1].lower() in _CONJUNCTIONS:
        return False
    return following[1].lower() in _DETERMINERS or (value != "secret" and _describes(value))


def _is_code(text: str, start: int, end: int, link: str) -> bool:
    """Whether a value without quotes is an expression that gives the secret: `input()`, `$DB_PASSWORD`."""
    if _CODE.match(text, start):
        return True
    if not _VARIABLE.fullmatch(value := text[start:end]):
        return False
    if "==" in link or text.startswith(" = ", end):  # a comparison; a type before its default
        return True
    if not names.kind_of(value):
        return False
    # `password=password` is an argument in a call, and a poor password in a file of settings.
    is_argument = "=" in link and text[end : end + 1] in (",", ")")
    return is_argument or value[0] == "$" or (link.endswith("= ") and not value.isalpha())
