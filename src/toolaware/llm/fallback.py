"""Several models as one: the next is asked when one fails."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace

from toolaware._support.logs import log
from toolaware.errors import NEVER_HIDDEN, ConfigError, ModelError
from toolaware.llm.failures import attachments_unsupported, unavailable
from toolaware.llm.port import LLM, LLMReply, LLMRequest, Signed, author_of
from toolaware.llm.specs import resolve


class FallbackLLM:
    """Asks each model, a spec or an object, in order. It moves on only while no text has been yielded.

    `timeout` is the seconds that each model but the last has to begin its answer. A refusal is an answer, and
    a `ConfigError` is never hidden. A model that reads no attachments is passed over in a call that has any.

    Its `prompt_set` is the first model's. Each failure is logged as `model_failed`.

    Its `context_window` is the smallest that is known among them.
    """

    def __init__(self, first: str | LLM, *others: str | LLM, timeout: float | None = None) -> None:
        if timeout is not None and not timeout > 0:
            raise ConfigError(f"FallbackLLM: timeout is {timeout}. Pass seconds above 0, or None.")
        self.llms = tuple(map(resolve, (first, *others)))
        self.timeout = timeout
        self.model = _name(self.llms[0])
        providers = {getattr(llm, "provider", None) for llm in self.llms}
        self.provider: str | None = providers.pop() if len(providers) == 1 else None
        self.prompt_set: str | None = getattr(self.llms[0], "prompt_set", None)
        self.reads_attachments = any(map(_reads_attachments, self.llms))
        self.waits_when_busy = all(getattr(llm, "waits_when_busy", True) for llm in self.llms)
        if slow := [seconds for llm in self.llms if (seconds := getattr(llm, "turn_timeout", None))]:
            self.turn_timeout: float = max(slow)

    @property
    def context_window(self) -> int | None:
        """The smallest window that is known, since any model may get the prompt."""
        return min(filter(None, (getattr(llm, "context_window", None) for llm in self.llms)), default=None)

    def price(self, input_tokens: int, output_tokens: int) -> float | None:
        """The dearest model's price, since any may answer; `None` if one is unknown."""
        costs = [llm.price(input_tokens, output_tokens) for llm in self.llms if hasattr(llm, "price")]
        return None if len(costs) < len(self.llms) or None in costs else float(max(costs))

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for llm in self.llms:
                if hasattr(llm, "aclose"):
                    stack.push_async_callback(llm.aclose)

    async def generate(self, request: LLMRequest) -> AsyncIterator[str | LLMReply]:
        errors: list[ModelError] = []
        for position, llm in enumerate(self.llms, 1):
            async with AsyncExitStack() as stack:
                try:
                    if request.attachments and not _reads_attachments(llm):
                        raise attachments_unsupported(f"{_name(llm)} does not declare reads_attachments.")
                    pieces = llm.generate(request)
                    if hasattr(pieces, "aclose"):
                        stack.push_async_callback(pieces.aclose)
                    async with asyncio.timeout(self.timeout if position < len(self.llms) else None):
                        while (piece := await anext(pieces)) == "":
                            pass
                except NEVER_HIDDEN:
                    raise
                except Exception as error:
                    errors.append(_as_model_error(error, llm))
                    log(logging.WARNING, "model_failed", model=_name(llm), code=errors[-1].code)
                    continue
                yield _signed(piece, llm)
                async for piece in pieces:
                    yield _signed(piece, llm)
                return
        # Another attempt is worth making if any one model may recover, and as soon as the first may.
        best = min(errors, key=lambda error: (not error.retryable, error.retry_after or 0))
        message = "Every model failed. " + " | ".join(map(str, errors))
        raise ModelError(message, code=best.code, retryable=best.retryable, retry_after=best.retry_after)


def _name(llm: LLM) -> str:
    return getattr(llm, "model", None) or type(llm).__name__


def _reads_attachments(llm: LLM) -> bool:
    return bool(getattr(llm, "reads_attachments", False))


def _signed(piece: str | LLMReply, llm: LLM) -> str | LLMReply:
    if isinstance(piece, LLMReply):
        return replace(piece, model=piece.model or _name(llm), author=author_of(piece, llm))
    signed = Signed(piece)
    signed.author = author_of(piece, llm)
    return signed


def _as_model_error(error: Exception, llm: LLM) -> ModelError:
    if isinstance(error, ModelError):
        return error
    message = f"{_name(llm)}: {error!r}"
    return unavailable(message) if isinstance(error, TimeoutError | ConnectionError) else ModelError(message)
