"""All that a turn stores, as versioned JSON. Only its own methods change it: they are the legal moves.

Resuming and recovery run the turn from the top, and read here what is already done.
"""

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from toolaware._support.json_values import normalise
from toolaware.dto import (
    Agent,
    Attachment,
    AuditEvent,
    ContextBundle,
    Document,
    ErrorCode,
    Item,
    Lookup,
    Message,
    OutcomeSummary,
    PhaseUsage,
    PlanStep,
    RouterDecision,
    ScreenVerdict,
    Source,
    ToolPlan,
    ToolResult,
    TurnError,
    User,
    UserAnswer,
    UserRequest,
)
from toolaware.dto.base import Model, copied
from toolaware.tools.asking import Asked
from toolaware.trust.fields import concealed
from toolaware.turn import extras
from toolaware.upgrades import JOURNAL_VERSION

# The sources of untrusted text that are no tool.
HISTORY, ATTACHMENT, DOCUMENT, DESCRIPTION = "history", "attachment", "document", "description"
UNKNOWN = "unknown"  # of a transcript that the host passed in, and that no digest confirms
WAITS_FOR_A_ROLE = "It waits for approval by somebody else, not by the user. Its outcome will follow."
SUMMARY_LEAD = "Earlier in this conversation: "


def stands_for_others(message: Message) -> bool:
    """Whether it is a summary, or the note of a cut."""
    return message.role == "system" and message.content.startswith((SUMMARY_LEAD, "[cut: "))


def is_instruction(message: Message) -> bool:
    return message.role == "system" and not (message.untrusted or stands_for_others(message))


class Entry(Model):
    __setattr__ = object.__setattr__  # nothing is validated on assignment


class Recalled(Entry):
    """What a stored conversation adds to a turn's inputs."""

    seqs: list[int] = []  # for each message of the history, the last stored message that it covers
    results: list[ToolResult] = []  # what `{{prev.s1}}` reaches
    lookalikes: list[str] = []  # texts in these results that have the shape of a placeholder, and are none


class OutputType(Entry):
    """The class that the answer is to have."""

    name: str
    json_schema: dict[str, Any]


class Inputs(Entry):
    """`model` is the name of the model that overrides the pipeline's, so `agent.llm` is not kept."""

    message: str
    user: User
    now: datetime
    agent: Agent | None = None
    model: str | None = None
    history: list[Message] = []
    metadata: dict[str, Any] = {}
    conversation_id: str | None = None
    recalled: Recalled = Field(default_factory=Recalled)
    lookalikes: list[str] = []  # texts in these that have the shape of a placeholder, and are none
    calls_known: bool = False  # whether each reply of the history comes with all its writes
    turns: dict[int, str] = {}  # by its place in the history, the turn that made a reply, if that is known
    remembered: list[str] = []  # the tools that the user is no longer asked about in this conversation
    attachments: list[Attachment] = []
    output: OutputType | None = None

    @property
    def today(self) -> str:
        return f"{self.now:%A %Y-%m-%d, %H:%M} ({self.user.timezone or 'UTC'})"

    @property
    def open_steps(self) -> list[PlanStep]:
        """The calls of the last reply that did not run, such as those that waited for this message."""
        results = self.history[-1].results if self.history else ()
        return [PlanStep(tool_id=r.tool_id, args=r.args) for r in results if r.error_code == "not_run"]

    @property
    def instructions(self) -> str:
        """The agent's, and the system messages of the host's own history."""
        given = [
            message.content
            for message in self.history
            if message.role == "system" and is_instruction(message)
        ]
        return "\n\n".join(
            filter(None, dict.fromkeys([self.agent.instructions if self.agent else "", *given]))
        )


class Wait(NamedTuple):
    """Why a step waits, and what the user is shown of it."""

    cause: str
    reason: str
    secrets_from: list[str]
    preview: str | None
    labels: dict[str, str]
    sources: list[Source]
    hosts_reason: str
    by: str | None


