"""Prompt templates: loaded and checked once, rendered with users' and tools' text as plain values."""

import difflib
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from toolaware.dto import Item
from toolaware.errors import ConfigError
from toolaware.llm.port import ASK_USER, FIND_TOOLS, READ_RESULT
from toolaware.llm.text_view import GO_ON

if TYPE_CHECKING:
    import jinja2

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
    **_CHAT,
}
_PLANNING |= {
    "results": _RESULTS,
    "first_step": "s1",
    "steps_left": 1,
    "rounds_left": 1,
    "writes_reply": True,
}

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

# A template that uses only these is instructions. None of them holds text from a user, a tool or a model.
_IN_INSTRUCTIONS = {"today", "agent_instructions", "agent_prefs", "max_chars", "tool_names", "by_schema"}
_IN_INSTRUCTIONS |= {"writes_reply", "may_reply", "first_step", "steps_left", "rounds_left"}

# `role("user")` writes this mark. No text from outside can hold it, so none can start a message of its own.
_MARK = f"\0{secrets.token_hex(16)}"
_ROLES = re.compile(f"{_MARK}(user|assistant):")


def built_in_folder() -> Path:
    """Where the built-in templates are, to copy them from."""
    here = Path(__file__).parent
    return here / "templates" if (here / "templates").is_dir() else here.parents[1] / "prompts"


def check_prompts(prompts: str | os.PathLike[str] | Mapping[str, str]) -> list[str]:
    """Return the names of the templates that you changed, or raise `ConfigError` for a fault in one.

    A template that calls `role()`, or uses a variable of the conversation, is its whole request. What stands
    before the first `role()` is the system prompt. Each is tried with full and with empty values, so guard
    `summary` with `{% if summary %}`.

    | variable | holds | in |
    |---|---|---|
    | `agent_instructions`, `agent_prefs` | the agent's. Unless a template uses them, they follow it | all |
    | `today` | the date, which makes a provider's cache miss each day | all |
    | `user_message` | the message | all |
    | `history` | messages (`role`, `content`, `results`) | Router, planners, cross-check, composer |
    | `earlier`, `conversation_summary` | what stands for older ones | Router, planners, composer |
    | `results` | steps (`step_id`, `tool_id`, `args`, `success`, `text`) | all but the broker and the Router |
    | `previous` | the same of the last turn | planners, composer |
    | `waiting` | calls that waited for this message (`tool_id`, `args`) | Router, planners |
    | `first_step`, `steps_left`, `rounds_left` | the next call's name, and the limits | planners |
    | `writes_reply` | false where another call does | planners |
    | `goal` | the Router's | `tool_candidates` |
    | `dates` | the days that English phrases such as "next week" mean, with Monday first | planners, cross-check |
    | `hints` | the same as sentences, with times | planners |
    | `tools`, `tool_names` | the best matches (`name`, `description`), and all names if they fit | Router |
    | `summary`, `documents`, `problems` | the summarizer's; (`title`, `url`, `text`); code's notices | composer |
    | `earlier_summary`, `messages`, `max_chars` | what is to be summarised, and how briefly | broker |

    If a planner's template has no `results`, the turn's calls and results follow it.

    A model with `prompt_set = "small"` gets the templates in `small/`, under yours: whole requests with worked
    examples. It is offered 8 tools unless you set `max_tools`, and neither `find_tools` nor `read_result`. It
    sees only the last turn's results, and gets a further round only if it calls `toolaware.replan` or can correct
    a call.

    Templates are sandboxed Jinja. Users' and tools' text enters as values, and is never rendered as a template.
    """
    return sorted(Prompts(prompts).changed)


@dataclass(frozen=True)
class PromptSet:
    """How one kind of model is prompted: its folder of built-in templates, and the tools that it can cope with."""

    templates: str = ""
    max_tools: int | None = None
    own_tools: tuple[str, ...] = (ASK_USER, FIND_TOOLS, READ_RESULT)


class Purpose(NamedTuple):
    """What a template's call is for, and so what it is given."""

    phase: str = ""  # if empty, the one that is running
    model_of: str = ""  # the phase whose model answers, if that is another
    sees_conversation: bool = True  # else only the user's message
    has_history_in_summary: bool = False  # whether `conversation_summary` also holds the messages
    follows_agent: bool = True  # whether the agent's instructions are added to it
    stands_for: tuple[str, ...] = ()  # the templates whose calls it saves


_PURPOSES = {
    "": Purpose(sees_conversation=False),
    "history_summary": Purpose("broker", sees_conversation=False, follows_agent=False),
    "router_decision": Purpose("router", has_history_in_summary=True),
    "tool_candidates": Purpose("selector", has_history_in_summary=True),
    "route_and_plan": Purpose(model_of="selector", stands_for=("tool_candidates", "final_composer")),
    "cross_check": Purpose("cross_check", sees_conversation=False),
    "outcome_summary": Purpose("summarizer", sees_conversation=False, follows_agent=False),
    "final_composer": Purpose("composer"),
}


