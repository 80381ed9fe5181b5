"""An evaluation's cases: reading them, and judging calls against them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError

from toolaware.dto import Message
from toolaware.dto.base import DTO
from toolaware.errors import ConfigError
from toolaware.inputs import Refusal, read_message
from toolaware.notices.catalogue import Notices
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.tool import Tool


class Call(DTO):
    name: str
    arguments: dict[str, Any] = {}


class Expected(Call):
    model_config = ConfigDict(extra="forbid")

    accepted: dict[str, list[Any]] = {}

    def fits(self, call: Call) -> bool:
        rest = {name: value for name, value in call.arguments.items() if name not in self.arguments}
        plain = {name: value for name, value in call.arguments.items() if name in self.arguments}
        return call.name == self.name and _same(plain, self.arguments) and _same(rest, self.accepted, True)


class Spec(DTO):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class Case(DTO):
    id: str | int
    messages: list[Message]
    tools: list[Spec] | None = None
    expected: list[Expected]

    def registry(self) -> ToolRegistry:
        """The case's own tools. They count as reads, so that a question about one call holds back no other."""
        return ToolRegistry([Tool(t.name, t.description, t.parameters, dict, True) for t in self.tools or ()])

    def judge(self, routed: bool, calls: Sequence[Call]) -> dict[str, bool]:
        """Whether each measure that applies to this case is met."""
        if not self.expected:
            return {"route": not routed, "no call": not calls}
        tool = sorted(call.name for call in calls) == sorted(want.name for want in self.expected)
        partner: dict[int, Expected] = {}

        def pair(want: Expected, tried: set[int]) -> bool:
            # One call may fit two expectations, so an earlier pair gives way if it can.
            for n, call in enumerate(calls):
                if n not in tried and want.fits(call):
                    tried.add(n)
                    if n not in partner or pair(partner[n], tried):
                        partner[n] = want
                        return True
            return False

        return {
            "route": routed,
            "tool": tool,
            "arguments": tool and all(pair(w, set()) for w in self.expected),
        }


def _same(got: Any, want: Any, loose: bool = False) -> bool:
    """`loose` is the leaderboard's rule: each key has a list of right values, and text is normalised."""
    if isinstance(want, dict) and isinstance(got, dict):
        options = {
            key: value if loose and isinstance(value, list) else [value] for key, value in want.items()
        }
        return got.keys() <= want.keys() and all(
            any(_same(got[key], value, loose) for value in values) if key in got else loose and "" in values
            for key, values in options.items()
        )
    if isinstance(want, list) and isinstance(got, list):
        return len(got) == len(want) and all(_same(a, b, loose) for a, b in zip(got, want, strict=True))
    if loose and isinstance(want, str) and isinstance(got, str):
        got, want = (re.sub(r"[ ,./_*^-]", "", text).lower().replace("'", '"') for text in (got, want))
    return bool(got == want) and isinstance(got, bool) == isinstance(want, bool)


def read_cases(source: Path | Iterable[Mapping[str, Any]], tools: ToolRegistry) -> list[Case]:
    """Every case, or a `ConfigError` that names the bad lines. `tools` serve a case that lists none."""
    try:
        lines = source.read_text("utf-8-sig").split("\n") if isinstance(source, Path) else list(source)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{source} cannot be read ({error}). Give a JSON Lines file in UTF-8.") from None
    cases: dict[str, Case] = {}
    faults = []
    for number, line in enumerate(lines, 1):
        if isinstance(line, str) and not line.strip():
            continue
        try:
            case = _case(json.loads(line) if isinstance(line, str) else line, tools)
            if cases.setdefault(str(case.id), case) is not case:
                raise ValueError(f"an earlier case has the id or message {case.id!r}; give each its own id")
        except json.JSONDecodeError as error:
            faults.append(f"line {number}: not one JSON object ({error.msg}, column {error.colno})")
        except ValidationError as error:
            faults += [f"line {number}: {'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
        except Refusal as refusal:
            faults.append(f"line {number}: {Notices('en').words(None).refusal(refusal).message}")
        except (ValueError, TypeError, RecursionError, ConfigError) as error:
            faults.append(f"line {number}: {error}")
    if faults or not cases:
        place = source if isinstance(source, Path) else "the cases"
        raise ConfigError("\n".join([f"Correct {place}:", *(faults[:20] or ["there is no case"])]))
    return list(cases.values())


def _case(row: Any, shared: ToolRegistry) -> Case:
    if not isinstance(row, Mapping) or ("message" in row) == ("messages" in row):
        raise ValueError('a case is an object with either "message" or "messages"')
    messages = row["messages"] if "messages" in row else [{"role": "user", "content": row["message"]}]
    case = Case.model_validate({"id": "", **row, "messages": messages})
    if not case.messages or case.messages[-1].role != "user":
        raise ValueError("the last message must be the user's")
    message = read_message(case.messages[-1].content)
    if case.tools is None and shared.is_empty:
        raise ValueError('it has no "tools", and evaluate() was given none')
    tools = shared if case.tools is None else case.registry()
    for want in case.expected:
        if (tool := tools.get(want.name)) is None:
            raise ValueError(f"it expects {want.name!r}, which is not among its tools")
        if both := want.arguments.keys() & want.accepted.keys():
            raise ValueError(f'{min(both)!r} is in both "arguments" and "accepted"')
        if problem := next((p for p in tool.problems(want.arguments) if not p.missing), None):
            raise ValueError(f'{want.name}: {problem.message}. Lists of right values go in "accepted"')
    return case.model_copy(update={"id": str(case.id) or message})
