"""Where a replayed turn parts from its recording."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import computed_field

from toolaware._support.json_values import as_json, cut
from toolaware.dto import AuditEvent, TurnResult
from toolaware.dto.base import DTO
from toolaware.redaction.spans import PLACEHOLDER
from toolaware.testing.replaying.script import is_redacted

SHOWN_CHARS = 400
SHOWN_LINES = 12

_ORDER = {
    "admission": 0,
    "broker": 1,
    "router": 2,
    "selector": 3,
    "runner": 3,
    "summarizer": 4,
    "composer": 5,
}
_COMPARED = {
    "broker": ("conversation_summary",),
    "router": ("needs_tools", "high_level_goal", "needs"),
    "summarizer": ("short_summary", "key_facts", "links", "confidence"),
}
_CUT = re.compile(r"\[cut: [\d,]+ of [\d,]+ characters shown\]|\[offset \d")
_TOKEN = re.compile(rf'"?{PLACEHOLDER.pattern}"?')

Facts = dict[tuple[str, str], tuple[tuple[int, ...], Any]]  # by phase and name: place in the turn, and value


class Difference(DTO):
    """`recorded` or `replayed` is `None` where that turn had no such thing."""

    phase: str
    what: str
    recorded: Any = None
    replayed: Any = None


class Replay(DTO):
    """`differences` are in the outcome. `prompt_changes` and `notes` do not count against `same`.

    It compares screens' verdicts, summaries, the route, plans, steps, requests for approval, fallbacks, the
    reply, the status and citations. It ignores times, costs, a model's reasons and `extras`. A redacted value
    matches any other of its kind, so a changed phone number goes unseen.

    `notes` say where a recorded verdict or schema stood in for your pipeline's. `result` holds placeholders.

    A field that was `[hidden]`, and that no mask of your pipeline hides now, differs as `[no longer masked]`.
    """

    differences: list[Difference] = []
    prompt_changes: list[Difference] = []
    notes: list[str] = []
    result: TurnResult

    @computed_field  # type: ignore[prop-decorator]
    @property
    def same(self) -> bool:
        return not self.differences

    def __str__(self) -> str:
        lines = [f"Turn {self.result.correlation_id} {self._verdict()}."]
        for each in self.differences:
            lines += ["", f"{each.phase}: {each.what}"]
            old, new = _side_by_side(each, SHOWN_CHARS)
            lines += [f"  recorded: {old}", f"  replayed: {new}"]
        for each in self.prompt_changes:
            diff = difflib.unified_diff(each.recorded.splitlines(), each.replayed.splitlines(), n=0)
            changed = [line for line in list(diff)[2:] if line[0] != "@"]
            lines += ["", f"{each.phase}: the text of {each.what} changed"]
            lines += [f"  {cut(line, SHOWN_CHARS)}" for line in changed[:SHOWN_LINES]]
            lines += [f"  and {len(changed) - SHOWN_LINES} more lines"] * (len(changed) > SHOWN_LINES)
        lines += ["", *self.notes] if self.notes else []
        # Recorded text must not steer a terminal.
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)

    def __repr__(self) -> str:
        """Within the 240 characters that pytest shows of an object."""
        if self.same:
            return f"<Replay: the turn {self._verdict()}>"
        first = self.differences[0]
        old, new = _side_by_side(first, 70)
        return f"<The turn {self._verdict()}, first in {first.phase}, {first.what}: was {old}, is {new}>"

    def _verdict(self) -> str:
        count = len(self.differences)
        return f"differs in {count} place{'s' * (count > 1)}" if count else "has the recorded outcome"


def _side_by_side(difference: Difference, width: int) -> list[str]:
    """Both values, and of long ones the stretch around the place where they part."""
    texts = ["(none)" if v is None else repr(v) for v in (difference.recorded, difference.replayed)]
    shared = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = max(0, shared - width // 2) if max(map(len, texts)) > width else 0
    return ["…" * bool(start) + t[start : start + width] + "…" * bool(t[start + width :]) for t in texts]


def outcome(events: Sequence[AuditEvent], reworded: re.Pattern[str] | None) -> Facts:
    """What a turn decided, did and said. Times, costs, a model's reasons and `reworded` text are no part of that."""
    facts: Facts = {}
    problems: dict[str, str] = {}
    places: dict[str, int] = {}  # of each step in the turn
    round_ = pauses = 0
    running = ""

    def words(text: str) -> str:
        return reworded.sub("", text) if reworded else text

    def add(phase: str, what: str, value: Any, *within: int, during: str = "") -> None:
        order = _ORDER.get(during or phase, len(_ORDER))
        in_round = (round_, *within) if order == _ORDER["runner"] else within or (1,)
        facts[phase, what] = (order, *in_round), value

    for event in events:
        kind, data, phase = event.kind, event.data, event.phase or "turn"
        round_ += (kind, phase) == ("phase_started", "selector")
        running = phase if kind == "phase_started" else running
        if kind == "guard" and data["guard"] == "screen" and data["verdict"] != "allow":
            add("admission", f"screen verdict {data['code']}", data["verdict"])
        elif kind == "fault" and "notice" in data and event.phase and data["code"] != "not_recorded":
            add(phase, f"fault {data['code']}", words(data["notice"]), 0)
        elif kind == "validation":
            problems[phase] = "; ".join(data["problems"])
        elif kind == "not_recorded" and data:
            add(phase, f"result of step {data['step_id']}", "not recorded", 1, places.get(data["step_id"], 0))
        elif kind == "not_recorded":
            why = problems.get(phase)
            add(
                phase,
                "model reply",
                f"not recorded, to mend {why}" if why else "not recorded",
                0,
                during=running,
            )
        elif kind == "phase_finished" and phase == "selector" and (plan := data.get("output")):
            places |= {step["id"]: place for place, step in enumerate(plan["plan_steps"], len(places))}
            steps = [{step["tool_id"]: step["args"]} for step in plan["plan_steps"]]
            for what, value in {
                "plan": steps,
                "questions": [n | {"question": words(n["question"])} for n in plan["inputs_needed"]],
                "replan": plan["replan"],
            }.items():
                add(phase, f"{what} of round {round_}", value or None, 0)
        elif kind == "phase_finished" and "output" in data:
            for name in _COMPARED.get(phase, ()):
                value = data["output"][name]
                if name == "links":  # whether a result held a redacted one can no longer be told
                    value = [link for link in value if not is_redacted(link)]
                add(phase, name, None if value in ("", []) else value)
        elif kind == "tool_finished":
            name, place = data["step_id"], (1, places.get(data["step_id"], 0))
            call = {"outcome": data["error_code"] or "success", data["tool_id"] + "(…)": data["args"]}
            add("runner", f"step {name}", call, *place)
            add("runner", f"output of step {name}", data["result"], *place)
            add("runner", f"display of step {name}", data["display"], *place)
        elif kind == "turn_paused":
            pauses += 1
            asked = [{step["tool_id"]: step["args"], "reason": step["reason"]} for step in data["pending"]]
            add("runner", f"approval request {pauses}", asked, 2, pauses)
    end = next(event.data for event in reversed(events) if event.kind in ("turn_paused", "turn_finished"))
    add("composer", "reply", words(end["reply"]))
    for name in ("status", "error_code", "citations"):
        add("turn", name, end[name] or None)
    return facts


