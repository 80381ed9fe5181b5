"""The rule for a tool loop that is not ours: its history is marked as ours would be, and one call is judged."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolaware._support import threads
from toolaware._support.exact_json import loads_result
from toolaware._support.json_values import is_small, normalise
from toolaware.dto import Item, Message, PlanStep, ToolResult
from toolaware.errors import ConfigError, ToolError
from toolaware.guards import Ask, Deny, PermissionGate
from toolaware.guards.verdicts import Verdict
from toolaware.history import UNSIGNED, read_whole
from toolaware.inputs import Refusal
from toolaware.service.request import Request, TurnOptions
from toolaware.service.turns import TurnService
from toolaware.tools.tool import Tool
from toolaware.trust import fields, rule
from toolaware.trust.rule import Facts
from toolaware.turn import provenance
from toolaware.turn.effects import StepRefused
from toolaware.turn.live import LiveEffects
from toolaware.turn.plan import DENIED
from toolaware.turn.secrets import secrets_sent
from toolaware.turn.steps import within_limits
from toolaware.turn.turn import Parts

NO_TURN = "the agent is unknown or inactive, or an id is invalid"
NOT_RUN = "Not run."  # and then the verdict's reason, as the manual has a host answer a call that was stopped
DECLINED = "The tool call was denied."  # pydantic-ai's answer, where its user said no
MAX_REFUSALS = 20


async def trial(turns: TurnService, options: TurnOptions) -> Parts | None:
    """The start of a turn that is never run or recorded; `None` if it would be refused."""
    try:
        request = Request(turns.config, "?", options)
    except Refusal:
        return None
    if request.refusal or (request.inputs.agent and not request.inputs.agent.active):
        return None
    execution = turns.new(request)
    await execution.flow.load_deps()
    return execution.parts


async def review(
    turns: TurnService, name: str, args: Mapping[str, Any] | str, history: Iterable[Any], options: TurnOptions
) -> Verdict:
    if history is None:
        raise ConfigError(
            "review needs the history that the model had read. Pass history=[] if there is none."
        )
    if (parts := await trial(turns, options)) is None:
        return Deny(f"No tool may be used: {NO_TURN}.", cause="denied")
    try:
        messages = read_whole(history)
    except Refusal as refusal:
        raise ConfigError(parts.words.refusal(refusal).message) from None
    assert isinstance(parts.effects, LiveEffects)
    with_deps: TurnOptions = {**options, "deps": parts.effects.context().deps}
    return await _verdict(parts, name, args, messages, await _refusals(turns, messages, with_deps))


async def _refusals(turns: TurnService, messages: list[Message], options: TurnOptions) -> set[int]:
    """The places of the tool messages that hold nothing but the rule's own reason for stopping their call.

    A tool's output can begin with the same words. So the call is judged again, on what stood before it, and the
    whole text must be what that gives. Only the first few are, so that a long history stays cheap.
    """
    claims = [at for at, each in enumerate(messages) if _claims_not_run(each)]
    places: set[int] = set()
    for at in claims[:MAX_REFUSALS]:
        call, parts = _call_of(messages[at]), await trial(turns, options)
        if parts is None:
            break
        verdict = await _verdict(parts, call.name, call.arguments, messages[:at], places)
        if not verdict and messages[at].content in _answers(verdict):
            places.add(at)
        if verdict.sources:  # untrusted text has been read, whatever the later ones hold
            break
    return places


def _claims_not_run(message: Message) -> bool:
    is_a_result = message.role == "tool" and not message.results
    return is_a_result and message.content.removeprefix('"').startswith((NOT_RUN, DECLINED))


def _answers(verdict: Verdict) -> tuple[str, ...]:
    """What a host may have told its model of a call that this verdict stopped."""
    text = f"{NOT_RUN} {verdict.reason}"
    return text, json.dumps(text), json.dumps(text, ensure_ascii=False), DECLINED


async def _verdict(
    parts: Parts, name: str, args: Mapping[str, Any] | str, messages: list[Message], refusals: set[int]
) -> Verdict:
    tool, gate = await parts.toolbox.get(name), parts.config.gate
    if not (tool and gate):
        return Deny(DENIED, cause="denied")
    await parts.privacy.scrub(partial(_take_over, parts, gate, messages, refusals), not is_small(messages))
    try:
        return await _judge(parts, gate, tool, tool.tidy(within_limits(_as_object(args))))
    except StepRefused as refusal:
        return Deny(refusal.message, cause=refusal.code)


async def _judge(parts: Parts, gate: PermissionGate, tool: Tool, args: dict[str, Any]) -> Verdict:
    """The plan holds no arguments, since in another loop `{{s1}}` is only text."""
    journal = parts.journal
    step = journal.take_call(PlanStep(id="call", tool_id=tool.name), args, is_write=not tool.read_only)
    checked = await parts.steps.check(step, tool)
    secrets_from = secrets_sent(parts.privacy.vault, parts.config.registry, step, tool)
    facts = await parts.approvals.facts(step, tool, Facts(checked=checked, secrets_from=tuple(secrets_from)))
    verdict = rule.judge(tool, facts, gate)
    if isinstance(verdict, Ask) and isinstance(checked, Ask) and checked.by and not verdict.by:
        # There is no second pause, so one verdict must name both.
        verdict = replace(verdict, reason=f"{verdict.reason} {checked.reason}".rstrip(), by=checked.by)
    if isinstance(verdict, Deny):
        return verdict
    return replace(verdict, args=args | await _bound(parts, tool))


async def _bound(parts: Parts, tool: Tool) -> dict[str, Any]:
    assert isinstance(parts.effects, LiveEffects)
    context = parts.effects.context()
    try:
        return {name: await threads.call(fill, context) for name, fill in tool.bind.items()}
    except ToolError as error:
        raise StepRefused("tool_error", str(error)) from None


def _as_object(args: Mapping[str, Any] | str) -> dict[str, Any]:
    value = _decoded(args.strip() or "{}") if isinstance(args, str) else normalise(args)[0]
    if not isinstance(value, dict):
        raise StepRefused("invalid_args", "The arguments must be a JSON object.")
    return value


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return normalise(loads_result(text))[0]
    return text


def _take_over(parts: Parts, gate: PermissionGate, messages: list[Message], refusals: set[int]) -> None:
    """Give the journal this history with its marks, and the writes since the user last spoke."""
    registry = parts.config.registry
    history: list[Message] = []
    writes: list[ToolResult] = []
    is_exposed = False
    for at, message in _with_authors(parts, gate, messages):
        for result in _results(message):
            tool = registry.get(result.tool_id)
            if tool and not tool.read_only:
                writes.append(_as_failed(result) if _claims_not_run(message) else result)
            if at in refusals:
                continue
            parts.privacy.with_handles(result)  # so that its secrets are known again in the call
            is_exposed = is_exposed or not _is_trusted(result, tool, gate)
            sources = (provenance.source_of(tool, result.tool_id),) if is_exposed else ()
            item = Item(kind="result", name=result.tool_id, step_id=result.step_id, sources=sources)
            history.append(Message("assistant", "", is_exposed, [result], transcript=[item]))
        if message.role == "user" and not message.untrusted:
            writes = []
        if said := _said(message, is_exposed):
            history.append(said)
        is_exposed = is_exposed or bool(message.attachments or (said and said.untrusted))
    parts.journal.take_history(history, writes)


def _with_authors(
    parts: Parts, gate: PermissionGate, messages: list[Message]
) -> Iterator[tuple[int, Message]]:
    """Each message with its place. An unsigned prompt is trusted if every tool that may have written it is.

    It is still not taken for the user's word, and a secret in it counts as those tools'.
    """
    registry = parts.config.registry
    latest: dict[str, None] = {}  # the tools whose results came last
    for at, message in enumerate(messages):
        if message is UNSIGNED:
            continue
        if message.role == "tool":
            latest[_call_of(message).name] = None
        elif at and messages[at - 1] is UNSIGNED and latest and not message.attachments:
            if all(_is_trusted(ToolResult(tool_id=name), registry.get(name), gate) for name in latest):
                parts.privacy.with_handles(
                    ToolResult(tool_id=", ".join(latest), success=True, result=message.content)
                )
                message = Message("assistant", message.content)
        elif message.role != "system":
            latest = {}
        yield at, message


def _results(message: Message) -> Iterator[ToolResult]:
    """What tools gave: in one of our replies, or in another library's tool message."""
    yield from (result for result in message.results if provenance.was_given(result))
    if message.role != "tool":
        return
    call = _call_of(message)
    ids: dict[str, Any] = {"step_id": call.call_id, "tool_id": call.name, "args": call.arguments}
    if any(item.status == "tool_error" for item in message.transcript):
        yield ToolResult(**ids, error=message.content, error_code="tool_error")
    else:
        yield ToolResult(**ids, success=True, result=_decoded(message.content))


