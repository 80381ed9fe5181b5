"""Secrets, known by where they stand: in an address, a command line or a manifest.

Every pattern is bounded or never backtracks, and waits for a literal, which keeps the time linear and short.
"""

import re
from collections.abc import Sequence
from typing import Any

from toolaware.redaction.spans import Places, occurrences

# All of these run on lower-case text, in which an escaped line break is two real ones.
_BESIDE = {  # by the literal that each waits for
    literal: re.compile(pattern)
    for literal, pattern in {
        "://": r"://(?=[a-z_-]{0,40}[0-9])([\w-]{20,256}+)(?::x-oauth-basic|:)?@",  # a token as the user
        "?key=": r"\?key=(?=[a-z_-]{0,40}[0-9])([\w-]{24,}+)",
        "&key=": r"&key=(?=[a-z_-]{0,40}[0-9])([\w-]{24,}+)",
        "@tcp(": r":([^\s:@\"']{1,128}+)@tcp\(",
        "jdbc:oracle": r"jdbc:oracle:\w{3,4}:\w{1,64}/([^\s@]{1,128}+)@",
        "identified ": r"identified (?:with \w{1,40} )?by '([^'\n]{1,256}+)'",
        "auth": r"auth(?: ?= ?(?:\w{0,20}auth)?)?\(\\?[\"'][^\"'\n]{0,128}+[\"'], ?\\?[\"']([^\"'\\\n]{1,256}+)",
        "sshpass": r"sshpass[\\\"', ]{1,8}-p[\\\"', ]{0,8}((?<=[\"'])[^\"'\\\n]{1,256}+|[^\s\"'\\]{1,256}+)",
        " pass:": r"-pass(?:in|out|word)? pass:([^\s\"'\\]{1,256}+)",
        "requirepass ": r"(?m)(?:^|--|set )requirepass \"?([^\s\"\\]{1,256}+)",
    }.items()
}

# For each program, the options that take a secret. These run on the text as it is: `-p` is not `-P`.
_GAP = r"""(?:[ =] {0,8}|\\?["'], {0,8}|\n{1,2} {0,40}- )"""  # also in a list, as JSON or YAML
_VALUE = r"""(?:\\?"([^"\\\n]{1,256}+)|'([^'\n]{1,256}+)|(?!-)([^\s"'`\\]{1,256}+))"""
_PASSWORD, _USER_AND_PASSWORD = "", r"[^:%]*+:(?=.)|(?=[^:]+:$)"
_OPTIONS = {
    ("curl",): (rf"(?:-[sSLkivfI]{{0,6}}[uU]{_GAP}?|--(?:proxy-)?user{_GAP})", _USER_AND_PASSWORD),
    ("http ", "https ", "xh "): (rf"-a{_GAP}", _USER_AND_PASSWORD),
    ("smbclient", "rpcclient"): (rf"(?:-U{_GAP}?|--user{_GAP})", r"[^%]*+%"),
    ("mysql", "mariadb"): (r"-p(?!\d+:\d|[\"'],|(?:rint0?|erm|ath|rune)\b)", _PASSWORD),
    ("docker login", "podman login", "registry login", "az login", "oc login"): (rf"-p{_GAP}", _PASSWORD),
    ("mongo",): (rf"(?<!mkdir )-p{_GAP}(?![\"']?[\d.]+:\d)", _PASSWORD),
    ("redis-cli", "valkey-cli"): (rf"-a{_GAP}", _PASSWORD),
    ("sqlcmd", "zip", "mosquitto_", "ipmitool"): (rf"-P{_GAP}", _PASSWORD),
    ("ldap",): (rf"-w{_GAP}", _PASSWORD),
    ("keytool", "jarsigner"): (rf"-(?:src|dest)?(?:store|key)pass{_GAP}", _PASSWORD),
    ("htpasswd",): (r"-[a-zA-Z]{0,4}b[a-zA-Z]{0,4} (?:[^\s|>]{1,200}+ ){1,2}(?![|>])", _PASSWORD),
}
_PROGRAMS = {
    program: (re.compile(rf"""(?<=[\s"']){option}{_VALUE}"""), re.compile(lead))
    for programs, (option, lead) in _OPTIONS.items()
    for program in programs
}
_COMMAND = re.compile(
    r"""(?:\\{1,2}\r?\n{1,2}|,\n{1,2}|\n{1,2} {0,40}- |'[^'\n]{0,500}'|"[^"\n]{0,500}"|(?!&&| \| |; )[^\n])*+"""
)
_VARIABLE = re.compile(r"\$(?:[({].*|[A-Za-z_]+)|%\w+%|\{.*\}|<.*>|\*+|\.\.\.")

_KIND_SECRET = re.compile(r"""kind\\?["']?: ?\\?["']?secret\b""")
_DATA = re.compile(
    r"""(?m)(?:^|(?<="))( {0,40}+)(?:string)?data: *\n(?P<block>(?:\s*?^\1 [^\n]*+)++)"""
    r"""|["'](?:string)?data\\?["']: ?\{(?P<object>[^{}]*+)"""
)
_ENTRY = re.compile(r""":(?:\\?(["'])| +\\?(["'])?)((?(1)[^"'\\\n]|(?(2)[^"'\\\n]|[^\s]))++)""")


def find_placed(plain: str, lower: str) -> Places:
    """Where such secrets are. `plain` and `lower` are the text folded to ASCII, with the same offsets."""
    found = [m.span(1) for literal, each in _BESIDE.items() if literal in lower for m in each.finditer(lower)]
    if " -" in plain or '"-' in plain:
        found += _in_commands(plain)
    if "secret" in lower and _KIND_SECRET.search(lower):
        found += _in_manifests(lower)
    return (place for place in found if not _VARIABLE.fullmatch(plain, *place))


def secret_arguments(items: Sequence[Any]) -> list[int]:
    """Which items hold a secret, if they are the words of a command line."""
    if not all(type(item) is str for item in items):
        return []
    line = " ".join(items)
    secrets = tuple(line[start:end] for start, end in find_placed(line, line.lower())) if " -" in line else ()
    return [at for at, item in enumerate(items) if item.endswith(secrets) and " " not in item]


def _in_commands(plain: str) -> Places:
    for program, (option, lead) in _PROGRAMS.items():
        end = 0
        for at in occurrences((program,), plain) if program in plain else ():
            if at < end:
                continue
            start = at + len(program.rstrip())
            start += plain[start : start + 1] in "\"'"  # the quote that ends it, in a list
            end = command.end() if (command := _COMMAND.match(plain, start)) else start
            for given in option.finditer(plain, start, end):
                left, right = given.span(given.lastindex or 0)
                if user := lead.match(plain, left, right):
                    yield user.end(), right - (plain[right - 1] == ":")


def _in_manifests(lower: str) -> Places:
    """The values of each Kubernetes Secret, whatever their names."""
    start = 0
    for document in lower.split("\n---"):
        end = start + len(document)
        for data in _DATA.finditer(lower, start, end) if _KIND_SECRET.search(document) else ():
            yield from (m.span(3) for m in _ENTRY.finditer(lower, *data.span(data.lastgroup or 0)))
        start = end + len("\n---")
