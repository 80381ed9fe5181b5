"""Prompt templates: loaded and checked once, rendered with users' and tools' text as plain values."""

import difflib
import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolaware.errors import ConfigError
from toolaware.llm.port import PromptMessage

if TYPE_CHECKING:
    from jinja2 import Template

__all__ = ["built_in_folder", "check_prompts"]

_RESULTS = [{"step_id": "s1", "tool_id": "a", "args": "{}", "success": True, "text": "a"}]
_MESSAGES = [{"role": "user", "content": "a", "results": _RESULTS}]
_TOOLS = [{"name": "a", "description": "a"}]
_WAITING = [{"tool_id": "a", "args": "{}"}]
_COMMON = {"user_message": "a", "today": "a", "agent_instructions": "a", "agent_prefs": {"a": "a"}}
_CHAT = {"history": _MESSAGES, "conversation_summary": "a", "earlier": "a"}
_PLANNING = {
    "dates": ["a"],
    "hints": ["a"],
    "by_schema": True,
    "previous": _RESULTS,
    "waiting": _WAITING,
    "can_replan": True,
    **_CHAT,
}
_PLANNING |= {"results": _RESULTS, "first_step": "s1", "steps_left": 1, "rounds_left": 1}

# Each template's variables, with a sample of each for the trial render.
VARIABLES: dict[str, dict[str, Any]] = {
    "history_summary": {**_COMMON, "earlier_summary": "a", "messages": _MESSAGES, "max_chars": 1},
    "router_decision": {**_COMMON, **_CHAT, "tools": _TOOLS, "tool_names": ["a"], "waiting": _WAITING},
    "tool_candidates": {**_COMMON, **_PLANNING, "goal": "a"},
    "route_and_plan": {**_COMMON, **_PLANNING, "may_reply": True},
    "cross_check": {**_COMMON, "history": _MESSAGES, "results": _RESULTS, "dates": ["a"]},
    "outcome_summary": {**_COMMON, "results": _RESULTS},
    "final_composer": {
        **_COMMON,
        **_CHAT,
        "summary": {"short_summary": "a", "key_facts": ["a"], "links": ["a"], "confidence": 1.0},
        "results": _RESULTS,
        "previous": _RESULTS,
        "documents": [{"title": "a", "url": "a", "text": "a"}],
        "problems": ["a"],
    },
}
_EMPTY = {
    name: {key: None if key == "summary" else type(sample)() for key, sample in variables.items()}
    for name, variables in VARIABLES.items()
}

# Templates that were once built in. A user's copy of one is used, but is no change of theirs.
_RELEASED = {"1ff0f2d6bb7b15fe", "22394feae28e2171", "7e434fc96a2967fb", "ef8d7343943809eb"}

# `role("user")` writes this mark. No text from outside can hold it, so none can start a message of its own.
_MARK = f"\0{secrets.token_hex(16)}"
_ROLES = re.compile(f"{_MARK}(user|assistant):")


def built_in_folder() -> Path:
    """Where the built-in templates are, to copy them from."""
    here = Path(__file__).parent
    return here / "templates" if (here / "templates").is_dir() else here.parents[1] / "prompts"


def check_prompts(prompts: str | os.PathLike[str] | Mapping[str, str]) -> list[str]:
    """The names of the templates that differ from the built-in ones. A fault is a `ConfigError`."""
    return sorted(Prompts(prompts).changed)


