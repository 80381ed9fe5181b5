"""`prompts`: the templates, copied out and checked."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toolaware import ConfigError
from toolaware.cli import options, terminal
from toolaware.cli.running import NO
from toolaware.prompts import built_in_folder, check_prompts


def copy(
    folder: Annotated[Path, Argument(file_okay=False, help="It is made if need be.")],
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    as_json: options.Json = False,
) -> None:
    """Copy the built-in templates into a folder.

    A file that is there and differs is kept, and named.
    """
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, there = {}, {file.stem + file.suffix.lower(): file for file in folder.iterdir()}
    for template in sorted(built_in_folder().glob("*.j2")):
        file, text = there.get(template.name, folder / template.name), template.read_text("utf-8")
        if not file.exists():
            outcome = "copied"
        elif file.read_text("utf-8-sig", "replace") == text:
            outcome = "same"
        else:
            outcome = "replaced" if force else "kept"
        if outcome in ("copied", "replaced"):
            file.write_text(text, "utf-8")
        outcomes[template.name] = outcome
        if not as_json:
            terminal.say(f"{outcome:9} {file}" + " (it differs; --force replaces it)" * (outcome == "kept"))
    if as_json:
        terminal.emit(outcomes)


def check(
    folder: Annotated[Path, Argument(exists=True, file_okay=False, help="A folder of NAME.j2 files.")],
    as_json: options.Json = False,
) -> int:
    """Check edited templates as a pipeline would.

    Exits with 1 at the first fault.
    """
    changed, fault = [], None
    try:
        changed = check_prompts(folder)
        if not any(file.suffix.lower() == ".j2" for file in folder.iterdir()):
            fault = f"{folder} holds no template. `toolaware prompts copy` puts them there."
    except ConfigError as error:
        fault = str(error)
    if as_json:
        terminal.emit({"changed": changed, "error": fault})
    else:
        terminal.say(
            fault or f"No fault. Changed from the built-in templates: {', '.join(changed) or 'none'}."
        )
    return NO if fault else 0
