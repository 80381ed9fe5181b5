"""Personal data that has a shape: e-mail and IP addresses, and phone, card, IBAN and SSN numbers."""

import ipaddress
import re
from collections.abc import Iterator
from functools import cache

from toolaware.redaction import languages
from toolaware.redaction.credentials import URL_PASSWORD
from toolaware.redaction.spans import Span, occurrences, unescaped

# Scripts written without spaces are left out, or an address would take its whole sentence with it.
_LETTERS = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u0dff\u1e00-\u1eff"
_AT = re.compile(
    rf"(?:@|%40)(?![1-4]x\.(?:png|jpe?g|webp|gif|svg|avif))(?:[{_LETTERS}0-9-]{{1,63}}+\.){{1,8}}[{_LETTERS}]{{2,24}}"
)
_MAILBOX_BACKWARDS = re.compile(rf"(?:[0-9a-f]{{4}}u\\|[{_LETTERS}0-9_.+%-]|'(?=[{_LETTERS}]))++|\w+")
# What has an address's shape and is none, by what follows the mailbox: a unit, a version, a remote path.
_OTHER_ENDING = re.compile(
    r"@[\w.-]{1,600}?\.(?:service|socket|timer|target|(?:auto)?mount|slice|scope|swap|path|device)(?![\w-]|\.\w)"
    r"|@v?[0-9]+\.[0-9x](?![\w.-]{0,600}\.(?:com|net|org|edu|gov)\b)"
    r"|@[\w.-]{1,600}+:(?:~|(?![0-9]+/[0-9])[\w.-]{0,100}+(?:/|(?<=\.git)))"
)
# And by what leads up to it: an account on a host.
_OTHER_LEAD = re.compile(
    r"(?:(?:ssh|git|sftp|rsync|svn)://|\b(?:ssh|sftp|mosh|ssh-copy-id)(?: -\w{1,9}(?: [^\s-]\S{0,80})?){0,6} )\Z"
)

# These two run on the text's shape, where every letter is "a" and every digit "0", and skip most of it.
_SHAPE = bytes(97 if chr(c).isalpha() else 48 if chr(c).isdigit() else c for c in range(256))
_IBAN = re.compile(rb"0(?<=aa0)(?<![a0]{4})(?=(0(?:[ -]?[a0]){11,30}))")
_DIGITS = re.compile(rb"0(?<![a0]0)(?!000-00-00a)(?:[ ()./-]{0,3}+0){3,}+")

