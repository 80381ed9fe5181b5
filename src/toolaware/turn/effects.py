"""The turn's two ports: `Effects` to the world, and `Keeper` to whoever stores it.

`live.py` has the effects of a real turn. A replay runs the same turn on effects that answer from a recording.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import BaseModel

from toolaware.dto import (
    Attachment,
    ContextBundle,
    Document,
    ErrorCode,
    PlanStep,
    RouterDecision,
    ToolResult,
    TurnResult,
)
from toolaware.errors import ConfigError
from toolaware.guards.screens import Screen
from toolaware.guards.verdicts import Verdict
from toolaware.llm.port import LLM, LLMRequest
from toolaware.models import PHASES
from toolaware.tools.asking import Asked
from toolaware.tools.schema import Problem
from toolaware.tools.tool import Tool
from toolaware.turn.journal import Step
from toolaware.turn.provenance import Origins

REPLY_SHARE = 0.25  # of the turn's timeout, kept for the reply
_PLANNER_FIRST = dict.fromkeys(("selector", *PHASES))


class StepRefused(Exception):
    """The step ends without its tool being called."""

    def __init__(
        self, code: ErrorCode, message: str, retry_after: float | None = None, mendable: bool = False
    ) -> None:
        self.code, self.message, self.retry_after = code, message, retry_after
        self.mendable = mendable or code == "invalid_args"


@dataclass(frozen=True)
class Timer:
    timeout: float
    started: float = field(default_factory=time.monotonic)

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def for_reply(self) -> float:
        """The seconds that are left of the turn."""
        return self.timeout - self.elapsed()

    def for_work(self) -> float:
        """The seconds that are left for all that comes before the reply."""
        return self.timeout * (1 - REPLY_SHARE) - self.elapsed()


@dataclass
class Outcome:
    """What a tool gave. `error` is for the model and the user; `detail` is for the audit alone."""

    value: Any = None
    size: int = 0
    code: ErrorCode | None = None
    error: str | None = None
    detail: str | None = None
    retry_after: float | None = None
    attempts: int = 0
    from_tool: bool = False  # whether `value` or `error` is the tool's own text
    fits: bool = False  # its tool declares what is untrusted in it, and it is as declared
    mendable: bool = False  # the tool said in its own words what was wrong, and did nothing
    hidden: list[str] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    asked: Asked | None = None  # the tool needs the user first
    wants_approval: bool = False  # the tool did nothing, and will run once a person approves


class TextGuard(Protocol):
    def feed(self, text: str) -> str: ...
    def finish(self) -> str: ...


class Effects(Protocol):
    """Each contact with the world. What calls the host's code may raise.

    `load_deps`, `grants` and `check` mostly call nothing, and set their own deadlines. The caller sets the others.
    """

    @property
    def timer(self) -> Timer: ...
    @property
    def has_deps(self) -> bool: ...
    @property
    def fetches_documents(self) -> bool: ...

    async def load_deps(self) -> None: ...

    async def screen(self, screen: Screen, text: str) -> object:
        """A screen's verdict on the user's words."""

    async def admit_turn(self) -> float | None:
        """Count the turn against the rate limit, or return the seconds to wait."""

    async def grants(self) -> tuple[str, ...]:
        """Bring the sources' tools up to date, and return what the host's `grants` gives."""

    async def is_switched_on(self, tool: Tool) -> bool:
        """Whether another library's tool that enables itself does so for this turn. It may raise."""

    async def search(self, query: str, k: int, among: Mapping[str, Tool]) -> list[Tool]: ...

    async def documents(self, context: ContextBundle, decision: RouterDecision) -> list[Document]: ...

    def model(self, phase: str, pinned: str | LLM | None) -> LLM: ...

    def before_model_call(self, request: LLMRequest) -> None:
        """Raises `ModelError` if the call cannot be made."""

    def costs(self, request: LLMRequest, llm: LLM) -> tuple[float, float]:
        """What the turn has spent, and about what this call's input will add."""

    def is_enabled(self, step: Step) -> bool:
        """Whether its tool is still registered: one can be disabled while a turn runs."""

    async def check(self, step: Step, tool: Tool) -> Verdict | None:
        """The verdict of the gate's `check`; `None` for no objection."""

    async def preview(self, step: Step, tool: Tool) -> object:
        """What the tool's `preview` says of the call, if it has one."""

    async def admit_step(self, step: Step, tool: Tool) -> None:
        """Count the step against the time and the rate limit, or raise `StepRefused`."""

    async def call(self, step: Step, tool: Tool) -> tuple[Tool, Outcome]:
        """Run the tool, and return it with what it gave. Only cancellation raises."""

    # These read real values, of which a recording holds only placeholders.

    def plan_problems(self, step: PlanStep, tool: Tool) -> list[Problem]:
        """What is wrong with the arguments as they were planned."""

    def fill(self, step: Step, tool: Tool) -> dict[str, Any]:
        """The arguments with their references filled in. Raises `StepRefused`."""

    def secrets_to_approve(self, step: Step, tool: Tool) -> list[str]:
        """The tools whose secrets the step may send only if a person approves. Raises `StepRefused`."""

    async def origins(self, step: Step, tool: Tool, tools: Mapping[str, Tool]) -> Origins:
        """What its planner had read, and whether it could carry data out."""

    def step_problems(self, step: Step, tool: Tool) -> list[str]:
        """What is wrong with the arguments that would run."""

    def secret_args(self, step: Step) -> list[str]:
        """The arguments in which something is hidden from the person who is asked to approve them."""

    def typed(self, value: Any) -> BaseModel:
        """This JSON as the class that the caller asked for. Raises `Unreadable`."""

    def addresses(self, value: object) -> set[str]:
        """The web addresses in `value`."""

    def link_guard(self, seen: Callable[[], set[str]], follows: bool) -> TextGuard:
        """The guard for one paragraph of the reply, which `follows` another or does not."""


def planners(model: Callable[[str, None], LLM]) -> list[LLM]:
    """The models that a turn's prompts must fit, the selector's first. `model` is that of its effects."""
    models = {}
    for phase in _PLANNER_FIRST:
        try:
            llm = model(phase, None)
        except ConfigError:  # the phase says so itself, if it ever asks
            continue
        models[id(llm)] = llm  # mostly one serves all
    return list(models.values())


class Keeper(Protocol):
    """Stores what must outlive the process, if anything must."""

    async def checkpoint(self) -> None:
        """The journal has moved on. Never raises."""

    async def claim(self, step: Step) -> None:
        """Store that this write begins. Raises `StepRefused` if it must not."""

    async def can_pause(self) -> bool:
        """Store the journal for whoever resumes, and say whether that worked."""

    async def waits_elsewhere(self, step: Step, tool: Tool) -> bool:
        """Whether an equal call of this user's waits for a role in another turn. Raises `StepRefused`."""

    async def keep_summary(self, summary: str, messages: int) -> None:
        """In a stored conversation, let `summary` stand for the first so many messages of the history."""

    async def whole_result(self, place: int, result: ToolResult) -> ToolResult | None:
        """A result of the message at this place in the history as it was kept, if it was and can be read."""

    async def keep_exchange(self, result: TurnResult) -> bool:
        """Add the exchange to its conversation, if it has one, and say whether nothing was lost."""

    async def audit_late(self) -> None:
        """Write what was recorded after the turn had ended."""
