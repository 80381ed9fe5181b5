"""Run cases through the phases that plan, and keep each result as it comes."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from toolaware.dto import Agent
from toolaware.errors import ConfigError, ModelError
from toolaware.guards import PermissionGate
from toolaware.llm.port import label
from toolaware.pipeline import ToolAwarePipeline
from toolaware.prompts import VARIABLES
from toolaware.service.request import Request
from toolaware.service.turns import TurnService
from toolaware.testing.evaluation.cases import Call, Case, read_cases
from toolaware.testing.evaluation.report import Evaluation, Row, read_rows

# These are the model's answer. Any other error is an outage, and its case is run again on resuming.
_FINAL = (None, "bad_output", "output_cut", "context_length", "model_refused")
_ROW_START = b'{"setup":'


async def evaluate(
    cases: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    results: str | os.PathLike[str],
    *,
    progress: bool | None = None,
    **keywords: Any,
) -> Evaluation:
    """Score the first plan for each case that the file `results` lacks. No tool runs, and no later phase.

    Takes every keyword of `ToolAwarePipeline`. All tools are allowed unless `permissions` is given. The
    progress bar goes to standard error, by default only if that is a terminal.

    Args:
        cases: Dicts, or the path of a JSON Lines file. Each has `expected` calls, in any order, and a `message`,
            or `messages` that end with the user's; a first `system` one is the agent's instructions. It may have
            an `id`, and `tools` (`name`, `description`, `parameters`) in place of the pipeline's.
        results: Each result is appended here as it comes. To go on after an interruption, repeat the call. A file
            from another model name, prompts, settings, phases or tools is refused; after a change to your code,
            clock, guards or a model's options, name a new one.

    An expected call has a `name`, and its arguments under `arguments`, with exact values, or `accepted`, with a
    list of values for each. There `""` lets an argument be left out, text is compared without case, spaces and
    `,./-_*^`, and the keys of a nested object have lists too. Any other argument is wrong.

    Returns:
        The run. Its `rows` each have `id`, `right`, `calls`, `error`, `input_tokens`, `output_tokens` and
            `seconds`, and `accuracy[measure]` is `(value, low, high)`, with Wilson's 95% interval.

    | measure | over | is right when |
    |---|---|---|
    | `route` | all cases | the router wants tools exactly if calls are expected |
    | `tool` | cases that expect calls | the plan calls those tools, as often, and no other |
    | `arguments` | the same | all their arguments match too |
    | `no call` | cases that expect none | the plan calls nothing |

    A case with an error is wrong on every measure. A call that waits for a value from the user does not count as
    made, and a reference is compared as text.
    """
    async with ToolAwarePipeline(**{"permissions": PermissionGate(allow=["*"]), **keywords}) as pipeline:
        await pipeline.registry.refresh()
        read = read_cases(Path(cases) if isinstance(cases, str | os.PathLike) else cases, pipeline.registry)
        return await run_cases(read, Path(results), _setup(pipeline), partial(_plan, pipeline), progress)


def _setup(pipeline: ToolAwarePipeline) -> dict[str, Any]:
    turns, planning = pipeline.turn_service(), ("broker", "router", "selector")
    phases = [getattr(turns.phases, name) for name in planning]
    models = [
        *map(turns.config.models.for_phase, planning),
        *(getattr(phase, "llm", None) for phase in phases),
    ]
    return {
        "model": [llm if llm is None or isinstance(llm, str) else label(llm) for llm in models],
        "prompts": {name: turns.config.prompts.get(name).text for name in VARIABLES},
        "settings": pipeline.settings.model_dump(mode="json", exclude={"api_key", "timeout"}),
        "phases": [type(phase).__qualname__ for phase in phases],
        "tools": [(tool.name, tool.description, tool.parameters) for tool in pipeline.registry],
    }


async def _plan(pipeline: ToolAwarePipeline, case: Case) -> Row:
    turns = pipeline.turn_service()
    if case.tools is not None:
        turns = TurnService(replace(turns.config, registry=case.registry()), turns.phases, turns.engine)
    *history, message = case.messages
    agent = Agent("case", instructions=history.pop(0).content) if case.messages[0].role == "system" else None
    execution = turns.new(Request(turns.config, message.content, {"history": history, "agent": agent}))
    journal, routed = execution.journal, False
    try:
        routed = await execution.flow.plan()
        harmless = ("no_tool", "output_cut" if journal.replied else None)
        error = next((fault.code for fault in journal.faults if fault.code not in harmless), None)
    except ModelError as failure:
        error = failure.code
    return Row(
        routed=routed,
        # A step that already has a result waits for the user's answer, and would not be called.
        calls=[Call(name=s.plan.tool_id, arguments=s.plan.args) for s in journal.steps if s.result is None],
        error=error,
        input_tokens=sum(usage.input_tokens for usage in journal.usage.values()),
        output_tokens=sum(usage.output_tokens for usage in journal.usage.values()),
    )


async def run_cases(
    cases: list[Case],
    results: Path,
    setup: Mapping[str, Any],
    answer: Callable[[Case], Awaitable[Row]],
    progress: bool | None = None,
) -> Evaluation:
    """Judge `answer` on each case that `results` lacks. `setup` is whatever its answers depend on."""
    digests = {name: _digest(value) for name, value in setup.items()}
    done = _resume(results, digests)
    rows: list[Row] = []
    shown = sys.stderr.isatty() if progress is None else progress
    for case in cases:
        if shown:
            _bar(len(rows), len(cases))
        row = done.get(key := _digest(case.model_dump()))
        if row is None or row.error not in _FINAL:
            started = time.perf_counter()
            row = await answer(case)
            right = {name: met and not row.error for name, met in case.judge(row.routed, row.calls).items()}
            facts = {"setup": digests, "case": key, "id": case.id, "right": right}
            row = row.model_copy(update={**facts, "seconds": round(time.perf_counter() - started, 3)})
            with results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row.model_dump()) + "\n")
        rows.append(row)
    if shown:
        _bar(len(rows), len(cases))
    return Evaluation(rows)


def _bar(done: int, total: int) -> None:
    sys.stderr.write(f"\r[{'#' * (30 * done // total):30}] {done}/{total}" + "\n" * (done == total))
    sys.stderr.flush()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _resume(results: Path, setup: dict[str, str]) -> dict[str, Row]:
    """The rows so far, by case. The file is changed only once it is known to be this run's."""
    try:
        results.open("a").close()
        content = results.read_bytes()
    except OSError as error:
        raise ConfigError(f"{results} cannot be written ({error}). Name another results file.") from None
    *lines, tail = content.split(b"\n")
    was_cut = _ROW_START.startswith(tail[: len(_ROW_START)])
    rows = read_rows(results, lines if was_cut else [*lines, tail])
    if changed := [name for name in setup if any(r.setup.get(name) != setup[name] for r in rows.values())]:
        raise ConfigError(f"{results} is of a run that differs in: {', '.join(changed)}. Name a new file.")
    if tail:
        os.truncate(results, len(content) - len(tail))
    return rows