# The remaining patterns run on lower-case ASCII.
_COLONS = re.compile(r":(?::|(?:[0-9a-f]{1,4}:){6})")
_IPV6 = re.compile(
    r"(?<![a-z0-9])(?:[0-9a-f]{1,4}|:)(?::[0-9a-f]{0,4}){1,8}(?:(?:\.[0-9]{1,3}){3})?(?![a-z0-9])"
)
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|[01]?[0-9]?[0-9])"
_GAP = r"(?:[ .-]?\([0-9]{1,5}\)[ .-]?|[ ./-]|\)[ ]?|[ ][/-][ ])"
_NUMBER = re.compile(
    rf"""(?<![a-z0-9])(?<![0-9]\.)(?:
      (?P<ip>{_OCTET}(?:\.{_OCTET}){{3}})(?!\.?[0-9]|[a-z])
    | (?P<date>(?:19|20)[0-9]{{2}}([-/.])[01]?[0-9]\3[0-3]?[0-9]
        | [0-3]?[0-9]([-/.])[0-3]?[0-9]\4(?:19|20)[0-9]{{2}})(?![0-9])
    | (?P<ssn>[0-9]{{3}}([- .])[0-9]{{2}}\6[0-9]{{4}})(?![a-z0-9]|[-.][0-9])
    | (?P<card>[0-9]{{12,19}} | [0-9]{{4}}([ .-])[0-9]{{4,6}}\8[0-9]{{4,5}}(?:\8[0-9]{{1,4}}){{0,2}})
        (?![a-z0-9])
    | (?P<american>(?:(?:00)?1[ .-])?
        (?:\([0-9]{{3}}\)\ ?[0-9]{{3}}-|[0-9]{{3}}-[0-9]{{3}}-|[0-9]{{3}}\.[0-9]{{3}}\.)[0-9]{{4}})
        (?![-.]?[0-9])
    | (?P<international>\+\ ?[0-9]{{1,15}}(?:{_GAP}[0-9]{{1,12}}){{0,7}}(?![0-9]))
    | (?P<other>(?:\([0-9][0-9 -]{{0,5}}\)[ .-]?)?[0-9]{{1,15}}(?:{_GAP}[0-9]{{1,12}}){{0,7}}?
        (?=(?!{_GAP}?[0-9]) | \ (?:{_OCTET}\.){{3}} | \ [0-9]{{1,2}}:[0-9] | \ [0-9]{{12}}
          | \ [0-9]{{4}}(?:-[0-9]{{2}}-[0-9]{{2}}\b|(?P<gap>[ -])[0-9]{{4,6}}(?P=gap)[0-9]{{4}}(?P=gap)?[0-9])
          | \ [0-9]{{3}}-[0-9]{{2,3}}-[0-9]{{4}} | \ \([0-9]{{3}}\)\ ?[0-9]{{3}}-[0-9]{{4}}))
    )""",
    re.VERBOSE,
)
_EXTENSION = re.compile(r" ?(?:x|ext\.? ?)[0-9]{1,6}\b")
_GROUPS = re.compile(r"[0-9]+")
_ISSUER = re.compile(
    r"4(?:.{12}|.{15}|.{18})|(?:5[0-8]|6.|35|2[2-7]|8[12]).{14}|(?:220|62.|35.|60.|65.).{14,16}|3[47].{13}"
    r"|3[0689].{12}|(?:1800|2131).{11}|(?:50(?:18|20|38)|5893|6304|6759|676[1-3]).{8,15}"
)
_NATIONAL = re.compile(
    r"(?:[0-9][ -]?)?\([0-9]{2,5}\)[ .-]?[0-9][0-9 .-]{4,12}[0-9]"  # an area code in brackets
    r"|(?=(?:\D*[0-9]){9})0{1,2}[1-9][0-9]{0,4}(?:(?:[ /-]|\ [/-]\ )[0-9]{1,8})*[0-9]"  # a trunk prefix
    r"|0[1-9](?:\.[0-9]{2}){4}"
    r"|[0-9]{2,3}([ -])(?:[0-9]{3,4}\1[0-9]{4}|[0-9]{3}\1[0-9]{2}\1[0-9]{2})|[0-9]{3}(?: [0-9]{2}){3}"
)
_NOT_A_PHONE = re.compile(  # an amount, two years, a date with a short year
    r"[0-9]+\.[0-9]{1,2}|(?:19|20)[0-9]{2} ?[-/] ?(?:19|20)[0-9]{2}|[0-3]?[0-9]([-/.])[0-3]?[0-9]\1[0-9]{2}"
)
# No alternative starts with an assertion such as \b, which would make `re` try them all at every position.
_CUES = {
    "PHONE": r"phone|tel(?<![a-z]tel)(?:\b|e?f)|t\?l\b|mobil|cell(?<![a-z]cell)|fax(?<![a-z]fax)"
    r"|call(?<![a-z_]call)(?<!tool call)(?:ed|ing)?\b|dial(?<![a-z]dial)\b"
    r"|whatsapp|sms|msisdn|hotline|my number|his number|her number"
    r"|text (?:me|us)\b|reach (?:me|us|him|her)\b|ring (?:me|us)\b|contact (?:me|us)\b|message (?:me|us)\b",
    "SSN": r"ssn|social.security",
    "CARD": r"card|cc\b|pan\b|visa|amex|maestro",
}
# A cue counts until the next number, or the end of its clause or field.
_CUE = {kind: re.compile(rf"(?:{cue})(?![a-z]*[ _-]?id\b)[^0-9,;{{}}\[]*$") for kind, cue in _CUES.items()}
_LABEL_AFTER = re.compile(r"[ (-]{1,3}(?:office|home|work|mobile|cell|fax)\b")
_OTHER_LABEL = re.compile(r"\b(?:order|invoice|ticket|ref|id|sku|serial|imei)(?: no| number)?\W{0,4}$")
_VERSION = re.compile(r"(?:(?:version|release|build|firmware|\bver|\bv)\W{0,4}|[=~<>]=|[a-z]/)$")
_IDENTIFIER = re.compile(r"(?:[#$]|[a-z0-9][_-])$")


def find_personal(text: str, plain: str, lower: str) -> Iterator[Span]:
    """Where the personal data is. `plain` and `lower` are `text` folded to ASCII, with the same offsets."""
    if "@" in text or "%40" in text:
        yield from _emails(text, plain)
    if ":" in text:
        for colons in _COLONS.finditer(lower):
            yield from _ipv6(lower, *colons.span())
    shape = lower.encode().translate(_SHAPE)
    if b"00" not in shape and b"0.0" not in shape:
        return
    for code in _IBAN.finditer(shape) if b"aa00" in shape else ():
        yield from _iban(lower, code.start() - 2, code.end(1))
    for run in _DIGITS.finditer(shape):
        start, end = run.span()
        if end - start < 6:
            continue
        position = max(0, start - 3)
        # The scan looks a little past the run, to see what the number is attached to.
        while position < end and (match := _NUMBER.search(lower, position, end + 2)) and match.start() < end:
            span = _number(text, lower, match) if len(match[0]) > 5 else None
            position = span.end if span else match.end()
            if span:
                yield span
            elif match["card"] and len(match[0]) == 24:  # five groups, of which the last four may be a card
                position = match.start() + 4


def _emails(text: str, plain: str) -> Iterator[Span]:
    hosts = {match.end(1) for match in URL_PASSWORD.finditer(text)} if "://" in text and "@" in text else ()
    for at in occurrences(("@", "%40"), text):
        domain = at not in hosts and _AT.match(text, at)
        if domain and (mailbox := _MAILBOX_BACKWARDS.match(text[max(0, at - 128) : at][::-1])):
            start = at - len(mailbox[0].rstrip(".'"))
            start += plain[start] == "\n"  # the letter of an escaped line break
            if start < at and not _is_no_address(text, start, at):
                yield Span(start, domain.end(), "EMAIL")


