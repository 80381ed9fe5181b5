"""A docstring in Google, NumPy, Sphinx or Epydoc style, shared out between a tool and its parameters."""

import inspect
import re
from collections.abc import Collection

_HEADING = re.compile(
    r"""[ ]*(?:(?:keyword|other)[ ])?(?:args|arguments|params|parameters|attributes)
    (?::[ ]*|[ ]*(?P<underline>\n[ ]*-{3,}[ ]*))(?:\n|\Z)""",
    re.VERBOSE | re.IGNORECASE,
)
_LINE = re.compile(r".*\n?")


def _entry(head: str) -> re.Pattern[str]:
    """A line that begins so, with the deeper lines under it."""
    return re.compile(rf"(?P<indent> *){head}(?P<text>.*(?:\n(?: *\n)*(?P=indent) +\S.*)*)\n?")


_FIELD = _entry(r"[:@](?:param|parameter|arg|argument|key|keyword) (?:[^:\n]* )?(?P<names>\w+) *:")
_TYPE = _entry(r"[:@]type (?P<names>\w+) *:.*")
_GOOGLE = _entry(r"(?:[-*] )?[*`]*(?P<names>\w+)[*`]*(?: *\(.*?\))? *:")
_NUMPY = _entry(r"\**(?P<names>\w+(?:, *\w+)*) *(?::.*)?(?=\n|\Z)")


def read_docstring(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The tool's description, and each parameter's. All that describes no parameter is the tool's."""
    rest: list[str] = []
    described = dict.fromkeys(parameters, "")
    position, section = 0, None
    while position < len(text):
        if heading := _HEADING.match(text, position):
            position, section = heading.end(), _NUMPY if heading["underline"] else _GOOGLE
            continue
        forms = filter(None, (_FIELD, _TYPE, section, _LINE))
        part = next(found for form in forms if (found := form.match(text, position)))
        position = part.end()
        names = re.findall(r"\w+", part.groupdict().get("names", ""))
        if names and set(names) <= described.keys():
            for name in names:
                described[name] = f"{described[name]}\n{inspect.cleandoc(part['text'])}".strip()
            continue
        rest.append(part[0])
        if part[0].strip() and not names:
            section = None
    return re.sub(r"\n{3,}", "\n\n", "".join(rest)).strip(), described