def _call_of(message: Message) -> Item:
    return next((item for item in message.transcript if item.kind == "call"), Item(kind="call"))


def _as_failed(result: ToolResult) -> ToolResult:
    return result.model_copy(update={"success": False, "error_code": "tool_error"})


def _is_trusted(result: ToolResult, tool: Tool | None, gate: PermissionGate) -> bool:
    """No handle stood in for a declared field, so one that holds anything has been read."""
    if tool is None:
        return bool(result.tool_id) and gate.trusts(result.tool_id)
    fits = tool.untrusted == []
    if tool.untrusted and result.success:
        fits = fields.is_as_declared(tool, *normalise(result.result)) and fields.are_blank(
            tool, result.result
        )
    return provenance.is_vouched_for(gate, tool, fits)


def _said(message: Message, is_exposed: bool) -> Message | None:
    """A message that untrusted text could have shaped vouches for nothing: no guard has judged its links."""
    if message.role in ("user", "system") and not message.untrusted:
        return Message(message.role, message.content, attachments=message.attachments)
    if message.role == "tool":
        return Message("assistant", "", True) if message.attachments else None
    if message.untrusted:
        return Message("assistant", "", True)
    if is_exposed or not message.content:
        return None
    return Message("assistant", message.content, transcript=[Item(kind="model", text=message.content)])
