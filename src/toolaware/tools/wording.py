"""`title=`, `preview=` and `untrusted=` of a source, shared out among its tools."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import cast

from toolaware.errors import ConfigError
from toolaware.tools.tool import Preview, SharedOptions, ToolOptions


class SourceOptions(SharedOptions, total=False):
    """The keywords of a set of tools. A dict's keys are globs on a tool's name, with or without its prefix."""

    title: str | Mapping[str, str] | None
    preview: Preview | Mapping[str, Preview] | None
    untrusted: Sequence[str] | Mapping[str, Sequence[str]] | None


class Wording:
    """A tool's exact name wins over a glob, and an earlier glob over a later one.

    Only an exact name sets a whole title. Any other title may reach several tools, which a user must be able to
    tell apart, so it stands before each one's own.
    """

    def __init__(self, source: str, options: SourceOptions) -> None:
        title, preview = options.get("title"), options.get("preview")
        self._source = source
        self._titles = dict(title) if isinstance(title, Mapping) else {} if title is None else {"*": title}
        self._previews = (
            dict(preview) if isinstance(preview, Mapping) else {} if preview is None else {"*": preview}
        )
        fields = options.get("untrusted")
        self._untrusted = dict(fields) if isinstance(fields, Mapping) else {"*": fields}
        texts = (*self._titles, *self._titles.values(), *self._previews, *self._untrusted)
        if not (all(isinstance(text, str) for text in texts) and all(map(callable, self._previews.values()))):
            raise ConfigError(
                f"{source!r}: title must be text, and preview a function of (args, ctx). "
                "Pass one of each, or a dict of them by tool name or glob."
            )

    def options(self, options: SourceOptions, name: str, own_title: str | None = None) -> ToolOptions:
        """`options` for the tool `SOURCE.name`."""
        title = " ".join((own_title or "").split()) or None
        if key := self._key(self._titles, name):
            own = title or " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_./-]", " ", name).lower().split())
            title = self._titles[key] if key in self._names(name) else f"{self._titles[key]} - {own}"
        preview = self._previews.get(self._key(self._previews, name))
        untrusted = self._fields(name)
        return cast(ToolOptions, {**options, "title": title, "preview": preview, "untrusted": untrusted})

    def _fields(self, name: str) -> Sequence[str] | None:
        """Under its exact name, or else under every glob that fits it: no order of globs may trust a field."""
        first = self._key(self._untrusted, name)
        lists = [fields for key, fields in self._untrusted.items() if self._key([key], name)]
        if first in self._names(name) or not all(isinstance(each, list | tuple) for each in lists):
            return self._untrusted.get(first)
        return list(dict.fromkeys(field for each in lists for field in each or ())) if lists else None

    def unused(self, tools: Iterable[str]) -> list[str]:
        """The keys that fit none of these whole names."""
        names = [tool.removeprefix(f"{self._source}.") for tool in tools]
        keys = {*self._titles, *self._previews, *self._untrusted} - {"*"}
        return sorted(key for key in keys if not any(self._key([key], name) for name in names))

    def check(self, tools: Iterable[str]) -> None:
        if unused := self.unused(tools):
            raise ConfigError(
                f"title, preview or untrusted names {unused}, but {self._source!r} has no such tool. Correct the name."
            )

    def _names(self, name: str) -> tuple[str, str]:
        return name, f"{self._source}.{name}"

    def _key(self, keys: Iterable[str], name: str) -> str:
        names = self._names(name)
        fitting = [key for key in keys if key in names or any(fnmatchcase(each, key) for each in names)]
        return min(fitting, key=lambda key: key not in names, default="")
