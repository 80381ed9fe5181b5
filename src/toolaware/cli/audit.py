"""`audit` and `replay`: recorded turns, read from a store with no model."""

import json
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolaware import AuditEvent, ConfigError, ToolAwarePipeline, UnknownTurn
from toolaware.cli import options, story, terminal
from toolaware.cli.loading import is_mcp_json, opened, recorded
from toolaware.cli.running import NO, wait
from toolaware.dto import Status

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_SPANS = "30s, 15min, 12h, 90d or 2w"

TurnId = Annotated[str, Argument(metavar="ID", help="The turn's correlation_id.")]
When = Annotated[str | None, Option(metavar="WHEN", help="A date, an ISO time, or a span ago such as 2h.")]


def list_turns(
    target: options.Pipeline = None,
    store: options.Store = None,
    user: options.UserId = None,
    tool: Annotated[str | None, Option(metavar="NAME", help="A tool that the turn planned.")] = None,
    conversation: Annotated[str | None, Option(metavar="ID", help="A stored conversation.")] = None,
    status: Annotated[Status | None, Option(metavar="WORD", help="Such as degraded or failed.")] = None,
    since: When = None,
    until: When = None,
    limit: Annotated[int, Option(min=1, max=1000, metavar="N", help="The most turns to list.")] = 20,
    cursor: Annotated[str | None, Option(metavar="TEXT", help="Where the last page ended.")] = None,
    as_json: options.Json = False,
) -> None:
    """List turns, the latest first."""
    start, end = _moment(since), _moment(until)
    with recorded(target, store) as pipeline:
        finding = pipeline.records.find(
            limit=limit,
            cursor=cursor,
            user=user,
            tool=tool,
            conversation_id=conversation,
            status=status,
            since=start,
            until=end,
        )
        try:
            page = wait(finding)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    if as_json:
        terminal.emit({"turns": [turn.model_dump(mode="json") for turn in page.turns], "cursor": page.cursor})
        return
    for turn in page.turns:
        terminal.say(
            f"{turn.correlation_id}  {turn.started_at.astimezone():%Y-%m-%d %H:%M:%S}  {turn.status}", "bold"
        )
        terminal.say("  " + terminal.short(f"{turn.user_id or '(anonymous)'}: {turn.message}", 78))
    if page.cursor or not page.turns:
        terminal.note(f"More: --cursor {page.cursor}" if page.cursor else "No turn matches.", "dim")


def show(
    correlation_id: TurnId,
    target: options.Pipeline = None,
    store: options.Store = None,
    full: Annotated[bool, Option("--full", help="Add the history, prompts and raw responses.")] = False,
    as_json: options.Json = False,
) -> None:
    """Tell why a turn said what it did.

    Shows its message, route, plan, verdicts, results, reply, tokens and cost.
    """
    events = _events(correlation_id, target, store)
    if as_json:
        terminal.emit([event.model_dump(mode="json") for event in events])
    else:
        story.tell(events, full)


def export(
    correlation_id: TurnId,
    target: options.Pipeline = None,
    store: options.Store = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="By default, standard output.")
    ] = None,
    as_json: Annotated[bool, Option("--json", hidden=True)] = False,
) -> None:
    """Save a turn as JSON that a test can replay."""
    from toolaware.testing import Recording

    recording = Recording.from_audit(_events(correlation_id, target, store))
    if output:
        recording.save(output)
    else:
        terminal.emit(json.loads(recording.to_json()), indent=1)


def prune(
    older_than: Annotated[str, Option(metavar="SPAN", help=f"Such as {_SPANS}.")],
    target: options.Pipeline = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Delete old audits, and expired paused turns."""
    span = _span(older_than)
    if span is None:
        raise ConfigError(f"{older_than!r} is not a span of time. Write it like {_SPANS}.")
    with recorded(target, store) as pipeline:
        count = wait(pipeline.records.prune(span))
    if as_json:
        terminal.emit({"deleted": count})
    else:
        terminal.say(f"Deleted the audit of {count:,} turn{'s' * (count != 1)}.")


def replay(
    turn: Annotated[str, Argument(metavar="ID_OR_FILE", help="A correlation_id, or an exported .json file.")],
    target: options.Pipeline = None,
    store: options.Store = None,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="SPEC", help="Ask this model, not the recording.")
    ] = None,
    prompts: options.Prompts = None,
    as_json: options.Json = False,
) -> int:
    """Run a turn again offline, and show what differs.

    No tool runs. With --pipeline it runs under that pipeline's phases and guards. Exits with 1 if it differs.
    """
    from toolaware import testing

    is_file = turn.lower().endswith(".json") or os.path.isfile(turn)
    code = target if target and not is_mcp_json(target) else None
    # Where the pipeline's own store has the turn, the user's code is still loaded only once.
    source = Path(turn) if is_file else _events(turn, target, store) if store or not code else None
    with opened(code) if source else recorded(code, None) as pipeline:
        source = source or _audit(pipeline, turn)
        outcome = wait(
            testing.replay(source, pipeline=pipeline if code else None, llm=model, prompts=prompts)
        )
    if as_json:
        terminal.emit({"same": outcome.same, **outcome.model_dump(mode="json")})
    else:
        terminal.say(str(outcome))
    return 0 if outcome.same else NO


def _events(correlation_id: str, target: str | None, store: str | None) -> list[AuditEvent]:
    with recorded(target, store) as pipeline:
        return _audit(pipeline, correlation_id)


def _audit(pipeline: ToolAwarePipeline, correlation_id: str) -> list[AuditEvent]:
    if not (events := wait(pipeline.audit(correlation_id.strip()))):
        raise UnknownTurn(
            f"This store has no turn {correlation_id!r}. `toolaware audit list` shows those it has."
        )
    return events


def _span(text: str) -> timedelta | None:
    """There is no `m`, which could be minutes or months. A span reaches back no further than 1970."""
    found = re.fullmatch(rf"(\d{{1,7}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", text.strip().lower())
    longest = datetime.now(UTC) - datetime.fromtimestamp(0, UTC)
    return min(timedelta(**{_UNITS[found[2]]: float(found[1])}), longest) if found else None


def _moment(text: str | None) -> datetime | None:
    """A time with no zone is local, as those that are printed are."""
    if text is None:
        return None
    if (span := _span(text)) is not None:
        return datetime.now(UTC) - span
    try:
        return datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{text!r} is not a time. Write it like 2027-01-04, 2027-01-04T09:30, {_SPANS}."
        ) from None
