"""The tree of commands, each with its examples."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from toolaware import __version__
from toolaware.cli import audit, chat, evaluation, prompts, servers, tools
from toolaware.cli.running import command

# Plain help starts sooner than Rich's, and a pretty traceback would show local variables.
app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False)
_groups = {"": app}
for _name, _about, _example in (
    ("audit", "List, show, export and prune recorded turns.", "show ID --store turns.db"),
    ("tools", "List and search tools, and learn who may call one.", "list -p app:pipeline"),
    ("prompts", "Copy the templates out to edit, and check them.", "copy my_prompts"),
):
    _groups[_name] = typer.Typer(help=_about, epilog=f"\b\nExample:\n  toolaware {_name} {_example}")
    app.add_typer(_groups[_name], name=_name, no_args_is_help=True)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"toolaware {__version__}")
        raise typer.Exit


@app.callback(
    no_args_is_help=True,
    epilog="Exit codes: 0 done, 1 the answer is no, 2 a mistake in the command or set-up, 3 no such turn or "
    "not replayable, 4 a service is down, 130 Ctrl-C, 141 the pipe was closed.",
)
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Chat with a toolaware pipeline, and see why it said what it did."""


def _add(path: str, function: Callable[..., Any], *examples: str) -> None:
    group, _, name = path.rpartition(" ")
    lines = "".join(f"\n  toolaware {path} {example}".rstrip() for example in examples)
    _groups[group].command(name, epilog=f"\b\nExamples:{lines}")(command(function))


_add("demo", chat.demo, "", '"Am I free on Friday?" --ics my.ics')
_add("chat", chat.chat, "-p mcp.json --model local --store turns.db", "-p app:pipeline --user ada")
_add("serve", servers.serve, "-p app:pipeline", "--store turns.db --port 9000 --no-open")
_add("worker", servers.worker, "-p app:pipeline --max-turns 20")
_add("replay", audit.replay, "ID --store turns.db", "turn.json --model local --prompts my_prompts")
_add("eval", evaluation.run, "cases.jsonl new.jsonl -p app:pipeline --against old.jsonl")
_add("audit list", audit.list_turns, "--store turns.db --status failed --since 2h")
_add("audit show", audit.show, "ID --store turns.db", "ID -p app:pipeline --full")
_add("audit export", audit.export, "ID --store turns.db --output turn.json")
_add("audit prune", audit.prune, "--older-than 90d --store turns.db")
_add("tools list", tools.list_tools, "-p mcp.json", "-p app:pipeline --user ada --role staff")
_add("tools search", tools.search, '"send a mail" -p app:pipeline')
_add("tools why", tools.why, "mail.send -p app:pipeline --user ada --role staff")
_add("prompts copy", prompts.copy, "my_prompts")
_add("prompts check", prompts.check, "my_prompts")
