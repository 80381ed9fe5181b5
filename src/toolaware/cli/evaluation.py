"""`eval`: how well a pipeline plans on the user's own cases."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolaware.cli import options, terminal
from toolaware.cli.loading import opened
from toolaware.cli.running import NO, UNAVAILABLE, wait

MAX_LISTED = 10


def run(
    cases: Annotated[Path, Argument(exists=True, dir_okay=False, help="A JSON Lines file of cases.")],
    results: Annotated[Path, Argument(help="Where results are kept; a run goes on from there.")],
    target: options.Pipeline = None,
    model: options.Model = None,
    prompts: options.Prompts = None,
    against: Annotated[Path | None, Option(metavar="FILE", help="An earlier results file.")] = None,
    as_json: options.Json = False,
) -> int:
    """Score the first plan for each of your cases.

    No tool runs. Exits with 1 if a measure's whole 95% interval is worse than --against.
    """
    from toolaware.testing import compare, evaluate

    if against:
        compare(against, against)  # a bad file is found before any model is paid
    with opened(target, llm=model, prompts=prompts, thinks=True) as pipeline:
        left_out = ("permissions", "store", "engine")
        keywords = {name: value for name, value in pipeline.keywords.items() if name not in left_out}
        evaluation = wait(evaluate(cases, results, **keywords))
    comparison = compare(against, evaluation) if against else None
    change = comparison.difference if comparison else {}
    wrong = [row for row in evaluation.rows if not all(row.right.values())]
    errors = Counter(row.error for row in evaluation.rows if row.error)
    if as_json:
        figures = {"accuracy": evaluation.accuracy, "difference": change}
        report = {key: {name: each._asdict() for name, each in part.items()} for key, part in figures.items()}
        terminal.emit(
            {**report, "cases": len(evaluation.rows), "wrong": [r.id for r in wrong], "errors": errors}
        )
    else:
        terminal.say(f"{evaluation}\n")
        for row in wrong[:MAX_LISTED]:
            missed = row.error or ", ".join(name for name, met in row.right.items() if not met)
            terminal.field("wrong", f"{terminal.short(row.id, 200)} ({missed})")
        if len(wrong) > MAX_LISTED:
            terminal.field("", f"and {len(wrong) - MAX_LISTED} more in {results}")
        if comparison:
            terminal.say(
                f"Against {against}, on the {len(comparison.before.rows)} cases that both have:", "bold"
            )
            for name, (value, low, high) in change.items():
                was = comparison.before.accuracy[name].value
                terminal.say(
                    f"{name:15}{was:.0%} to {was + value:.0%}: {value:+.0%} ({low:+.0%} to {high:+.0%})"
                )
    if errors.total() == len(evaluation.rows):
        terminal.note(f"error: Every case ended in an error: {', '.join(errors)}. Check the model.", "red")
        return UNAVAILABLE
    return NO if any(estimate.high < 0 for estimate in change.values()) else 0
