"""The options that commands share, so that each has one name, one variable and one help text."""

from pathlib import Path
from typing import Annotated

from typer import Option

Pipeline = Annotated[
    str | None,
    Option(
        "--pipeline",
        "-p",
        envvar="TOOL_AWARE_PIPELINE",
        metavar="TARGET",
        help="module:name or file.py:name of a pipeline or its factory, or an mcp.json.",
    ),
]
Store = Annotated[
    str | None,
    Option(
        "--store",
        "-s",
        envvar="TOOL_AWARE_STORE",
        metavar="URL",
        help="A database URL or SQLite file, in place of the pipeline's own.",
    ),
]
Model = Annotated[
    str | None,
    Option(
        "--model", "-m", metavar="SPEC", help="Such as local or openai:ID, in place of the pipeline's own."
    ),
]
Prompts = Annotated[Path | None, Option("--prompts", metavar="FOLDER", help="A folder of edited templates.")]
UserId = Annotated[str | None, Option("--user", "-u", metavar="ID", help="The user's id.")]
Roles = Annotated[
    list[str] | None, Option("--role", metavar="ROLE", help="A role of the user; may be repeated.")
]
AgentId = Annotated[str | None, Option("--agent", metavar="ID", help="One of the pipeline's agents.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