class Prompts:
    """The built-in templates, with any that `overrides` replaces: a folder, or `{name: template text}`."""

    def __init__(self, overrides: str | os.PathLike[str] | Mapping[str, str] | None = None) -> None:
        if isinstance(overrides, Mapping):
            given = {_known(name, f"prompts[{name!r}]"): (text, name) for name, text in overrides.items()}
        else:
            given = {} if overrides is None else _read_folder(Path(overrides))
        self.given = given
        # A folder of copies, with one file edited, changes one prompt.
        own = {name: source for name, source in given.items() if source[0] != _built_in()[name][0]}
        self.sources = {**_built_in(), **own}
        self._for_small = {**_built_in(), **_built_in("small"), **own}
        self.changed = frozenset(name for name, (text, _) in own.items() if _digest(text) not in _RELEASED)
        for name in self.changed:
            self.check(name)

    def uses(self, prompt: str, variable: str, small: bool) -> bool:
        return variable in _variables(*(self._for_small if small else self.sources)[prompt])

    def over(self, base: "Prompts") -> "Prompts":
        """These templates where they were given, and those of `base` for the rest."""
        return Prompts({name: text for name, (text, _) in (base.given | self.given).items()})

    def check(self, name: str) -> None:
        """Raise `ConfigError`, naming the file, for a template that could not be rendered."""
        text, place = self.sources[name]
        for unknown in _variables(text, place) - VARIABLES[name].keys():
            raise ConfigError(
                f"{place} uses `{unknown}`, which it is not given. {_hint(unknown, VARIABLES[name])}"
            )
        preferences = {"agent_prefs": _AnyKey(a="a")}  # which keys an agent has is not known yet
        self.render(name, {**VARIABLES[name], **preferences})
        self.render(name, {"user_message": "a", **preferences})

    def render(
        self, prompt: str, values: Mapping[str, Any], small: bool = False
    ) -> tuple[str, tuple[PromptMessage, ...]]:
        """The system text and the messages. `prompt` is a template's name, or a phase's own template text."""
        if prompt in self.sources or not re.search(r"\s|\{\{", prompt):
            prompt = _known(prompt, f"The prompt {prompt!r}")
        text, place = (self._for_small if small else self.sources).get(prompt, (prompt, "An inline prompt"))
        template = _compile(text, place)
        try:
            rendered = template.render({**_EMPTY.get(prompt, {}), **values})
        except Exception as error:
            raise ConfigError(f"{place} cannot be rendered: {error}. Correct the template.") from None
        return _split(rendered)


class _AnyKey(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return "a"


def _split(rendered: str) -> tuple[str, tuple[PromptMessage, ...]]:
    system, *rest = _ROLES.split(rendered)
    if not rest:
        system, rest = "", ["user", system]
    messages: list[PromptMessage] = []
    for role, content in zip(rest[::2], map(str.strip, rest[1::2]), strict=True):
        if content and messages and messages[-1].role == role:
            messages[-1] = PromptMessage(messages[-1].role, f"{messages[-1].content}\n\n{content}")
        elif content:
            messages.append(PromptMessage("user" if role == "user" else "assistant", content))
    # Providers want the user to speak first and last.
    if not messages or messages[0].role != "user":
        messages.insert(0, PromptMessage("user", "(The conversation begins.)"))
    if messages[-1].role != "user":
        messages.append(PromptMessage("user", "(Go on.)"))
    return system.strip(), tuple(messages)


def _role(name: str) -> str:
    if name not in ("user", "assistant"):
        raise ValueError('role() takes "user" or "assistant"')
    return f"{_MARK}{name}:"


@lru_cache(maxsize=128)
def _compile(text: str, place: str) -> "Template":
    from jinja2 import StrictUndefined, TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"{place} is empty or not text. Remove it to use the built-in prompt.")
    environment = ImmutableSandboxedEnvironment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["role"] = _role
    try:
        return environment.from_string(text)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{place}, line {error.lineno}: {error.message} Correct the template.") from None


@cache
def _built_in(prompt_set: str = "") -> dict[str, tuple[str, str]]:
    return _read_folder(built_in_folder() / prompt_set)


@lru_cache(maxsize=128)
def _variables(text: str, place: str) -> set[str]:
    from jinja2 import meta

    return meta.find_undeclared_variables(_compile(text, place).environment.parse(text))


def _digest(text: object) -> str:
    return hashlib.sha256(str(text).encode(errors="replace")).hexdigest()[:16]


def _read_folder(folder: Path) -> dict[str, tuple[str, str]]:
    if not folder.is_dir():
        raise ConfigError(
            f"prompts={str(folder)!r} is not a folder. Pass a folder of NAME.j2 files, or a dict."
        )
    sources: dict[str, tuple[str, str]] = {}
    for path in sorted(folder.iterdir()):
        stem, _, suffix = path.name.lower().partition(".")
        if not stem or path.is_dir() or suffix.endswith(("~", "bak", "orig")):
            continue
        if suffix != "j2":
            if stem in VARIABLES or suffix.startswith(("j2", "jinja")):
                raise ConfigError(f"{path} would not be used. Name it {_known(stem, str(path))}.j2.")
            continue
        if twin := sources.get(stem):
            raise ConfigError(f"{twin[1]} and {path} name the same template. Remove one.")
        try:
            sources[_known(stem, str(path))] = path.read_text(encoding="utf-8-sig"), str(path)
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    return sources


def _known(name: str, place: str) -> str:
    if name.removesuffix(".j2") not in VARIABLES:
        raise ConfigError(f"{place} is not one of the templates. {_hint(name, VARIABLES)}")
    return name.removesuffix(".j2")


def _hint(name: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(choices), n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(choices)}."
