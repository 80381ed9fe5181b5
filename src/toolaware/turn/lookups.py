"""The library's own tools, and what two of them look up: more tools, and the rest of a result, but no document."""

import re
from collections.abc import Sequence
from itertools import islice

from toolaware._support.json_values import as_json, cut
from toolaware.dto import Lookup, ToolResult
from toolaware.llm.port import ASK_USER, FIND_TOOLS, READ_RESULT, REPLAN, ToolSpec
from toolaware.trust.fields import concealed, set_aside
from toolaware.turn import provenance, transcript
from toolaware.turn.budget import result_text
from toolaware.turn.effects import Keeper
from toolaware.turn.journal import Finding, Journal
from toolaware.turn.recorder import Recorder
from toolaware.turn.toolbox import Toolbox
from toolaware.turn.transcript import Entry

MAX_LOOKUPS = 10  # in one round
FOUND_TOOLS = 12
PAGE_SHARE = 4  # one round's pages take at most this part of the room
AROUND_MATCH = 300
WORD_CHARS, WORD_ENDS = 200, ' ,"'

_RESULT_NAME = re.compile(r"(?:t\d+\.|prev\.)?s\d+(?=[.\[])")
_TEXT = {"type": "string"}
SPECS = {
    ASK_USER: ToolSpec(
        ASK_USER,
        "Ask the user for a required argument that they have not given.",
        {
            "type": "object",
            "properties": {"tool_id": _TEXT, "arg": _TEXT, "question": _TEXT},
            "required": ["tool_id", "arg", "question"],
        },
    ),
    REPLAN: ToolSpec(
        REPLAN,
        "Add after other calls if you must read their results before you can choose the next ones.",
        {"type": "object", "properties": {}},
    ),
    FIND_TOOLS: ToolSpec(
        FIND_TOOLS,
        "Only some of the tools are listed. Search all of them; you can then call those that are found.",
        {
            "type": "object",
            "properties": {"query": {"type": "string", "description": "What the tool does."}},
            "required": ["query"],
        },
        read_only=True,
    ),
    READ_RESULT: ToolSpec(
        READ_RESULT,
        "Search a result that was cut, or read on in it. Or read untrusted text, but only if you must.",
        {
            "type": "object",
            "properties": {
                "step": {
                    "type": "string",
                    "description": "As the result gives it.",
                },
                "find": {"type": "string", "description": "Text to look for."},
                "offset": {"type": "integer", "description": "The character to start at."},
            },
            "required": ["step"],
        },
        read_only=True,
    ),
}


async def fetch_earlier(
    lookups: Sequence[Lookup], journal: Journal, keeper: Keeper, recorder: Recorder
) -> None:
    """Get back the earlier results that are to be read: a stored conversation and an audit have old ones in a line."""
    names = dict.fromkeys(_parted(lookup.step)[0] for lookup in lookups[:MAX_LOOKUPS] if lookup.step)
    earlier = _earlier(journal) if names else {}
    for name in names:
        entry = earlier.get(name)
        if entry and entry.result and entry.result.success and entry.item.step_id and entry.place is not None:
            whole = await keeper.whole_result(entry.place, entry.result) or entry.result
            journal.restore_result(entry.place, whole)
            recorder.result_read(entry.place, name, whole)


async def look_up(lookups: Sequence[Lookup], journal: Journal, toolbox: Toolbox) -> list[Finding]:
    page = await toolbox.room() // PAGE_SHARE // max(len(lookups[:MAX_LOOKUPS]), 1)
    earlier = _earlier(journal) if any(lookup.step for lookup in lookups) else {}
    findings = []
    for lookup in lookups[:MAX_LOOKUPS]:
        if lookup.tool_id == FIND_TOOLS:
            names = [tool.name for tool in await toolbox.search(cut(lookup.query, 2_000), FOUND_TOOLS)]
            text = f"Now offered: {', '.join(names)}" if names else "No tool matches."
            findings.append(Finding(lookup=lookup, text=text, tools=names))
        else:
            findings.append(_reading(lookup, journal, earlier, page))
    if len(lookups) > MAX_LOOKUPS:
        text = f"This and the later ones were not looked up: a round takes {MAX_LOOKUPS}."
        findings.append(Finding(lookup=lookups[MAX_LOOKUPS], text=text))
    return findings