@dataclass(frozen=True)
class Template:
    """`name` is empty for a phase's own text. `place` says where it is from, in errors."""

    name: str
    text: str
    place: str

    @cached_property
    def purpose(self) -> Purpose:
        return _PURPOSES[self.name]

    @cached_property
    def variables(self) -> frozenset[str]:
        return _variables(self.text, self.place)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it lays out its whole request. Any other is instructions, and the transcript follows it."""
        return not (self.name and self.variables <= _IN_INSTRUCTIONS)

    def render(self, values: Mapping[str, Any]) -> str:
        template = _compile(self.text, self.place)
        try:
            return template.render({**_EMPTY.get(self.name, {}), **values})
        except Exception as error:
            raise ConfigError(f"{self.place} cannot be rendered: {error}. Correct the template.") from None

    def lay_out(self, values: Mapping[str, Any]) -> tuple[str, list[Item]]:
        """The system text and the messages."""
        system, *rest = _ROLES.split(self.render(values))
        if not rest:
            system, rest = "", ["user", system]
        said = zip(rest[::2], map(str.strip, rest[1::2]), strict=True)
        items = [Item(kind="user" if role == "user" else "model", text=text) for role, text in said if text]
        if not items or items[-1].kind != "user":  # providers want the user to speak last
            items.append(Item(kind="user", text=GO_ON))
        return system.strip(), items

    def check(self) -> None:
        """Raise `ConfigError`, naming the file, for a template that could not be rendered."""
        given = VARIABLES[self.name]
        for unknown in self.variables - {"role", *given}:
            raise ConfigError(
                f"{self.place} uses `{unknown}`, which it is not given. {_hint(unknown, given)}"
            )
        preferences = {"agent_prefs": _AnyKey(a="a")}  # which keys an agent has is not known yet
        self.render({**given, **preferences})
        self.render({"user_message": "a", **preferences})


class Prompts:
    """The built-in templates, with any that `overrides` replaces: a folder, or `{name: template text}`."""

    def __init__(self, overrides: str | os.PathLike[str] | Mapping[str, str] | None = None) -> None:
        if isinstance(overrides, Mapping):
            names = {name: _known(name, f"prompts[{name!r}]") for name in overrides}
            self.given = {names[name]: Template(names[name], text, name) for name, text in overrides.items()}
        else:
            self.given = {} if overrides is None else _read_folder(Path(overrides))
        # A folder of copies, with one file edited, changes one prompt.
        self.changed = {name: own for name, own in self.given.items() if own.text != _built_in()[name].text}
        for template in self.changed.values():
            template.check()

    def over(self, base: "Prompts") -> "Prompts":
        """These templates where they were given, and those of `base` for the rest."""
        return Prompts({name: template.text for name, template in (base.given | self.given).items()})

    def get(self, prompt: str, folder: str = "") -> Template:
        """`prompt` is a template's name, or a phase's own template text. `folder` is a `PromptSet`'s."""
        if prompt not in VARIABLES and re.search(r"\s|\{\{", prompt):
            return Template("", prompt, "An inline prompt")
        name = _known(prompt, f"The prompt {prompt!r}")
        return self.changed.get(name) or _built_in(folder).get(name) or _built_in()[name]

    def joining(self, name: str) -> list[Template]:
        """The host's instructions for the phases that this template's call stands for."""
        names = _PURPOSES[name].stands_for
        return [own for each in names if (own := self.changed.get(each)) and not own.is_whole]


class _AnyKey(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return "a"


def _role(name: str) -> str:
    if name not in ("user", "assistant"):
        raise ValueError('role() takes "user" or "assistant"')
    return f"{_MARK}{name}:"


@lru_cache(maxsize=128)
def _compile(text: str, place: str) -> "jinja2.Template":
    from jinja2 import StrictUndefined, TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"{place} is empty or not text. Remove it to use the built-in prompt.")
    environment = ImmutableSandboxedEnvironment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    try:
        template = environment.from_string(text)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{place}, line {error.lineno}: {error.message} Correct the template.") from None
    template.globals = {**environment.globals, "role": _role}  # a chain of maps is copied slowly, at each use
    return template


@cache
def _built_in(folder: str = "") -> dict[str, Template]:
    return _read_folder(built_in_folder() / folder)


@lru_cache(maxsize=128)
def _variables(text: str, place: str) -> frozenset[str]:
    from jinja2 import meta

    return frozenset(meta.find_undeclared_variables(_compile(text, place).environment.parse(text)))


def _read_folder(folder: Path) -> dict[str, Template]:
    if not folder.is_dir():
        raise ConfigError(
            f"prompts={str(folder)!r} is not a folder. Pass a folder of NAME.j2 files, or a dict."
        )
    sources: dict[str, Template] = {}
    for path in sorted(folder.iterdir()):
        stem, _, suffix = path.name.lower().partition(".")
        if not stem or path.is_dir() or suffix.endswith(("~", "bak", "orig")):
            continue
        if suffix != "j2":
            if stem in VARIABLES or suffix.startswith(("j2", "jinja")):
                raise ConfigError(f"{path} would not be used. Name it {_known(stem, str(path))}.j2.")
            continue
        if twin := sources.get(stem):
            raise ConfigError(f"{twin.place} and {path} name the same template. Remove one.")
        try:
            sources[_known(stem, str(path))] = Template(stem, path.read_text(encoding="utf-8-sig"), str(path))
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
