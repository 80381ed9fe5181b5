"""Personal data that has a shape: e-mail and IP addresses, and phone, card, IBAN and SSN numbers."""

import ipaddress
import re
from collections.abc import Iterator
from functools import cache

from toolaware.redaction.credentials import URL_PASSWORD
from toolaware.redaction.spans import Span

# Scripts written without spaces are left out, or an address would take its whole sentence with it.
_LETTERS = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u0dff\u1e00-\u1eff"
_AT = re.compile(
    rf"(?:@|%40)(?![23]x\.(?:png|jpe?g))(?:[{_LETTERS}0-9-]{{1,63}}+\.){{1,8}}[{_LETTERS}]{{2,24}}"
)
_MAILBOX_BACKWARDS = re.compile(rf"(?:[0-9a-f]{{4}}u\\|[{_LETTERS}0-9_.+%-]|'(?=[{_LETTERS}]))++|\w+")

# The remaining patterns run on lower-case ASCII.
_IBAN = re.compile(r"[0-9](?<=[a-z]{2}[0-9])(?<![a-z0-9]{4})(?=([0-9](?:[ -]?[a-z0-9]){11,30}))")
_COLONS = re.compile(r":(?::|(?:[0-9a-f]{1,4}:){6})")
_IPV6 = re.compile(
    r"(?<![a-z0-9])(?:[0-9a-f]{1,4}|:)(?::[0-9a-f]{0,4}){1,8}(?:(?:\.[0-9]{1,3}){3})?(?![a-z0-9])"
)
_DIGITS = re.compile(r"[0-9][0-9 ()./-]{5,}[0-9]")
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|[01]?[0-9]?[0-9])"
_NUMBER = re.compile(
    rf"""(?<![a-z0-9])(?<![0-9]\.)(?:
      (?P<ip>{_OCTET}(?:\.{_OCTET}){{3}})(?!\.?[0-9]|[a-z])
    | (?P<date>(?:19|20)[0-9]{{2}}([-/.])[01]?[0-9]\3[0-3]?[0-9]
        | [0-3]?[0-9]([-/.])[0-3]?[0-9]\4(?:19|20)[0-9]{{2}})(?![0-9])
    | (?P<ssn>[0-9]{{3}}([- .])[0-9]{{2}}\6[0-9]{{4}})(?![a-z0-9]|[-.][0-9])
    | (?P<card>[0-9]{{12,19}} | [0-9]{{4}}([ .-])[0-9]{{4,6}}\8[0-9]{{4,5}}(?:\8[0-9]{{1,4}}){{0,2}})(?![a-z0-9])
    | (?P<other>(?:\(?\+\ ?)?(?:\(?[0-9]{{1,4}}\)[ .-]?)?[0-9]{{1,15}}
        (?:(?:[ .-]?\([0-9]{{1,4}}\)[ .-]?|[ ./-]|\ [/-]\ )[0-9]{{1,12}}){{0,6}}?
        (?=$|(?![0-9]|[ ./-]?[0-9]|[ .-]?\([0-9]{{1,4}}\)[ .-]?[0-9]|\ [/-]\ [0-9])|\ (?:{_OCTET}\.){{3}}
          |\ [0-9]{{3,4}}-[0-9]{{2,3}}-[0-9]|\ [0-9]{{12}}|\ [0-9]{{1,2}}:[0-9]))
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
    r"(?:(?:00)?1[ .-])?[0-9]{3}([.-])[0-9]{3}\1[0-9]{4}"  # North America
    r"|(?:[0-9][ -]?)?\([0-9]{2,5}\)[ .-]?[0-9][0-9 .-]{4,12}[0-9]"  # an area code in brackets
    r"|(?=(?:\D*[0-9]){9})0{1,2}[1-9][0-9]{0,4}(?:(?:[ /-]|\ [/-]\ )[0-9]{1,8})*[0-9]"  # a trunk prefix
    r"|0[1-9](?:\.[0-9]{2}){4}"
    r"|[0-9]{2,3}([ -])(?:[0-9]{3,4}\2[0-9]{4}|[0-9]{3}\2[0-9]{2}\2[0-9]{2})|[0-9]{3}(?: [0-9]{2}){3}"
)
_NOT_A_PHONE = re.compile(r"[0-9]+\.[0-9]{1,2}|(?:19|20)[0-9]{2} ?[-/] ?(?:19|20)[0-9]{2}")
_CUES = {
    "PHONE": r"phone|\btel\b|tel[e?]f|t\?l\b|mobil|\bcell|\bfax|\bcall(?:ed|ing)?\b|\bdial|whatsapp|\bsms|msisdn"
    r"|\b(?:text|reach|ring|contact|message) (?:me|us|him|her|them)\b|\b(?:my|his|her) number|hotline",
    "SSN": r"ssn|social.security",
    "CARD": r"card|\bcc\b|\bpan\b|visa|amex|maestro",
}
# A cue counts until the next number or the end of its sentence or field.
_CUE = {kind: re.compile(rf"(?:{cue})(?![a-z]*.?id\b|_[0-9])[^0-9,;{{}}\[]*$") for kind, cue in _CUES.items()}
_LABEL_AFTER = re.compile(r"[ (-]{1,3}(?:office|home|work|mobile|cell|fax)\b")
_VERSION = re.compile(r"(?:(?:version|release|build|firmware|\bver|\bv)\W{0,4}|[=~<>]=|[a-z]/)$")
_IDENTIFIER = re.compile(r"(?:[#$]|[a-z0-9][_-])$")


def find_personal(text: str, plain: str, lower: str) -> Iterator[Span]:
    """Where the personal data is. `plain` and `lower` are `text` folded to ASCII, with the same offsets."""
    if "@" in text or "%40" in text:
        yield from _emails(text, plain)
    for colons in _COLONS.finditer(lower) if ":" in text else ():
        yield from _ipv6(lower, *colons.span())
    for match in _IBAN.finditer(lower):
        yield from _iban(lower, match.start() - 2, match.end(1))
    for run in _DIGITS.finditer(lower):
        position = max(0, run.start() - 3)
        # The scan looks a little past the run, to see what the number is attached to.
        while (match := _NUMBER.search(lower, position, run.end() + 2)) and match.start() < run.end():
            span = _number(lower, match) if match.end() - match.start() > 6 else None
            position = span.end if span else match.end()
            if span:
                yield span


def _emails(text: str, plain: str) -> Iterator[Span]:
    hosts = {match.end(1) for match in URL_PASSWORD.finditer(text)} if "://" in text else ()
    for domain in _AT.finditer(text):
        at = domain.start()
        if at not in hosts and (mailbox := _MAILBOX_BACKWARDS.match(text[max(0, at - 128) : at][::-1])):
            start = at - len(mailbox[0].rstrip(".'"))
            start += plain[start] == "\n"  # the letter of an escaped line break
            if start < at:
                yield Span(start, domain.end(), "EMAIL")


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


def _number(lower: str, match: re.Match[str]) -> Span | None:
    if match["date"]:
        return None
    (start, end), number = match.span(), match[0]
    before = lower[max(0, start - 48) : start]
    if match["ip"]:
        return None if _VERSION.search(before[-12:]) else Span(start, end, "IP", 0.9)
    if match["card"] and (card := _card(number, before)):
        return Span(start, start + card, "CARD")
    if _IDENTIFIER.search(before[-2:]) and not _CUE["SSN"].search(before):
        return None
    if match["ssn"] or (len(number) == 9 and number.isdigit() and _CUE["SSN"].search(before)):
        return Span(start, end, "SSN", 0.8)
    if "+" in number[:2]:
        length = _international(number)
        if length and length < len(number):
            return Span(start, start + length, "PHONE")
        if length:
            before = "phone"
    extension = _EXTENSION.match(lower, end)
    attached = lower[end : end + 1].isalpha() and not extension
    if attached or not 7 <= sum(map(str.isdigit, number)) <= 15 or _NOT_A_PHONE.fullmatch(number):
        return None
    if _NATIONAL.fullmatch(number) or _CUE["PHONE"].search(before) or _LABEL_AFTER.match(lower, end):
        return Span(start, extension.end() if extension else end, "PHONE", 0.7)
    return None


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
        if 8 <= len(digits) <= 15 and phonenumbers.is_possible_number_string("+" + digits, None):
            return group.end()
    return 0
