"""Asking a second planner, which has read no untrusted text, whether a write is the user's own.

Nothing that it is shown may depend on what untrusted text said: not a word, not a tool, not a step's number.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolaware._support.json_values import as_json, normalise
from toolaware.dto import Message, PlanStep, ToolPlan, ToolResult
from toolaware.errors import ConfigError, NoScript, ScriptError
from toolaware.llm.names import registry_names
from toolaware.llm.port import ASK_USER, LLM, REPLAN, LLMRequest
from toolaware.llm.reading.parsing import read_plan
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import canonical
from toolaware.turn import provenance
from toolaware.turn.budget import is_stub, result_text
from toolaware.turn.journal import Journal, Step, is_instruction, stands_for_others
from toolaware.turn.lookups import SPECS
from toolaware.turn.model import ModelCalls
from toolaware.turn.references import BadReference, Unfilled, fill
from toolaware.turn.requests import Requests

# An address, or letters with digits: what a planner can copy, and cannot work out as it can a date or a sum.
_IDENTIFIER = re.compile(r"[\w.+-]{1,64}@[\w.-]{1,200}\w|\b(?=[a-z_]{0,40}\d)(?=\d{0,40}[a-z_])\w{5,80}\b")
_COMPUTED = re.compile(r"[\d\s:./+tz-]*|\d+[a-z]{1,3}|\d\dt\d\d")


class CrossCheck:
    def __init__(self, calls: ModelCalls, requests: Requests) -> None:
        self._requests, toolbox = requests, requests.toolbox
        self._calls, self._toolbox, self._journal = calls, toolbox, calls.journal
        self.llm: str | LLM | None = None  # the selector's, where it has its own
        self.asks_always = (
            False  # a replay may lack the text that code went by, and has the answer if there was one
        )

    async def frees(self, step: Step, tool: Tool) -> bool:
        """Whether the second planner makes this very call, and every write that it puts before it has succeeded."""
        journal, tools = self._journal, await self._toolbox.open()
        # While a pause looks ahead, a write before this one may wait too. This one then runs only after it.
        once_done = [s for s in journal.before(step) if s.round == step.round and s.state != "done"]
        if any(s.wrote and not s.succeeded and s.plan.tool_id == tool.name for s in journal.steps):
            return False
        if self._was_planned_before(step, tool):
            self._calls.recorder.verdict("planned_before", False, args=step.args, **step.ids)
            return False
        if step.round not in journal.cross_checks and not await self._ask(step, tool):
            return False
        done = [
            other for other in journal.steps if other.is_write and (other.succeeded or other in once_done)
        ]
        for call in journal.cross_checks[step.round]:
            if getattr(known := tools.get(call.tool_id), "read_only", False):
                continue
            if made := next((other for other in done if known and _is_same(known, call, other)), None):
                done.remove(made)
            else:
                return _is_same(tool, call, step) and not any(_may_be_reworded(s, step) for s in done)
        return False

    async def left_undone(self) -> list[Tool]:
        """The writes that the second planner put beside one that it freed, and that the turn never made."""
        journal = self._journal
        if not (rounds := {step.round for step in journal.steps if step.cross_checked and step.wrote}):
            return []
        tools, undone = await self._toolbox.open(), Counter[str]()
        made = Counter(step.plan.tool_id for step in journal.steps if step.exposure)
        for number in rounds:
            undone |= Counter(call.tool_id for call in journal.cross_checks[number]) - made
        return [tools[name] for name in undone if name in tools and not tools[name].read_only]

    def _was_planned_before(self, step: Step, tool: Tool) -> bool:
        """An old request stands in the user's words as a new one does, so planted text could have it met again."""
        inputs, args = self._journal.inputs, step.args or {}
        earlier = [result for message in inputs.history for result in message.results]
        tried = [s for s in self._journal.steps if s.round < step.round and not _never_tried(s)]
        tried += [s for s in self._journal.steps if s.error_code == "declined"]  # also later in this round
        earlier += [s.outcome() for s in tried]
        calls = [call.args for call in earlier if call.tool_id == tool.name]
        calls += [s.plan.args for s in tried if s.plan.tool_id == tool.name]  # as they were before any edit
        stripped = self._calls.privacy.vault.strip_secrets(args) if calls else args
        return any(
            canonical(tool, call) in (canonical(tool, args), canonical(tool, stripped)) for call in calls
        )

    async def _ask(self, step: Step, tool: Tool) -> bool:
        """Put the round's question, if the answer could free this step. One that fails frees nothing."""
        calls, journal = self._calls, self._journal
        try:
            calls.effects.model("cross_check", self.llm)
        except ConfigError:  # every phase is the host's own, and there is no model
            return False
        messages, results = trusted_messages(journal), trusted_results(journal)
        if journal.changed_tools or (messages is None and not self.asks_always):
            return False
        messages = messages or []
        asked = [message.content for message in messages if message.role == "user"]
        values = self._values(messages, results)
        if len(as_json(values)) > await self._toolbox.room() + self._toolbox.message_size:
            return False
        request, llm = await self._requests.build("cross_check", values, self.llm)
        if not (self.asks_always or self._could_know(step, tool, request)):
            return False
        planned: list[PlanStep] = []
        try:
            async with asyncio.timeout(calls.effects.timer.for_work() / 2):  # the rest is for pausing
                offered = await self._toolbox.choose_by([journal.inputs.message, *asked[-1:]])
                if tool not in offered:
                    return False
                specs = (*await self._toolbox.offer(offered), SPECS[ASK_USER], SPECS[REPLAN])
                request = replace(request, tools=specs)
                reply = await calls.complete(request, llm)
            names = registry_names(spec.name for spec in request.tools)
            planned = self._as_calls(read_plan(reply, names), results, offered)
        except Exception as error:
            if isinstance(error, ScriptError) and not isinstance(error, NoScript):
                raise
            calls.recorder.fault("cross_check_failed", error)
        journal.cross_checked(step.round, planned)
        return True

    def _values(self, messages: list[Message], results: list[ToolResult]) -> dict[str, Any]:
        """All of it, and whole: a rule of the user's may stand in any part."""
        inputs, privacy = self._journal.inputs, self._calls.privacy

        def shown(steps: Sequence[ToolResult]) -> list[dict[str, Any]]:
            return [
                {"step_id": s.step_id, "tool_id": s.tool_id, "args": as_json(s.args), "success": s.success}
                | {"text": result_text(s)}
                for s in map(privacy.for_phases, steps)
            ]

        history = [
            {"role": "assistant" if m.role == "assistant" else "user", "content": m.content}
            | {"results": shown(m.results)}
            for m in messages
        ]
        prefs = dict(inputs.agent.prefs) if inputs.agent else {}  # a broker's may be made of anything
        return {
            "user_message": inputs.message,
            "agent_prefs": prefs,
            "history": history,
            "results": shown(results),
        }

    def _could_know(self, step: Step, tool: Tool, request: LLMRequest) -> bool:
        """False if a value stands only in untrusted text, or holds an identifier that the planner is not shown."""
        journal = self._journal
        shown = f"{request.text} {tool.description} {as_json(tool.parameters)}".casefold()
        outside = as_json([s.outcome().result for s in journal.steps if s.taint]).casefold()
        for text in map(str.casefold, _texts(step.args)):
            if _COMPUTED.fullmatch(text) or text in shown:
                continue
            if f'"{text}"' in outside:
                return False
            if any(name not in shown and not _COMPUTED.fullmatch(name) for name in _IDENTIFIER.findall(text)):
                return False
        return True

    def _as_calls(self, plan: ToolPlan, results: list[ToolResult], offered: list[Tool]) -> list[PlanStep]:
        if plan.inputs_needed or plan.replan or plan.lookups:
            return []
        tools, known = (
            {tool.name: tool for tool in offered},
            {r.step_id: r.result for r in results if r.success},
        )
        calls = []
        for step in plan.plan_steps:
            args = self._calls.privacy.restore(normalise(step.args)[0])
            with suppress(Unfilled, BadReference):  # as it stands, it then matches nothing
                args = fill(args, known)
            tool = tools.get(step.tool_id)
            calls.append(
                PlanStep(tool_id=step.tool_id if tool else "", args=tool.tidy(args) if tool else args)
            )
        return calls