def prompts(events: Sequence[AuditEvent], only_last: bool, has_placeholders: bool) -> Facts:
    """Each model call's text, or of its messages `only_last`, with the tools that it was offered.

    Placeholders have other lengths than their values, so where a result is cut in redacted text is left out.
    """
    facts: Facts = {}
    tools: list[str] = []
    for event in events:
        data, phase = event.data, event.phase or ""
        if event.kind == "tools_offered":
            tools = [f"{tool['name']}: {tool['description']} {tool['parameters']}" for tool in data["tools"]]
        elif event.kind == "model_request":
            number = sum(known == phase for known, _ in facts) + 1
            messages = data["messages"][-1:] if only_last else data["messages"]
            text = "\n".join([data["system"], *(message["content"] for message in messages), *tools])
            text = "\n".join(map(_without_cut, text.split("\n"))) if has_placeholders else text
            facts[phase, f"prompt {number}"], tools = ((event.seq,), text), []
    return facts


def _without_cut(line: str) -> str:
    call, arrow, result = line.partition(" -> ")
    return f"{call}{arrow}(a part of a result)" if _CUT.search(result) else line


def differences(recorded: Facts, replayed: Facts, known: str) -> Iterator[Difference]:
    """In the order of the turn. Of placeholders, only those in `known` must keep their numbers."""
    both = recorded | replayed
    for key in sorted(both, key=lambda key: both[key][0]):
        old, new = (facts[key][1] if key in facts else None for facts in (recorded, replayed))
        if not _alike(old, new, known):
            yield Difference(phase=key[0], what=key[1], recorded=old, replayed=new)


def _alike(old: Any, new: Any, known: str) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_alike(old[key], new[key], known) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(_alike(*pair, known) for pair in zip(old, new, strict=True))
    if not (isinstance(old, str) and isinstance(new, str)):
        return as_json(old) == as_json(new)
    olds, news = (re.split(r"(\s+)", text) for text in (old, new))
    return len(olds) == len(news) and all(_same_word(*pair, known) for pair in zip(olds, news, strict=True))


def _same_word(old: str, new: str, known: str) -> bool:
    """A value that the host's own text brings gets a new number, and stands for any recorded one of its kind."""
    if old == new:
        return True
    pairs = zip(PLACEHOLDER.finditer(old), PLACEHOLDER.finditer(new), strict=False)
    # A redacted number has quotes in one and none in the other.
    same_shape = _TOKEN.sub(r"[\1]", old) == _TOKEN.sub(r"[\1]", new)
    return same_shape and all(a[0] == b[0] or b[0] not in known for a, b in pairs)