def _parted(name: str) -> tuple[str, str]:
    """A result's name, and the path to its untrusted fields if one follows."""
    found = _RESULT_NAME.match(name)
    return (found[0], name[found.end() :]) if found else (name, "")


def _reading(lookup: Lookup, journal: Journal, earlier: dict[str, Entry], page: int) -> Finding:
    """Only a name with a path reads untrusted fields: those at that path or below it."""
    name, path = _parted(lookup.step)
    result, place = _result(journal, earlier, name)
    if result and not path:
        return Finding(lookup=lookup, text=_read(result_text(concealed(result)), lookup, page))
    aside = set_aside(result).values() if result else ()
    values = {f.place: f.value for f in aside if f"{f.place}.".startswith((f"{path}.", f"{path}["))}
    if not (result and values):
        return Finding(lookup=lookup, text="There is no result of that name.")
    text = _read(as_json(values.get(path, values)), lookup, page)
    return Finding(lookup=lookup, text=text, taint=provenance.taint_of_field(journal, result, place))


def _result(journal: Journal, earlier: dict[str, Entry], name: str) -> tuple[ToolResult | None, int | None]:
    """The result of this name, and for an earlier turn's, its message's place in the history; -1 if unknown."""
    if step := journal.step(name.removeprefix(transcript.handle(journal, ""))):
        return step.outcome(fields=True), None
    if name in earlier:
        return earlier[name].result, earlier[name].place
    return next((r for r in journal.inputs.recalled.results if f"prev.{r.step_id}" == name), None), -1


def _earlier(journal: Journal) -> dict[str, Entry]:
    """The results of earlier turns, by handle."""
    entries = [entry for entry in transcript.read(journal.inputs.history) if entry.result]
    return {name: e for e in entries for name in (e.item.handle, e.result and e.result.handle) if name}


def _between_words(text: str, start: int, end: int) -> tuple[int, int]:
    """The span, widened to whole words: a piece of an address would escape masking."""
    before = max(text.rfind(sign, max(start - WORD_CHARS, 0), start) for sign in WORD_ENDS)
    after = (at for sign in WORD_ENDS if (at := text.find(sign, end, end + WORD_CHARS)) >= 0)
    return before + 1 if before >= 0 else start, min(after, default=min(end, len(text)))


def _read(text: str, lookup: Lookup, page: int) -> str:
    """Pieces of the result's JSON text, which so stays on one line."""
    start = min(max(lookup.offset, 0), len(text))
    if not lookup.find:
        start, end = _between_words(text, start, start + page)
        return f"[offset {start} to {end} of {len(text)}] {text[start:end]}"
    spellings = "|".join(re.escape(each) for each in {lookup.find, as_json(lookup.find)[1:-1]})
    matches = [
        match.span() for match in islice(re.compile(spellings, re.IGNORECASE).finditer(text, start), 100_000)
    ]
    spans: list[list[int]] = []
    shown = 0
    for left, right in matches:
        left, right = _between_words(text, max(left - AROUND_MATCH, 0), right + AROUND_MATCH)
        if spans and sum(b - a for a, b in spans) + 2 * AROUND_MATCH > page:
            break
        if spans and left <= spans[-1][1]:
            spans[-1][1] = right
        else:
            spans.append([left, right])
        shown += 1
    more = f" [cut: the next match is at offset {matches[shown][0]}]" if shown < len(matches) else ""
    return " ".join([f"Matches: {len(matches):,}.", *(f"[offset {a}] {text[a:b]}" for a, b in spans)]) + more
