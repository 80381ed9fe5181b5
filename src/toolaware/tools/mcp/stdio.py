"""A server in a subprocess.

The SDK's own transport hides the process. It therefore misses the death of a server whose child still holds
the pipe, and leaves the children of a server that exits politely.
"""

import asyncio
import math
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, cast

import anyio
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from toolaware.tools.mcp.digits import MAX_MESSAGE_BYTES, message_in
from toolaware.tools.mcp.endpoint import Endpoint

STDERR_BYTES = 16_000
STOP_SECONDS = 1.0


class ServerProcess(asyncio.SubprocessProtocol):
    """One run of a server's program, as the leader of its own process group. Sets `lost` when it is over."""

    _transport: asyncio.SubprocessTransport

    def __init__(self, endpoint: Endpoint, lost: asyncio.Event) -> None:
        self.ending = ""
        self.stderr = b""
        self._endpoint = endpoint
        self._lost = lost
        self._line = bytearray()
        self._gone = asyncio.Event()
        self._deliver, self._incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Any]:
        """Start the program and give an SDK transport. Afterwards its whole group has been ended."""
        program, *arguments = self._endpoint.command
        if sys.platform == "win32":  # where `npx` is npx.cmd
            program = shutil.which(program) or program
        outgoing, queued = anyio.create_memory_object_stream[SessionMessage](math.inf)
        with self._deliver, self._incoming, outgoing, queued:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                program,
                *arguments,
                env={**get_default_environment(), **self._endpoint.env},
                cwd=self._endpoint.cwd,
                start_new_session=True,
            )
            stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))

            async def write() -> None:
                async for item in queued:
                    line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                    stdin.write(line.encode() + b"\n")

            writer = asyncio.create_task(write())
            try:
                yield nullcontext((self._incoming, outgoing))
            finally:
                writer.cancel()
                for stop in (stdin.close, self._signal, lambda: self._signal(kill=True)):
                    if not self._gone.is_set():
                        stop()
                        with anyio.move_on_after(STOP_SECONDS):
                            await self._gone.wait()

    def _signal(self, kill: bool = False) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._transport.kill()
            else:
                os.killpg(self._transport.get_pid(), signal.SIGKILL if kill else signal.SIGTERM)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self.stderr = (self.stderr + data)[-STDERR_BYTES:]
            return
        self._line += data
        if len(self._line) > MAX_MESSAGE_BYTES:
            self._line.clear()
            self.ending = f"it sent a message of over {MAX_MESSAGE_BYTES // 2**20} MB"
            self.pipe_connection_lost(fd, None)
        elif b"\n" in data:
            *lines, self._line = self._line.split(b"\n")
            for line in lines:
                # Many servers print a banner or a log line among their messages.
                with suppress(
                    ValueError, RecursionError, anyio.ClosedResourceError, anyio.BrokenResourceError
                ):
                    data = message_in(line.decode("utf-8-sig", "replace"))
                    self._deliver.send_nowait(SessionMessage(jsonrpc_message_adapter.validate_python(data)))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._deliver.close()
            self._lost.set()

    def process_exited(self) -> None:
        self.ending = self.ending or f"it exited with status {self._transport.get_returncode()}"
        self._signal(kill=True)
        # The pipes now close by themselves, unless a child that left the group holds them.
        asyncio.get_running_loop().call_later(STOP_SECONDS / 2, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport.close()
        self._gone.set()
