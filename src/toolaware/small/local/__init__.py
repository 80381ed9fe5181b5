"""A small model in this process: no key, no server and no compiler."""

import asyncio
import json
import os
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from toolaware.errors import ConfigError, ModelError, needs_extra
from toolaware.llm.port import LLMReply, LLMRequest, ToolCall

if TYPE_CHECKING:
    from toolaware.small.local.engine import Engine

_DEFAULT, _DEFAULT_WINDOW = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 8192


class LocalLLM:
    """A small chat model on the CPU, in this process. It needs the `local` extra, and no key or compiler.

    Args:
        repo: A name on Hugging Face or a folder, of a plain Llama checkpoint in safetensors. Serve GGUF files
            and other architectures with `ollama:` or `compatible:`.
        threads: By default, the number of cores.

    The first call downloads the model and converts it once to an 8-bit ONNX graph in
    `$HF_HOME/assets/toolaware`. A refused download is a `ConfigError`. Calls run one at a time, a turn may take
    up to 900 s, and the default model's window is 8,192 tokens.

    The model plans, and code corrects it, whatever the templates' wording:

    - Decoding keeps to the schema, and only the chat template can write special tokens.
    - A tool is called if the chance that the first token starts a call is 25%, or 1.5% for a read once the
      router has asked for tools.
    - A value that is nowhere in the prompt is left out unless the model gives it a 50% chance. So is a time of
      day, if the message hints at none. If it is required, the user is asked.
    - An id must stand in the user's message, or elsewhere in the prompt with the model 90% sure of it. If a
      read's `output_schema` has that id, the read is planned first.
    - Code resolves phrases such as "next week". The model must choose among those days, unless it is 90% sure
      of another.
    """

    provider = "local"
    prompt_set = "small"
    turn_timeout = 900.0  # a first turn on two busy cores, download included

    def __init__(self, repo: str = _DEFAULT, *, threads: int | None = None) -> None:
        self.model = repo
        self._window = _DEFAULT_WINDOW if repo == _DEFAULT else None
        self._threads = threads
        self._engine: Engine | None = None
        self._loading = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "toolaware-local")

    @property
    def context_window(self) -> int | None:
        """Tokens for prompt and answer together. `None` while another checkpoint is still to be downloaded."""
        if self._window is None:
            # `load` says what is wrong.
            with suppress(ImportError, OSError, ValueError, LookupError, TypeError):
                config = Path(self.model).expanduser() / "config.json"
                if not config.exists():
                    from huggingface_hub import try_to_load_from_cache

                    config = Path(str(try_to_load_from_cache(self.model, "config.json")))
                self._window = int(json.loads(config.read_bytes())["max_position_embeddings"])
        return self._window

    def price(self, input_tokens: int = 0, output_tokens: int = 0) -> float:
        """Nothing is billed."""
        return 0.0

    def load(self) -> None:
        """Download, convert and load the model now rather than at the first call. This blocks."""
        self._loaded()

    async def aclose(self) -> None:
        """Free the model's memory once calls in progress end. A later call loads it again."""
        self._engine = None

    async def generate(self, request: LLMRequest) -> AsyncIterator[str | LLMReply]:
        """Answer within the request's schema or tools. The work stops soon after the caller leaves."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def check() -> None:
            if abandoned.is_set():
                raise ModelError("The call was cancelled.")

        def emit(piece: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        reply = loop.run_in_executor(self._worker, self._answer, request, emit, check)
        reply.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            yield await reply
        finally:
            abandoned.set()
            reply.cancel()

    def _loaded(self) -> "Engine":
        with self._loading, needs_extra("local", "The local model"):
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when the runtime is imported
            from toolaware.small.local.engine import Engine

            try:
                engine = self._engine = self._engine or Engine(self.model, self._threads)
            except (ConfigError, ImportError):
                raise
            except Exception as error:  # each library that reads a file has exceptions of its own
                raise ConfigError(
                    f"{self.model} could not be loaded ({error!r}). It needs config.json, tokenizer.json, a "
                    "chat template and .safetensors weights, and room under HF_HOME for the converted copy."
                ) from error
            return engine

    def _answer(
        self, request: LLMRequest, emit: Callable[[str], None], check: Callable[[], None]
    ) -> LLMReply:
        engine = self._loaded()
        is_mending = any(item.correctable for item in request.rounds)
        if request.phase == "cross_check" or is_mending:  # in the selector's cache, and with any tool again
            request = replace(request, phase="selector", called=())
        from toolaware.small.local.calls import Planner, describe
        from toolaware.small.local.writer import TooLong, Writer, json_rule

        def start(cache: str, with_tools: bool = False) -> Writer:
            system = ("system", describe(request) if with_tools else request.system)
            prompt = engine.chat.encode([system, *request.messages])
            return Writer(engine, cache, prompt, request.max_tokens, check)

        writer = start(request.phase, with_tools=bool(request.tools))
        read, text, cut = len(writer.prompt), None, False
        calls: tuple[ToolCall, ...] = ()
        try:
            if request.schema is not None:
                writer.text = writer.piece(json_rule(request.schema, chars=400, items=8))
            elif not request.tools:
                writer.prose(emit if request.stream else lambda _: None)
            else:
                text = ""  # the frame of a call is nobody's reply, also when it is cut
                calls = Planner(writer, request).plan()
                if not calls and request.may_reply:
                    # With the tools in sight, the model only says that none of them fits.
                    writer, text = start("reply"), None
                    read += len(writer.prompt)
                    writer.prose(emit if request.stream else lambda _: None)
                elif not calls:
                    text = "[]"
        except TooLong:
            cut = True
        return LLMReply(
            text=writer.text if text is None else text,
            tool_calls=calls,
            finish="length" if cut else "stop",
            input_tokens=read,
            output_tokens=len(engine.chat.tokenizer.tokenize_str(writer.text)),
            cost_usd=0.0,
            model=self.model,
        )
