"""`chat` and `demo`: turns streamed to the terminal, with approvals asked there."""

import os
import sys
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import date
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolaware import (
    AuditEvent,
    ConfigError,
    Event,
    Message,
    Settings,
    StoreUnavailable,
    ToolAwarePipeline,
    TurnResult,
    UnknownTurn,
    User,
)
from toolaware.cli import options, story, terminal
from toolaware.cli.answering import answer_pause
from toolaware.cli.loading import opened
from toolaware.cli.running import NO, wait
from toolaware.dto import PendingStep
from toolaware.errors import needs_extra
from toolaware.guards import PermissionGate
from toolaware.tools import MCPServer

QUESTION = "What's on my calendar next week?"
_UNANSWERED = ("failed", "blocked")


def chat(
    target: options.Pipeline = None,
    store: options.Store = None,
    model: options.Model = None,
    prompts: options.Prompts = None,
    user: options.UserId = None,
    roles: options.Roles = None,
    agent: options.AgentId = None,
    locale: Annotated[
        str | None,
        Option(metavar="TAG", help="The user's language, such as de or pt-BR.", show_default=False),
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Chat in the terminal, one message a line.

    /why tells how the last reply came about. Ctrl-C cancels a turn, and Ctrl-D leaves.

    A yes approves a step, and anything else declines it. /edit shows its arguments, /edit NAME=VALUE changes
    one, and /always approves the tool for this chat, unless it is under confirm. From a pipe, the next line is
    the answer.

    For a sign-in, pass --user, open the link, and paste the address that your browser ended at. Without a
    secret key, a paused turn does not survive a restart.
    """
    code = 0
    with opened(target, store=store, llm=model, prompts=prompts, thinks=True) as pipeline:
        talk = _Conversation(pipeline, User(user or "", roles or (), timezone=_zone(), locale=locale), agent)
        if terminal.interactive():
            terminal.say(talk.words.say("terminal.help"), "dim")
            if "store" not in pipeline.keywords:
                terminal.say("Turns are forgotten when you leave; --store turns.db keeps them.", "dim")
        while (message := terminal.ask("\n> ")) is not None:
            for outcome in talk.catch_up():
                if as_json:
                    terminal.emit(outcome.public())
            if message == "/why":
                story.tell(talk.audit())
            elif message and (turn := talk.turn(message)):
                code = NO if turn.status in _UNANSWERED else code
                if as_json:
                    terminal.emit(turn.public())
    return code


def demo(
    question: Annotated[str, Argument(help=f"By default: {QUESTION}", show_default=False)] = "",
    ics: Annotated[
        str, Option(metavar="FILE", help="Your own calendar, which is never changed.", show_default=False)
    ] = "",
    store: options.Store = None,
    model: options.Model = None,
) -> int:
    """Ask a real model about a sample calendar.

    A real MCP server reads the calendar. The model is TOOL_AWARE_MODEL, or else the local one (3.4 GB).
    """
    with needs_extra("demo", "The demo"):
        from toolaware.demo.calendar_file import sample_calendar
    question, zone, model = question or QUESTION, _zone(), model or Settings().model or "local"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(os.path.expanduser(ics)) if ics else Path(folder, "sample.ics")
        if not ics:
            file.write_bytes(sample_calendar(date.today()))
        command = [
            sys.executable,
            "-m",
            "toolaware.demo.calendar_server",
            "--timezone",
            zone,
            "--",
            str(file),
        ]
        calendar = MCPServer("calendar", command=command, read_only=["list*"], connect_timeout=60)
        if not wait(calendar.list_tools()):
            raise ConfigError(f"The calendar server did not start. {calendar.error}")
        gate = PermissionGate(allow=["calendar.*"], cross_check=True)
        with opened(
            None, store=store, llm=model, tools=[calendar], permissions=gate, thinks=True
        ) as pipeline:
            terminal.say(f"Model: {model}\n\n> {question}\n")
            turn = _Conversation(pipeline, User("demo", timezone=zone), phases=True).turn(question)
    return NO if turn is None or turn.status in _UNANSWERED else 0


def _zone() -> str:
    """This machine's time zone, so that "tomorrow" means what it does to the person typing."""
    from tzlocal import get_localzone_name

    try:
        return User("", timezone=get_localzone_name()).timezone or "UTC"
    except (LookupError, ValueError, ConfigError):
        terminal.note("warning: this machine's time zone has no known name, so UTC is used. Set TZ.")
        return "UTC"


def _asked(pending: list[PendingStep]) -> list[tuple[str, str | None]]:
    return [(step.id, step.by) for step in pending]


async def _retold(turn: TurnResult) -> AsyncGenerator[Event]:
    yield Event(type="text", correlation_id=turn.correlation_id, delta=turn.public()["reply"])
    yield Event(type="done", correlation_id=turn.correlation_id, result=turn)


class _Conversation:
    def __init__(
        self, pipeline: ToolAwarePipeline, user: User, agent: str | None = None, phases: bool = False
    ) -> None:
        self._pipeline, self._user, self._agent, self._phases = pipeline, user, agent, phases
        self.words = pipeline.notices.words(user.locale)
        self._history: list[Message] = []
        self._id = ""
        self._waiting: dict[str, list[PendingStep]] = {}  # for a role, by turn

    def audit(self) -> list[AuditEvent]:
        return wait(self._pipeline.audit(self._id))

    def turn(self, message: str) -> TurnResult | None:
        """One turn, until it ends or waits for a role; `None` if a person at a terminal cancelled it."""
        return self._follow(
            self._pipeline.stream(message, user=self._user, agent=self._agent, history=self._history)
        )

    def catch_up(self) -> list[TurnResult]:
        """Show what has become of the turns that waited for a role."""
        outcomes = []
        for name, pending in list(self._waiting.items()):
            try:
                now = wait(self._pipeline.poll(name, user=self._user))
            except UnknownTurn:  # it has expired
                del self._waiting[name]
                continue
            except StoreUnavailable:
                continue
            if now.status != "pending" and _asked(now.pending) != _asked(pending):
                del self._waiting[name]
                outcomes.append(self._follow(_retold(now)))
        return list(filter(None, outcomes))

    def _follow(self, events: AsyncGenerator[Event]) -> TurnResult | None:
        pipeline, user, turn, self._id = self._pipeline, self._user, None, ""
        try:
            turn = wait(self._show(events))
            said = turn.messages[:-1]
            while turn.pending and not turn.pending[0].by:
                answer = answer_pause(self.words, turn, self._finish_sign_in)
                turn = wait(self._show(pipeline.resume_stream(self._id, user=user, **answer)))
                if turn.error and turn.error.code in ("invalid_edit", "invalid_answer"):
                    terminal.say(turn.public()["error"]["message"], "red")
        except KeyboardInterrupt:
            if turn:  # it may be paused, and so outlive its stream
                wait(pipeline.cancel(self._id, user=user))
            terminal.say(f"\n{self.words.say('terminal.cancelled')}\ncorrelation_id: {self._id}", "dim")
            if terminal.interactive() and not self._phases:
                return None
            raise
        self._history += [*said, *turn.messages[-1:]]
        if turn.pending:
            self._waiting[turn.correlation_id] = turn.pending
        terminal.say(f"\nstatus: {turn.status}, {story.usage(turn.usage.model_dump())}", "dim")
        terminal.say(f"correlation_id: {turn.correlation_id}", "dim")
        for event in self.audit() if turn.error else ():
            if event.kind == "fault" and event.data.get("error"):
                terminal.say(f"fault: {event.data['error']}", "red")
        return turn

    def _finish_sign_in(self, callback_url: str) -> str:
        return wait(self._pipeline.finish_sign_in(callback_url, user=self._user, resume=False)).state

    async def _show(self, events: AsyncGenerator[Event]) -> TurnResult:
        phase, has_replied = None, False
        async with aclosing(events):
            async for event in events:
                self._id, step = event.correlation_id, f"  {event.tool_id}"
                match event.type:
                    case "phase_started":
                        # Once a loop has answered, the last phases have nothing left to do.
                        phase = event.phase
                        has_replied = has_replied and phase in ("summarizer", "composer")
                        if self._phases and not has_replied:
                            terminal.say(f"[{phase}]", "dim")
                    case "phase_finished" if self._phases and phase != "composer" and not has_replied:
                        terminal.say(f"  {(event.elapsed_ms or 0) / 1000:.1f} s", "dim")
                    case "tool_started":
                        terminal.say(
                            f"{step} {terminal.short(terminal.exact(event.public()['args']), 200)}", "cyan"
                        )
                    case "tool_progress" if event.message:
                        terminal.say(f"{step}: {terminal.short(event.public()['message'], 200)}", "dim")
                    case "tool_finished" if event.step and event.step.error:
                        terminal.say(f"{step}: {terminal.short(event.public()['step']['error'], 200)}", "red")
                    case "text":
                        has_replied = True
                        terminal.write(event.delta or "")
        assert event.result, "a stream ends with its result"
        return event.result
