"""Ending a step: one result for the host, one without secrets for models, and one for the audit."""

from copy import deepcopy
from typing import Any

from toolaware._support.json_values import as_json, cut, normalise
from toolaware.audit import describe
from toolaware.dto import Citation, ErrorCode, ToolResult
from toolaware.tools.masks import mask
from toolaware.tools.tool import Tool
from toolaware.turn.invoke import Outcome
from toolaware.turn.journal import Step
from toolaware.turn.state import TurnState

MAX_AUDITED_CHARS = 64_000


def finish(
    state: TurnState, step: Step, code: ErrorCode, message: str, retry_after: float | None = None
) -> None:
    """End a step whose tool gave no answer, or was never called."""
    if step.wrote:  # whatever stops it now, the attempt before a crash may have taken effect
        code = "outcome_unknown"
    result = step.outcome().model_copy(
        update={"error": message, "error_code": code, "retry_after": retry_after}
    )
    _store(state, step, result, _stripped(state, result))


def repeat(state: TurnState, step: Step, first: Step) -> None:
    step.taint, update = first.taint, {"step_id": step.id, "attempts": 0, "elapsed_ms": 0.0}
    result = first.outcome(secrets=True).model_copy(update=update)
    _store(state, step, result, first.outcome().model_copy(update=update))


async def conclude(state: TurnState, step: Step, tool: Tool, outcome: Outcome, elapsed_ms: float) -> None:
    """End a step with what its tool gave: masked by role first, then stripped of secrets."""

    def results() -> tuple[ToolResult, ToolResult]:
        value = mask(outcome.value, tool.masks, state.inputs.user.roles)
        result = ToolResult(
            step_id=step.id,
            tool_id=tool.name,
            args=step.args or {},
            success=outcome.code is None,
            result=value,
            error=outcome.error,
            error_code=outcome.code,
            retry_after=outcome.retry_after,
            attempts=outcome.attempts,
            elapsed_ms=elapsed_ms,
            display=tool.display,
            citations=_citations(state, step, tool, value) if tool.citations and outcome.code is None else [],
        )
        return result, _stripped(state, result)

    step.verbatim = tool.verbatim
    _store(state, step, *await state.scrub(results, outcome.size), outcome)


def for_phases(state: TurnState, step: Step) -> ToolResult:
    """The result as a phase gets it: no secret, and no forged placeholder."""
    result = step.outcome()
    if not state.masking:
        return result
    return result.model_copy(update=state.vault.defang(_content(result)))


def _content(result: ToolResult) -> dict[str, Any]:
    return {"args": result.args, "result": result.result, "error": result.error}


def _stripped(state: TurnState, result: ToolResult) -> ToolResult:
    content = _content(result)
    stripped = state.vault.strip_secrets(content)
    return result if stripped == content else result.model_copy(update=stripped)


def _citations(state: TurnState, step: Step, tool: Tool, value: Any) -> list[Citation]:
    try:
        declared = tool.citations(deepcopy(value)) if callable(tool.citations) else tool.citations
        fields = [{"title": c} if isinstance(c, str) else c for c in normalise(list(declared))[0]]
        return [Citation(**{**c, "step_id": step.id}) for c in state.vault.strip_secrets(fields)]
    except Exception as error:  # the tool itself worked
        state.record("fault", code="citations_failed", step_id=step.id, error=describe(error))
        return []


def _store(
    state: TurnState, step: Step, result: ToolResult, stripped: ToolResult, outcome: Outcome | None = None
) -> None:
    step.state, step.result, step.stripped = "done", result, None if stripped is result else stripped
    size = outcome.size if outcome else 0
    audited = stripped.model_dump(exclude={"result"} if size > MAX_AUDITED_CHARS else None)
    if size > MAX_AUDITED_CHARS:
        audited.update(result=cut(as_json(stripped.result), MAX_AUDITED_CHARS), result_cut=True)
    state.bulk += size
    state.record("tool_finished", **audited, untrusted=bool(step.taint), detail=outcome and outcome.detail)
    state.emit("tool_finished", step_id=step.id, tool_id=result.tool_id, step=result)