def trusted_messages(journal: Journal) -> list[Message] | None:
    """The history less its untrusted text; `None` if some of what is trusted is no longer there.

    The length of planted text decides when a conversation is summarised or cut, and when a result shrinks to a line.
    Where earlier writes are unknown, the second planner could repeat one.
    """
    history = journal.inputs.history
    if not journal.inputs.calls_known or any(map(stands_for_others, history)):
        return None
    messages = [
        _trusted_part(message)
        for message in history
        if message.role == "assistant" or not (message.untrusted or is_instruction(message))
    ]
    return None if any(is_stub(result) for m in messages for result in m.results) else messages


def _trusted_part(message: Message) -> Message:
    if not message.untrusted:
        return message
    results = [r for r in message.results if r.success and provenance.is_trusted(message, r)]
    return Message("assistant", "(This request was dealt with.)", results=results)


def trusted_results(journal: Journal) -> list[ToolResult]:
    """Of this turn's steps, those that no untrusted text planned, fed or answered."""
    return [s.outcome() for s in journal.steps if s.succeeded and not (s.taint or s.exposure)]


def _may_be_reworded(done: Step, step: Step) -> bool:
    """Whether `step` could be a second go at this write, which the second planner was not shown and did not make.

    A model words one request differently each time, so each round would otherwise free it once more.
    """
    is_unseen = bool(done.taint or done.exposure) and not done.approved
    return is_unseen and done.round < step.round and done.plan.tool_id == step.plan.tool_id


def _never_tried(step: Step) -> bool:
    return step.error_code == "dependency_failed"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _is_same(tool: Tool, call: PlanStep, step: Step) -> bool:
    same_tool = call.tool_id == step.plan.tool_id == tool.name
    return same_tool and step.args is not None and canonical(tool, call.args) == canonical(tool, step.args)