def _is_no_address(text: str, start: int, at: int) -> bool:
    if text[at] != "@":
        return False
    if text[start:at] == "git":
        return True
    return bool(_OTHER_ENDING.match(text, at) or _OTHER_LEAD.search(text, max(0, start - 200), start))


def _ipv6(lower: str, start: int, end: int) -> Iterator[Span]:
    for match in _IPV6.finditer(lower, max(0, start - 35), end + 46):
        address = match[0] if match[0].endswith("::") else match[0].rstrip(":")
        # A full group and a digit tell an address from a slice, a fingerprint or a name in C++.
        if match.start() <= start < match.end() and re.search(r"(?=.*[0-9]).*[0-9a-f]{4}", address):
            try:
                ipaddress.IPv6Address(address)
            except ValueError:
                continue
            yield Span(match.start(), match.start() + len(address), "IP")


@cache
def _iban_length(country: str) -> int:
    from stdnum import numdb

    layout = numdb.get("iban").info(country.upper())[0][1].get("bban", "")
    return 4 + sum(map(int, _GROUPS.findall(layout)))


def _iban(lower: str, start: int, limit: int) -> Iterator[Span]:
    length = _iban_length(lower[start : start + 2])
    compact = lower[start:limit].replace(" ", "").replace("-", "")[:length]
    if 4 < length == len(compact):
        from stdnum.iso7064 import mod_97_10

        end = [index for index in range(start, limit) if lower[index] not in " -"][length - 1] + 1
        if not lower[end : end + 1].isalnum() and mod_97_10.is_valid(compact[4:] + compact[:4]):
            yield Span(start, end, "IBAN")


def _number(text: str, lower: str, match: re.Match[str]) -> Span | None:
    (start, end), number = match.span(), match[0]
    if match["date"] or ((size := sum(map(len, _GROUPS.findall(number)))) < 6 and not match["ip"]):
        return None
    before = lower[max(0, start - 48) : start]
    if match["ip"]:
        return None if _VERSION.search(before[-12:]) else Span(start, end, "IP", 0.9)
    if match["card"] and (card := _card(number, before)):
        return Span(start, start + card, "CARD")
    if _IDENTIFIER.search(before[-2:]) and not _CUE["SSN"].search(before):
        return None
    if match["ssn"] or (len(number) == 9 and number.isdigit() and _CUE["SSN"].search(before)):
        return Span(start, end, "SSN", 0.8)
    if match["international"] and (length := _international(number)):
        start, end = start - (before.endswith("(") and number.count(")") > number.count("(")), start + length
    elif not _is_national(text, lower, match, before, size):
        return None
    extension = _EXTENSION.match(lower, end)
    return Span(start, extension.end() if extension else end, "PHONE", 0.9 if match["international"] else 0.7)


def _is_national(text: str, lower: str, match: re.Match[str], before: str, size: int) -> bool:
    """Whether a number with no country code is laid out as a phone number, or is called one."""
    end = match.end()
    has_unit = lower[end : end + 1].isalpha() and not _EXTENSION.match(lower, end)
    if has_unit or size > 15 or _NOT_A_PHONE.fullmatch(match[0]):
        return False
    if match["american"] or _NATIONAL.fullmatch(match[0]) or _LABEL_AFTER.match(lower, end):
        return True
    written = unescaped(text[max(0, match.start() - 48) : match.start()]).lower()
    is_cued = _CUE["PHONE"].search(before) or languages.PHONE_CUE.search(written)
    if not (is_cued or (not written.isascii() and languages.CJK_PHONE_CUE.search(written))):
        return False
    return not (_OTHER_LABEL.search(before) or languages.OTHER_NUMBER.search(written))


def _card(number: str, before: str) -> int:
    """The length of the card number that `number` starts with, or 0. An expiry date may follow it."""
    for group in reversed(list(_GROUPS.finditer(number))):
        digits = "".join(_GROUPS.findall(number, 0, group.end()))
        if 12 <= len(digits) <= 19 and (_ISSUER.fullmatch(digits) or _CUE["CARD"].search(before)):
            from stdnum import luhn

            if luhn.is_valid(digits):
                return group.end()
    return 0


def _international(number: str) -> int:
    """The length of the phone number with a country code that `number` starts with, or 0."""
    import phonenumbers

    if _NOT_A_PHONE.fullmatch(number[1:]) or re.fullmatch(r"\+[0-9]{1,3}\.[0-9]{1,8}", number):
        return 0  # a signed amount or a coordinate
    for group in reversed(list(_GROUPS.finditer(number))):
        digits = "".join(_GROUPS.findall(number[: group.end()].replace("(0)", "")))
        if 7 <= len(digits) <= 15 and phonenumbers.is_possible_number_string("+" + digits, "ZZ"):
            return group.end()
    return 0