class Approver(NamedTuple):
    """A second person, and the role in which they answer."""

    id: str
    role: str


class Answer(NamedTuple):
    """What the user says to a pause. `said` is their message, if they typed it.

    `answers` has the values for each request by its id, or `None` to decline it. A typed one names the `stretch`
    that asked. With `instead`, it approves and declines nothing: the request is shown `again`, or it lapses
    because the user said `neither` yes nor no, or because a newer one has `replaced` it.
    """

    approve: Collection[str] = ()
    edit: Mapping[str, Mapping[str, Any]] = {}
    remember: Collection[str] = ()
    said: str | None = None
    answers: Mapping[str, Mapping[str, Any] | None] = {}
    stretch: int | None = None
    instead: Literal["", "again", "neither", "replaced"] = ""
    approver: Approver | None = None


class Step(Entry):
    """`exposure` and `taint` name the sources of the untrusted text that its planner saw and its output holds."""

    plan: PlanStep
    round: int
    exposure: list[str] = []
    state: Literal["planned", "awaiting", "running", "done"] = "planned"
    args: dict[str, Any] | None = None  # filled in; once it has paused, these and no others may run
    title: str | None = None
    cause: str = ""
    reason: str = ""
    preview: str | None = None
    labels: dict[str, str] = {}
    sources: list[Source] = []
    hosts_reason: str = ""  # why `check` asks or refuses, for the user to read
    cross_checked: bool = False  # it runs unasked because the second planner made it too
    secrets_from: list[str] = []  # the tools whose secrets it sends, where that needs approval
    approved: bool = False
    takes_a_field: bool = False
    by: str | None = None  # the role that it waits for, or last did
    cleared_by: str | None = None  # the role whose holder approved it
    edited: list[str] = []  # the arguments that the user changed
    wrote: bool = False
    idempotent: bool = False
    taint: list[str] = []
    result: ToolResult | None = None
    stripped: ToolResult | None = None  # the result less its secrets, if it had any
    concealed: ToolResult | None = None  # that, with handles for its untrusted fields, if it has any
    verbatim: bool = False
    is_write: bool = False
    mendable: bool = False  # it failed in a way that another call could mend
    asked: Asked | None = None  # what its tool last needed from the user
    answer: UserAnswer | None = None
    requests: list[str] = []  # the ids of all that it has asked
    attachments: list[Attachment] = []  # those that its tool returned

    @property
    def id(self) -> str:
        return self.plan.id

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.success

    @property
    def is_settled(self) -> bool:
        """Whether a person has approved these arguments, which are then never filled in again."""
        return self.approved or self.cleared_by is not None

    @property
    def was_turned_down(self) -> bool:
        """Whether the user declined what its tool asked for."""
        return self.answer is not None and not self.answer.accepted

    @property
    def ids(self) -> dict[str, Any]:
        """How events name it."""
        return {"step_id": self.plan.id, "tool_id": self.plan.tool_id}

    @property
    def error_code(self) -> ErrorCode | None:
        return self.result.error_code if self.result else None

    def outcome(self, *, fields: bool = False, secrets: bool = False) -> ToolResult:
        """The result, or why there is none yet: as a model may see it, with its untrusted `fields`, or with all."""
        if self.result is not None and secrets:
            return self.result
        if self.result is not None:
            return (None if fields else self.concealed) or self.stripped or self.result
        awaiting = self.state == "awaiting"
        waits = (
            "It waits for the user."
            if self.asked
            else WAITS_FOR_A_ROLE
            if self.by
            else "It waits for approval."
        )
        return ToolResult(
            step_id=self.id,
            tool_id=self.plan.tool_id,
            args=self.plan.args if self.args is None else self.args,
            error=waits if awaiting else "It has not run.",
            error_code="awaiting_approval" if awaiting else "not_run",
        )


class Finding(Entry):
    """What a look-up gave. `taint` names the sources of untrusted text that it adds to the turn's."""

    lookup: Lookup
    text: str
    tools: list[str] = []
    taint: list[str] = []


