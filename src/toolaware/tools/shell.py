"""Allowed programs, run from an argument list. This is not a sandbox."""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, Unpack, cast

from toolaware.errors import ConfigError, ToolError
from toolaware.tools.binding import bound_among, for_paths
from toolaware.tools.files import WHOLE_ROOT, existing_folder, owned_folder
from toolaware.tools.tool import Tool, ToolOptions

FLOOD_BYTES = 64_000_000
ERROR_CHARS = 2_000
DRAIN_SECONDS = 1.0

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PARAMETERS = {
    "properties": {
        "command": {
            "type": "array",
            "items": {"type": "string"},
            "minItems": 1,
            "maxItems": 1_000,
            "description": "The program, then each argument as an item of its own.",
        }
    },
    "required": ["command"],
    "additionalProperties": False,
}
_OUTPUT = {
    "type": "object",
    "properties": {
        "exit_code": {"type": "integer"},
        "stdout": {"type": "string"},
        "stderr": {"type": "string"},
        "truncated": {"type": "boolean"},
    },
}


class ShellTool:
    """One tool that runs an allowed `command`, and gives `exit_code`, `stdout`, `stderr` and `truncated`. Needs POSIX.

    It is not a sandbox: an allowed program can do all that this process can, with arguments that a model chose.
    There is no shell and no standard input. The whole process group is killed when the program exits, times out
    or is cancelled, though a process that starts its own session escapes that.

    Args:
        allow: A command must start with the words of an entry, such as `"git status"`. Programs are looked up
            once, here.
        cwd: The working directory.
        name: The tool's name.
        description: What the model is told, before the list of commands.
        read_only: Count it as a read.
        env: Added to an environment that has only `PATH` and `LANG`.
        ok_codes: Any other exit code fails the step. Pass `(0, 1)` for `grep`.
        max_bytes: Kept of the start of each stream. A program that prints over 64 MB is stopped.
        **options: Given to the `Tool`. A bound `folder` is the working directory under `cwd`, which cannot
            confine the program. Any other bound name fills `{name}` in an entry, which then takes no further
            arguments.
    """

    def __init__(
        self,
        allow: Sequence[str],
        cwd: str | os.PathLike[str],
        *,
        name: str = "shell.run",
        description: str = "Run a command-line program.",
        read_only: bool = False,
        env: Mapping[str, str] | None = None,
        ok_codes: Collection[int] = (0,),
        max_bytes: int = 50_000,
        **options: Unpack[ToolOptions],
    ) -> None:
        if isinstance(allow, str) or not allow:
            raise ConfigError('ShellTool needs a list of commands, such as allow=["ls", "git status"].')
        if max_bytes < 1:
            raise ConfigError("ShellTool: max_bytes must be 1 or more.")
        self._cwd = existing_folder(cwd, "cwd")
        self._ok_codes, self._max_bytes = ok_codes, max_bytes
        # A relative entry of PATH would find programs among the files that a model can write.
        path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
        self._env = {"PATH": path, "LANG": "C.UTF-8", **(env or {})}
        self._allowed = [self._entry(entry) for entry in allow]
        self._menu = ", ".join(json.dumps(words, ensure_ascii=False) for _, words in self._allowed)
        fillable = {name for _, words in self._allowed for name in _PLACEHOLDER.findall(" ".join(words[1:]))}
        bind = options.get("bind", {})
        if unknown := sorted(set(bind) - {"folder", *fillable}):
            raise ConfigError(
                f"bind names {unknown}, but ShellTool binds only 'folder' and a {{name}} in `allow`."
            )
        description += (
            f" There is no shell: no pipes, globs or variables. It must start with one of {self._menu}."
        )
        options["bind"] = for_paths({**bind, **bound_among(bind, fillable)})
        if fillable & set(bind):
            description += " Copy a command that has {braces} exactly as it stands."
        options.setdefault("output_schema", _OUTPUT)
        self._tool = Tool(name, description, _PARAMETERS, self._run, read_only, **options)

    def __iter__(self) -> Iterator[Tool]:
        yield self._tool

    def _entry(self, entry: str) -> tuple[str, list[str]]:
        """The program's file, found now and never again, and the words that a command must start with."""
        try:
            words = shlex.split(entry)
        except ValueError as error:
            raise ConfigError(f"ShellTool cannot read {entry!r} in `allow`: {error}.") from None
        first = words[0] if words else ""
        program = shutil.which(str(self._cwd / first) if "/" in first else first, path=self._env["PATH"])
        if not program:
            raise ConfigError(
                f"ShellTool cannot find the program {first!r}. Install it or give its full path."
            )
        return program, words

    def _approve(self, command: list[str], cwd: Path | None, bound: Mapping[str, Any]) -> list[str]:
        """The argument list to run. With `cwd`, no argument that the model added may be a path out of it."""
        if any(re.search("[\0\ud800-\udfff]", word) for word in command):
            raise ToolError("An argument has a character that no program can be given. Use plain text.")

        def fill(match: re.Match[str]) -> str:
            value = bound.get(match[1], match[0])
            if value is None or not str(value) or str(value).startswith("-") or not str(value).isprintable():
                raise ToolError(f"The value bound to {match[1]!r} is empty or could be read as an option.")
            return str(value)

        for program, words in self._allowed:
            start, added = command[: len(words)], command[len(words) :]
            # After a bound value, a second `--user` would undo the first.
            is_fixed = any(name in bound for name in _PLACEHOLDER.findall(" ".join(words)))
            if start == words and not (is_fixed and added):
                if cwd and any(_leaves(cwd, word) for word in added):
                    raise ToolError(
                        "An argument is a path outside the permitted folder. Give a relative one."
                    )
                return [program, *(_PLACEHOLDER.sub(fill, word) for word in words[1:]), *added]
        raise ToolError(f"That command is not allowed. It must start with one of {self._menu}.")

    async def _run(self, /, command: list[str], **bound: Any) -> dict[str, Any]:
        cwd = owned_folder(self._cwd, bound.get("folder", WHOLE_ROOT))
        words = self._approve(command, cwd if "folder" in bound else None, bound)
        try:
            if "folder" in bound:
                cwd.mkdir(parents=True, exist_ok=True)
            transport, child = await asyncio.get_running_loop().subprocess_exec(
                lambda: _Child(self._max_bytes),
                *words,
                stdin=DEVNULL,
                cwd=cwd,
                env=self._env,
                start_new_session=True,
            )
        except OSError as error:
            raise ToolError(f"{command[0]!r} could not be started: {error.strerror}.") from None
        try:
            await asyncio.wait([child.exited])
            await asyncio.wait([child.drained], timeout=DRAIN_SECONDS)  # a daemon may keep the pipes for ever
        finally:
            try:
                if not child.exited.done():
                    child.end_group()
                    await asyncio.wait([child.exited], timeout=DRAIN_SECONDS)
            finally:
                transport.close()
        if child.printed > FLOOD_BYTES:
            raise ToolError(
                f"{command[0]!r} was stopped after {FLOOD_BYTES:,} bytes of output. Ask for less."
            )
        code = transport.get_returncode()
        stdout, stderr = (kept.decode(errors="replace") for kept in child.kept.values())
        if code not in self._ok_codes:
            said = "\n".join(filter(None, (stdout.strip(), stderr.strip()))) or "It printed nothing."
            cut = "…" * (len(said) > ERROR_CHARS)
            raise ToolError(f"{command[0]!r} exited with code {code}. {cut}{said[-ERROR_CHARS:]}")
        truncated = child.printed > sum(map(len, child.kept.values()))
        return {"exit_code": code, "stdout": stdout, "stderr": stderr, "truncated": truncated}


def _leaves(folder: Path, word: str) -> bool:
    """Whether a word, read as a path or as `--option=path` or `-opath`, leads out of the folder."""
    readings = (word, word.partition("=")[2], word[2:] if word.startswith("-") else "")
    return any(not Path(os.path.realpath(folder / path)).is_relative_to(folder) for path in readings)


class _Child(asyncio.SubprocessProtocol):
    """Keeps the start of each output stream, and ends the process group when its leader ends."""

    def __init__(self, max_bytes: int) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self.kept = {1: bytearray(), 2: bytearray()}
        self.printed = 0
        self._max_bytes = max_bytes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._group = cast(asyncio.SubprocessTransport, transport).get_pid()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.kept[fd] += data[: self._max_bytes - len(self.kept[fd])]
        self.printed += len(data)
        if self.printed > FLOOD_BYTES and not self.exited.done():
            self.end_group()

    def process_exited(self) -> None:
        self.end_group()
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set_result(None)

    def end_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGKILL)
