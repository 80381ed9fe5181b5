"""All text that reaches the user, from any phase or from code, and the `TurnResult` that carries it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from pydantic import BaseModel

from toolaware._support import threads
from toolaware._support.json_values import cut, is_small
from toolaware.dto import (
    Citation,
    ExecutionTrace,
    Message,
    PendingStep,
    PhaseUsage,
    Reasoning,
    Status,
    ToolPlan,
    TurnError,
    TurnResult,
    Usage,
)
from toolaware.dto.base import valid_text
from toolaware.errors import NEVER_HIDDEN, code_of
from toolaware.guards.links.address import may_hold_address
from toolaware.notices.catalogue import Words
from toolaware.settings import Settings
from toolaware.turn import extras, notes, provenance, transcript
from toolaware.turn.effects import Effects, TextGuard
from toolaware.turn.journal import Journal, Step
from toolaware.turn.privacy import Privacy
from toolaware.turn.recorder import Recorder
from toolaware.turn.request_text import approval_request, block, user_requests

MAX_VERBATIM_CHARS = 100_000


class Reply:
    """Each piece is checked, kept, and sent as a `text` event."""

    def __init__(
        self,
        settings: Settings,
        words: Words,
        journal: Journal,
        recorder: Recorder,
        privacy: Privacy,
        effects: Effects,
    ) -> None:
        self._settings, self._journal, self._recorder = settings, journal, recorder
        self._privacy, self._effects = privacy, effects
        self._words = words
        self._guard: TextGuard | None = None
        self._pieces = [journal.reply] if journal.reply else []
        self._held = self._unfinished = self._last_word = ""
        self._seen: tuple[tuple[int, int], set[str]] | None = None  # and how much was known when they were
        self._gap = bool(self._pieces)
        self._taken = len(journal.reply)  # how much of it the transcript has
        self.reasoned: tuple[str, Reasoning | None] = "", None  # the last streamed answer, and its reasoning
        self.output: BaseModel | None = None
        self.on_text: Callable[[], None] | None = None  # called once, when a model next writes to the user

    async def stream(self, text: str) -> None:
        """`write`. At the first address, those that were seen are looked for off the event loop if they may be many."""
        words = self._last_word + text
        self._last_word = words[-100:].rpartition(" ")[2]
        if may_hold_address(words) and not self._has_seen():
            journal = self._journal
            read = [
                journal.inputs.message,
                journal.inputs.history,
                journal.documents,
                [s.result for s in journal.steps],
            ]
            await threads.work_if(not is_small(read), self._seen_links)
        self.write(text)

    def write(self, text: str) -> None:
        """Add text that a model or a tool wrote. Only links that were seen survive."""
        if self.on_text:
            tell, self.on_text = self.on_text, None
            tell()
        self._guard = self._guard or self._effects.link_guard(self._seen_links, bool(self._pieces))
        # The mark in a handle would only puzzle a reader, so one is never passed on in pieces.
        text, vault = self._unfinished + valid_text(text), self._privacy.vault
        ready = len(text) - (vault.unfinished(text) if vault.handles else 0)
        self._unfinished = text[ready:]
        self._send(self._guard.feed(vault.handles.unmark(text[:ready])))

    def append(self, paragraph: str) -> None:
        """Add a paragraph that code wrote. Nothing that a model left open can hide or change it."""
        self.end_paragraph()
        self._send(valid_text(paragraph))
        self.end_paragraph()

    def end_paragraph(self) -> str:
        """Send all that is held back, and return the reply so far."""
        if self._guard:
            rest, self._unfinished = self._privacy.vault.handles.unmark(self._unfinished), ""
            self._send(self._guard.feed(rest) + self._guard.finish())
        if self._held:
            self._send("", last=True)
        self._guard, self._gap = None, bool(self._pieces)
        self._journal.wrote_reply("".join(self._pieces))
        return self._journal.reply

    def take_spoken(self) -> str:
        """What the user has been sent since this was last asked."""
        text = self.end_paragraph()
        spoken, self._taken = text[self._taken :].strip(), len(text)
        return spoken

    def degrade(self, code: str, error: BaseException | None = None, notice: str | None = None) -> None:
        """Have the reply end with a notice, by default the one for `code`. The cause goes to the audit."""
        notice = notice or self._words.say(f"fault.{code}")
        self._recorder.fault(code, error, notice=notice)
        self._journal.degrade(code, notice)

    @contextmanager
    def degrading(self, code: str) -> Iterator[None]:
        """If the block fails, the turn goes on without it."""
        try:
            yield
        except NEVER_HIDDEN:
            raise
        except Exception as error:
            self.degrade(code, error)

    def fall_back(self, phase: str, error: Exception) -> None:
        """Degrade the turn because a phase failed, unless the error is one that must be seen."""
        if isinstance(error, NEVER_HIDDEN):
            raise error
        code = code_of(error, otherwise=f"{phase}_failed")
        keys = [phase, "cost"] if code == "budget_exceeded" else [phase]
        self.degrade(code, error, " ".join(self._words.say(f"fallback.{key}") for key in keys))

    def conclude(self, status: Status | None, error: TurnError | None) -> TurnResult:
        """Have code finish the reply, and build the result. With no `status`, the journal decides it."""
        journal, correlation_id = self._journal, self._recorder.correlation_id
        problems = notes.problems(self._words, journal)
        needs = journal.plans[-1].inputs_needed if journal.plans else []
        status = status or ("needs_input" if needs else "degraded" if problems else "completed")
        pending = list(map(self._pending, journal.awaiting))
        spoken = [self.take_spoken(), self._finish(status, error, pending)]
        reply, usage = self.end_paragraph(), PhaseUsage.total(list(journal.usage.values()))
        results = [self._privacy.for_history(step.outcome(fields=True)) for step in journal.steps]
        said = journal.inputs.message if journal.stretch == 0 else journal.said
        sent = journal.inputs.attachments if journal.stretch == 0 else []
        messages = [Message("user", said or "", attachments=sent)] if said or sent else []
        returned = [each for step in journal.steps for each in step.attachments]
        items = self._privacy.kept(transcript.of_reply(journal, reply, spoken))
        if (sources := provenance.of_reply(journal)) and items[-1].kind != "result":
            items[-1] = items[-1].but(sources=tuple(sources))
        if error and error.code == "model_refused":
            items.append(transcript.REFUSED)
        messages.append(Message("assistant", reply, bool(sources), results, returned, items))
        return TurnResult(
            correlation_id=correlation_id,
            conversation_id=journal.inputs.conversation_id,
            status=status,
            reply=reply,
            context=journal.context,
            decision=journal.decision,
            plan=ToolPlan(
                plan_steps=[self._privacy.unmarked(step.plan, "args") for step in journal.steps],
                inputs_needed=needs,
                replan=bool(journal.plans) and journal.plans[-1].replan,
            ),
            trace=ExecutionTrace(
                correlation_id=correlation_id,
                steps=[self._privacy.unmarked(step.outcome(secrets=True), "args") for step in journal.steps],
                total_elapsed_ms=journal.runner_ms,
            ),
            summary=journal.summary,
            usage=Usage(**vars(usage), phases=journal.usage),
            error=error or next(iter(problems), None),
            pending=pending,
            # A refused message must not reach a model by way of the next turn's history.
            messages=[] if status == "blocked" else messages,
            extras=extras.for_result(journal.extras),
            screens=journal.screens,
            output=self.output,
            output_source=journal.output,
            output_type=journal.inputs.output.name if journal.inputs.output else None,
            citations=[
                *(Citation(**dict(document)) for document in journal.documents if journal.composed),
                *(citation for step in journal.steps for citation in step.outcome(fields=True).citations),
            ],
        ).filtered_by(self._privacy.secret_filter)

    def not_saved(self, result: TurnResult) -> TurnResult:
        """`result`, saying that its conversation lacks it."""
        error = TurnError(
            code="conversation_not_saved", message=self._words.say("fault.conversation_not_saved")
        )
        self._recorder.record("fault", code=error.code)
        self.append(notes.note(self._words, [error]))
        reply, (*said, answer) = self.end_paragraph(), result.messages
        changes = {
            "status": "degraded" if result.status == "completed" else result.status,
            "error": result.error or error,
            "reply": reply,
            "messages": [*said, answer.model_copy(update={"content": reply})],
        }
        return result.model_copy(update=changes)

    def _finish(self, status: Status, error: TurnError | None, pending: list[PendingStep]) -> str:
        """Append code's paragraphs. Returns the questions among them, which the model is taken to have asked."""
        journal, settings = self._journal, self._settings
        for step in journal.steps if journal.composed else ():
            if step.verbatim and step.succeeded:
                value = step.outcome().result
                self.end_paragraph()
                self.write(
                    cut(
                        value
                        if isinstance(value, str)
                        else block(json.dumps(value, ensure_ascii=False, indent=2), "json"),
                        MAX_VERBATIM_CHARS,
                    )
                )
        if error:
            self.append(error.message)
        self.take_spoken()
        if status == "needs_input":
            for question in dict.fromkeys(need.question for need in journal.plans[-1].inputs_needed):
                if question not in self.end_paragraph():
                    self.write(question)
        asked = self.take_spoken()
        written = [
            step for step in journal.steps if step.wrote and step.succeeded and not step.was_turned_down
        ]
        problems = notes.problems(self._words, journal, only_steps=error is not None)
        at_a_limit = any(problem.code in ("step_limit", "round_limit") for problem in problems)
        if written and (at_a_limit or not journal.composed):
            self.append(self._words.say("line.done", tools=notes.tools(self._words, written, counted=True)))
        if problems:
            self.append(notes.note(self._words, problems))
        if pending and journal.asks_again:
            self.append(self._words.say("approval.again"))
        if journal.requests:
            self.append(user_requests(self._words, list(map(self._without_secrets, pending))))
        elif pending:
            self.append(
                approval_request(
                    self._words, journal, [self._privacy.stripped(step, "args") for step in pending]
                )
            )
        if settings.tools_footer and (used := [step for step in journal.steps if step.succeeded]):
            self.append(self._words.say("line.used", tools=notes.tools(self._words, used)))
        if (base := settings.trace_url) and status != "blocked":
            template = base if "{correlation_id}" in base else f"{base.rstrip('/')}/{{correlation_id}}"
            name = quote(self._recorder.correlation_id, safe="")
            self.append(f"[{self._words.say('line.trace')}]({template.replace('{correlation_id}', name)})")
        return asked

    def _pending(self, step: Step) -> PendingStep:
        args, hidden = self._privacy.vault.handles.unmark(step.args or {}), self._effects.secret_args(step)
        return PendingStep(
            id=step.id,
            tool_id=step.plan.tool_id,
            args=args,
            reason=step.reason,
            secret_args=hidden,
            title=step.title,
            preview=step.preview,
            request=step.asked.request if step.asked else None,
            sources=step.sources,
            by=step.by,
        )

    def _without_secrets(self, step: PendingStep) -> PendingStep:
        request = step.request and self._privacy.stripped(step.request, "message", "form", "url")
        return step.model_copy(update={"request": request})

    def _seen_links(self) -> set[str]:
        if not (self._seen and self._has_seen()):
            self._seen = self._known(), provenance.seen_addresses(self._journal, self._effects.addresses)
        return self._seen[1]

    def _has_seen(self) -> bool:
        return self._seen is not None and self._seen[0] == self._known()

    def _known(self) -> tuple[int, int]:
        journal = self._journal
        return sum(step.state == "done" for step in journal.steps), len(journal.documents) + len(
            journal.findings
        )

    def _send(self, text: str, last: bool = False) -> None:
        # A known secret is never split between events, so that `event.public()` can remove it.
        text = self._held + text
        ready = len(text) - (
            self._privacy.vault.unfinished(text) if self._recorder.streams and not last else 0
        )
        text, self._held = text[:ready], text[ready:]
        if text and self._gap:
            text, self._gap = f"\n\n{text}", False
        if text:
            self._pieces.append(text)
            self._recorder.emit("text", delta=text)