class Proposal(Entry):
    """A model's calls, as a plan and as it wrote them. If it `loops`, it is asked again after them.

    They are `given_up` if they were turned back and the model then made none: they are reported, and never run.
    """

    plan: ToolPlan
    items: list[Item] = []
    loops: bool
    given_up: bool = False


class Journal(Entry):
    version: int = JOURNAL_VERSION
    inputs: Inputs
    admitted: bool = False
    memoryless: bool = False  # the conversation could not be read, so its owner is yet to be checked
    screens: list[ScreenVerdict] = []

    context: ContextBundle | None = None
    decision: RouterDecision | None = None
    draft: ToolPlan | str | None = None
    transcript: list[Item] = []  # what this turn adds after the user's words
    proposal: Proposal | None = None  # for the next round
    loops: bool = False  # whether the last round's planner is asked again, whatever its plan says
    replied: bool = False  # a planner has written the reply
    documents: list[Document] = []
    plans: list[ToolPlan] = []
    steps: list[Step] = []
    findings: list[Finding] = []
    changed_tools: list[str] = []  # those whose descriptions are not as they were first listed
    cross_checks: dict[int, list[PlanStep]] = {}  # by round, the second planner's calls
    runner_ms: float = 0.0
    summary: OutcomeSummary | None = None
    composed: bool = False
    output: Any = None  # the JSON of the typed answer

    stretch: int = 0  # how many times the turn was resumed
    recoveries: int = 0  # how many workers died while they ran it
    said: str | None = None  # the user's message that began this stretch
    question: list[str] = []  # the steps that the user was last asked about
    asks_again: bool = False
    is_unwatched: bool = False  # somebody else began this stretch, so its user may not have seen its reply
    output_lookalikes: list[str] = []  # as those of the inputs
    reply: str = ""
    faults: list[TurnError] = []
    usage: dict[str, PhaseUsage] = {}
    extras: dict[str, Any] = {}
    extra_classes: dict[str, str] = {}  # of the stored extras that were models
    elapsed_ms: float = 0.0
    audit_seq: int = 0
    unaudited: list[AuditEvent] = []  # redacted, and maybe not in the audit yet
    vault: dict[str, Any] | None = None

    def step(self, step_id: str) -> Step | None:
        for step in self.steps:
            if step.plan.id == step_id:
                return step
        return None

    def before(self, step: Step) -> list[Step]:
        """The steps that were planned before this one, in any round."""
        return self.steps[: [other.plan.id for other in self.steps].index(step.plan.id)]

    @property
    def awaiting(self) -> list[Step]:
        return [step for step in self.steps if step.state == "awaiting"]

    @property
    def role(self) -> str | None:
        """The role that the turn waits for. `None` if it waits for its user, or for nobody."""
        return next((step.by for step in self.awaiting), None)

    @property
    def requests(self) -> dict[str, UserRequest]:
        """What tools wait for from the user, by id."""
        return {step.asked.request.id: step.asked.request for step in self.awaiting if step.asked}

    def has_new_tools(self, number: int) -> bool:
        """Whether a step of this round only stood in for tools that the user now has."""
        return any(s.round == number and s.asked and s.asked.stands_in and s.succeeded for s in self.steps)

    @property
    def exposure(self) -> list[str]:
        """The sources of all untrusted text that a planner could have read by now."""
        sources = {source for step in self.steps for source in step.taint}
        sources |= {source for item in self.transcript for source in item.sources}
        if any(message.untrusted or message.attachments for message in self.inputs.history):
            sources.add(HISTORY)
        if self.inputs.attachments:
            sources.add(ATTACHMENT)
        if self.changed_tools:
            sources.add(DESCRIPTION)
        return sorted(sources)

    @property
    def any_tool_ran(self) -> bool:
        return any(step.succeeded or step.wrote or step.outcome().attempts for step in self.steps)

    @property
    def lookalikes(self) -> list[str]:
        return [*self.inputs.lookalikes, *self.output_lookalikes]

    @property
    def attachments(self) -> list[Attachment]:
        """All that the turn holds."""
        holders: list[Message | Inputs | Step] = [*self.inputs.history, self.inputs, *self.steps]
        return [each for holder in holders for each in holder.attachments]

    @property
    def open_calls(self) -> list[Item]:
        """The calls of the last round, while they have no results."""
        calls: list[Item] = []
        for item in reversed(self.transcript):
            if item.kind != "call":
                break
            calls.append(item)
        return calls[::-1]

    @property
    def held(self) -> list[Any]:
        """The parts that can be large."""
        inputs, steps = self.inputs, [[step.args, step.result, step.attachments] for step in self.steps]
        return [
            inputs.message,
            inputs.history,
            inputs.attachments,
            inputs.recalled.results,
            self.documents,
            self.transcript,
            steps,
        ]

    def snapshot(self, vault: dict[str, Any] | None) -> "Journal":
        """What is to be stored now. Later moves leave it as it is, so a thread can write it out."""
        return self.model_copy(
            update={
                **{name: copy(value) for name, value in vars(self).items() if type(value) in (list, dict)},
                "inputs": self.inputs.model_copy(),
                "steps": [step.model_copy() for step in self.steps],
                "vault": vault,
                "extras": normalise(self.extras)[0],
                "extra_classes": extras.classes(self.extras),
            }
        )

    # The moves of the turn as a whole.

    def screened(self, verdict: ScreenVerdict) -> None:
        self.screens.append(verdict)

    def admit(self) -> None:
        self.admitted = True

    def degrade(self, code: str, notice: str) -> None:
        if all(known.message != notice for known in self.faults):
            self.faults.append(TurnError(code=code, message=notice))

    def count(self, phase: str, call: PhaseUsage) -> None:
        self.usage[phase] = PhaseUsage.total([self.usage[phase], call]) if phase in self.usage else call

    def saw_changed(self, tools: Iterable[str]) -> None:
        self.changed_tools = list(dict.fromkeys([*self.changed_tools, *tools]))

    def assembled(self, context: ContextBundle) -> None:
        self.context = context

    def decided(self, decision: RouterDecision) -> None:
        self.decision = decision

    def drafted(self, draft: ToolPlan | str | None) -> None:
        self.draft = draft

    def add(self, items: Iterable[Item]) -> None:
        """Add what is no round of calls: a note, an answer that was turned back, or the reply."""
        sources = tuple(self.exposure)
        self.transcript += (item.but(sources=sources) if sources else item for item in items)

    def propose(self, proposal: Proposal | None) -> None:
        self.proposal = proposal

    def reply_with(self, items: Iterable[Item]) -> None:
        """A planner's answer was the reply, and the user has it."""
        self.add(items)
        self.replied = True

    def retrieved(self, documents: list[Document]) -> None:
        self.documents = documents

    def accept(
        self, plan: ToolPlan, items: list[Item], writes: Collection[str], titles: Mapping[str, str | None]
    ) -> None:
        """Begin a round. Its steps are the only ones that can run."""
        number, exposure = len(self.plans), self.exposure
        proposal, self.proposal = self.proposal, None
        self.loops = bool(proposal and proposal.loops)
        if proposal and plan.plan_steps and not proposal.items:  # the model is done, and code added these
            self.loops = False
        self.add(items)
        self.steps += [
            Step(
                plan=copied(s),
                round=number,
                exposure=exposure,
                is_write=s.id in writes,
                title=titles.get(s.id),
            )
            for s in plan.plan_steps
        ]
        self.plans.append(plan)

    def take_history(self, history: list[Message], writes: Iterable[ToolResult]) -> None:
        """Stand in for another library's loop, which has read this history and made these writes in this turn."""
        self.inputs = self.inputs.model_copy(update={"history": history})
        for result in writes:
            plan = PlanStep(id=result.step_id, tool_id=result.tool_id, args=result.args)
            step = self.take_call(plan, result.args, is_write=True)
            step.state, step.wrote, step.mendable = "done", True, not result.success
            step.result = result.model_copy(update={"result": None})  # the history has it

    def take_call(self, plan: PlanStep, args: dict[str, Any], *, is_write: bool) -> Step:
        """One of that loop's calls, as a round of its own. Its id may be blank, or that of another."""
        if not plan.id or self.step(plan.id):
            plan = plan.model_copy(update={"id": f"{plan.id}#{len(self.steps) + 1}"})
        self.accept(ToolPlan(plan_steps=[plan]), [], [plan.id] if is_write else [], {})
        self.fill(self.steps[-1], args)
        return self.steps[-1]

    def restore_result(self, place: int, whole: ToolResult) -> None:
        """Put a whole result in the place of the line that this message of the history had for it."""
        history = list(self.inputs.history)
        results = [whole if old.step_id == whole.step_id else old for old in history[place].results]
        history[place] = history[place].model_copy(update={"results": results})
        self.inputs = self.inputs.model_copy(update={"history": history})

    def end_round(self, results: list[Item], findings: list[Finding]) -> None:
        self.transcript += results
        self.findings += findings

    def cross_checked(self, number: int, calls: list[PlanStep]) -> None:
        self.cross_checks[number] = calls

    def ran(self, elapsed_ms: float) -> None:
        self.runner_ms += elapsed_ms

    def summarized(self, summary: OutcomeSummary) -> None:
        self.summary = summary

    def compose(self, output: Any = None) -> None:
        self.composed, self.output = True, output

    def wrote_reply(self, reply: str) -> None:
        self.reply = reply

    def stop(self, elapsed_ms: float) -> None:
        """The user has the reply so far. If the turn goes on, it is with a new one."""
        self.elapsed_ms, self.reply = self.elapsed_ms + elapsed_ms, ""

    def to_audit(self, events: Iterable[AuditEvent]) -> None:
        """Keep these events until `audited`, so that no crash leaves the audit behind the journal."""
        self.unaudited += events
        self.audit_seq = max([self.audit_seq, *[event.seq for event in self.unaudited]])

    def audited(self, seq: int) -> None:
        """The audit holds the events up to `seq`."""
        self.unaudited = [event for event in self.unaudited if event.seq > seq]
        self.audit_seq = max(self.audit_seq, seq)

    def reopen(self, user: User, agent: Agent | None, model: str | None) -> None:
        """Go on under the rights that hold now."""
        self.inputs = self.inputs.model_copy(update={"user": user, "agent": agent, "model": model})
        self.extras |= extras.revived(self.extras, self.extra_classes)

    def answer(self, answer: Answer) -> list[Step]:
        """Approve some of the steps that wait, and return those that are declined, which must be finished.

        Each of the answer's edits is the step's whole arguments. If it answers some requests, the others wait on.
        """
        self.stretch, self.said = self.stretch + 1, answer.said
        self.question, self.asks_again = [step.id for step in self.awaiting], answer.instead == "again"
        self.is_unwatched = answer.approver is not None
        if answer.instead:
            return [] if self.asks_again else self.awaiting
        for step in self.awaiting:
            if step.asked:
                if step.asked.request.id in answer.answers or not (answer.answers or answer.approve):
                    values = answer.answers.get(step.asked.request.id)
                    step.answer = UserAnswer(
                        accepted=values is not None, values=dict(values or {}), state=step.asked.state
                    )
                    step.state = "planned" if values is not None or step.asked.hears_decline else "awaiting"
            elif step.id in answer.approve and answer.approver:
                step.state, step.cleared_by = "planned", answer.approver.role
            elif step.id in answer.approve and not step.by:
                step.state, step.approved, step.cleared_by = "planned", True, None
                if (args := answer.edit.get(step.id)) is not None:
                    shown, step.args = step.args or {}, dict(args)
                    step.edited = [n for n, value in args.items() if n not in shown or shown[n] != value]
                if step.id in answer.remember and step.plan.tool_id not in self.inputs.remembered:
                    self.inputs.remembered = [*self.inputs.remembered, step.plan.tool_id]
        return [step for step in self.awaiting if step.answer or not step.asked]

    def approved_not_begun(self, but: Collection[str]) -> list[Step]:
        """What a further answer to the last question still declines. One to an earlier question declines nothing."""
        asked = [s for s in self.steps if s.id in self.question] or [s for s in self.steps if s.approved]
        if but and not any(step.id in but for step in asked):
            return []
        return [s for s in asked if s.approved and s.state == "planned" and not s.wrote and s.id not in but]

    def saw_lookalikes(self, texts: list[str]) -> None:
        self.output_lookalikes = list(dict.fromkeys([*self.output_lookalikes, *texts]))

    def lose_worker(self) -> None:
        self.recoveries += 1

    def recover(self, *, run_again: bool) -> list[Step]:
        """After a crash, a read can just be redone. Returns the writes that may or may not have happened."""
        for step in self.steps:
            if step.state == "running" and (not step.wrote or (step.idempotent and run_again)):
                step.state = "planned"
            elif run_again and step.error_code == "cancelled":  # its worker was stopping, not its user
                step.state, step.result, step.stripped = "planned", None, None
        return [step for step in self.steps if step.state == "running"]

    # The moves of one step.

    def fill(self, step: Step, args: dict[str, Any] | None) -> None:
        step.args = args

    def take_field(self, step: Step) -> None:
        """It refers to an untrusted field, so all that is said of it from now on may hold that text."""
        step.takes_a_field, step.taint = True, step.taint or [f"tool:{step.plan.tool_id}"]

    def pause(self, step: Step, wait: Wait) -> None:
        step.state, step.asked, step.answer = "awaiting", None, None
        for name, value in wait._asdict().items():
            setattr(step, name, value)

    def deny(self, step: Step, hosts_reason: str) -> None:
        step.cause, step.hosts_reason = "check", hosts_reason

    def free(self, step: Step) -> None:
        step.cross_checked = True

    def ask(self, step: Step, asked: Asked, taint: list[str], wrote: bool) -> None:
        """Its tool needs the user. Steps that need the same sign-in share one request."""
        request = asked.request.model_copy(update={"id": f"{step.id}.{len(step.requests) + 1}"})
        for other in self.requests.values():
            if other.kind == request.kind == "sign_in" and other.source == request.source:
                request = other
        step.state, step.answer, step.wrote = "awaiting", None, wrote
        step.taint = taint or step.taint if step.takes_a_field else taint
        step.asked, step.requests = (
            asked.model_copy(update={"request": request}),
            [*step.requests, request.id],
        )
        step.reason, step.preview, step.sources, step.by = (
            "Its tool needs something from the user.",
            None,
            [],
            None,
        )

    def put_off_approvals(self) -> None:
        """They are asked for once the requests have been answered, so that no reply can be taken for both."""
        for step in self.awaiting:
            step.state = "awaiting" if step.asked else "planned"

    def ask_one_party(self) -> None:
        """A pause is for the user, who goes first, or for one role. The other steps ask when it is their turn."""
        first = None if any(step.by is None for step in self.awaiting) else self.role
        for step in self.awaiting:
            step.state = "awaiting" if step.by == first else "planned"

    def start(self, step: Step, *, idempotent: bool, verbatim: bool) -> None:
        step.state, step.idempotent, step.verbatim = "running", idempotent, verbatim

    def claim(self, step: Step, wrote: bool = True) -> None:
        """Say that its write may take effect from now on, or take that back."""
        step.wrote = wrote

    def attach(self, step: Step, attachments: list[Attachment]) -> None:
        step.attachments = attachments

    def finish(
        self, step: Step, result: ToolResult, stripped: ToolResult, taint: list[str], mendable: bool = False
    ) -> None:
        step.state, step.result, step.mendable = "done", result, mendable
        step.taint = taint or step.taint if step.takes_a_field else taint
        step.concealed = concealed(stripped) if stripped.untrusted_fields else None
        step.stripped = None if stripped is result else stripped
