"""What every command runs inside: one event loop, the library's log, and errors turned into exit codes."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import redirect_stdout, suppress
from functools import wraps
from typing import Any, TypeVar

import typer

from toolaware import errors
from toolaware.cli import terminal

T = TypeVar("T")

NO, MISTAKE, NOT_FOUND, UNAVAILABLE, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 4, 130, 141
_CODES: dict[type[Exception], int] = {
    errors.UnknownTurn: NOT_FOUND,
    errors.NotReplayable: NOT_FOUND,
    errors.StoreUnavailable: UNAVAILABLE,
    errors.EngineUnavailable: UNAVAILABLE,
    errors.ConfigError: MISTAKE,
    errors.ScriptError: MISTAKE,
    OSError: MISTAKE,
}

log = logging.getLogger("toolaware")
_runner = asyncio.Runner()  # each command has a new one


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the command's loop. Ctrl-C cancels it, lets it end in order, and is then raised.

    Commands are sync between such calls, so the user's module is imported, and the keyboard read, outside a loop.
    """
    return _runner.run(work)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A turn's own lines have a phase. Only a server, which logs at INFO, tells of turns in no other way.
        if log.level == logging.INFO or " phase=" not in record.getMessage():
            with suppress(OSError):
                terminal.note(f"log: {record.getMessage()}")


def command(function: Callable[..., int | None]) -> Callable[..., None]:
    """`function` returns its exit code. Whatever the user's own code prints goes to standard error."""

    @wraps(function)
    def run(**options: Any) -> None:
        global _runner
        terminal.attach(options.get("as_json", False))
        level, handler = log.level, _Warnings()
        log.setLevel(logging.WARNING)
        log.addHandler(handler)
        try:
            with redirect_stdout(sys.stderr), asyncio.Runner() as _runner:
                code = function(**options) or 0
        except BrokenPipeError:
            # Else Python reports it again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            code = PIPE_CLOSED
        except KeyboardInterrupt:
            code = INTERRUPTED
        except tuple(_CODES) as error:
            terminal.note(f"error: {error}", "red")
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
        raise typer.Exit(code)

    return run
