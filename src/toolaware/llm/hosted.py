"""What the adapters for hosted models share. Each adds a client, a request body and a reading of the answer.

Calls go through the SDK client's public `post` as plain JSON. Authentication, proxies and stream decoding
stay the SDK's, while its walk over typed parameters and its building of response models are skipped.
"""

import asyncio
import inspect
import json
import logging
import os
import re
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar
from zlib import crc32

from toolaware._support import dns, event_loop, web
from toolaware._support.json_schema import Json
from toolaware._support.logs import log
from toolaware.errors import ConfigError, ModelError
from toolaware.llm import failures, options, prices, schema_calls
from toolaware.llm.clients import LoopClients
from toolaware.llm.dialogue import Dialect, Dialogue, Step, uses_tools
from toolaware.llm.drafts import Draft
from toolaware.llm.llama_cpp import LlamaCpp
from toolaware.llm.port import LLMReply, LLMRequest
from toolaware.llm.prices import Tokens
from toolaware.llm.providers import provider_of

LAST_EVENTS_SECONDS = 3.0  # for what may follow a whole answer, such as its usage
DENSE_CHARS_PER_TOKEN = 3

_ROOM = "room for reasoning"
_NEED_TOOLS = ("tool_choice", "parallel_tool_calls", "max_tool_calls")  # refused in a request with none
_ABOUT_REASONING = re.compile(r"signature|thinking|encrypted.content|reasoning", re.I)
_ABOUT_FORMAT = re.compile(
    r"schema|grammar|structured.output|(response|text|output)[\W_]{1,4}(format|config)", re.I
)
_ABOUT_ONE_SCHEMA = re.compile(r"\bschema|grammar|\benum|keyword", re.I)
_NO_SUCH_FIELD = re.compile(r"support|unavailable|unknown|unrecog|not (permitted|allowed)", re.I)


class HostedLLM(ABC):
    provider: str
    """The provider's name in OpenTelemetry's conventions for generative AI."""
    thinking_tokens = 25_000
    """Added to a request's `max_tokens`, because hidden reasoning is counted against the same limit."""
    reads_attachments = True
    parses_reasoning = False
    """Whether the server has sent reasoning apart from the answer's text."""

    _sdk_name: ClassVar[str]
    _path: ClassVar[str]
    _if_not_found: ClassVar[str] = ""  # the remedy, where the server does not know that path
    _seller: str  # as genai-prices knows it
    _plain_keys: ClassVar[bool] = False
    _gapless: ClassVar[bool] = False
    _call_id = r"[A-Za-z0-9_-]{1,64}"
    _options: ClassVar[Json] = {"max_retries": 0}
    # Parameters that a call can do without, each with the words by which a server refuses it.
    _optional: ClassVar[Mapping[str, str]] = {}
    _format: ClassVar[str] = ""  # the parameter that holds the answer's schema, which is optional too
    # The names of the output limit, where a call without one may use all that is left of the context.
    _limits: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        price: tuple[float, float] | None = None,
        params: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        context_window: int | None = None,
        prompt_set: str | None = None,
        tool_calling: str | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(model, str) or not model.strip():
            raise ConfigError(f"{name} needs the provider's id for a model as its first argument.")
        if client is not None and not inspect.iscoroutinefunction(getattr(client, "post", None)):
            raise ConfigError(f"{name}: client= takes an async client of the {self._sdk_name} package.")
        if client is not None and (base_url or api_key):
            raise ConfigError(
                f"{name}: a client has its own base_url and api_key. Pass it or them, not both."
            )
        if base_url and not re.fullmatch(r"https?://[^\s/]\S*", base_url := str(base_url).strip()):
            raise ConfigError(f"{name}: the base URL must be like http://HOST:PORT/v1 or https://HOST/v1.")
        self.model = model
        self.prompt_set = options.checked_prompt_set(prompt_set, f"{name}: prompt_set=")
        self.tool_calling = options.checked_tool_calling(tool_calling, f"{name}: tool_calling=")
        self._price = options.checked_price(price, f"{name}: price=")
        self._params = options.checked_params(params, f"{name}: params=")
        self._max_tokens = options.checked_tokens(max_tokens, f"{name}: max_tokens=")
        self._window = options.checked_tokens(context_window, f"{name}: context_window=")
        self._servers_window: int | None = None
        self._base_url, self._api_key, self._client = base_url or None, api_key, client
        self._clients = LoopClients(name, closes=client is None)
        self._refused: frozenset[str] = frozenset()
        self._refused_schemas: deque[Mapping[str, Any] | None] = deque(maxlen=256)
        self._servers_limit: int | None = None
        self._sdk: Any = None
        self._llama_cpp = LlamaCpp()
        self._configure()
        self.provider = provider_of(client, self._base_url) or self.provider

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @property
    def context_window(self) -> int | None:
        """Tokens for prompt and answer together: as given or as the server has said, else as listed."""
        if self._window or self._servers_window:
            return min(filter(None, (self._window, self._servers_window)))
        entry = prices.listing(self.model, self._seller)
        return None if entry is None else entry.context_window

    def price(self, input_tokens: int, output_tokens: int) -> float | None:
        """US dollars for a call with nothing cached, or `None` if the model's price is unknown."""
        return self._cost(Tokens(input_tokens, output_tokens))

    async def aclose(self) -> None:
        """Close the clients that this object made. It can still be used, and then makes new ones."""
        await self._clients.aclose()

    async def generate(self, request: LLMRequest) -> AsyncIterator[str | LLMReply]:
        if self.tool_calling != "schema":
            try:
                async with aclosing(self._generate(request)) as items:
                    async for item in items:
                        yield item
                return
            except ModelError as error:
                if error.code != "tools_unsupported" or self.tool_calling == "native":
                    raise
                if not uses_tools(request):
                    raise
                self.tool_calling = "schema"
        # Such a model's template has no place for earlier calls and results either, so they go as text.
        request = replace(request, messages=tuple(request.messages))
        answer = schema_calls.answer(request, self._generate) if request.tools else self._generate(request)
        async with aclosing(answer) as items:
            async for item in items:
                yield item if isinstance(item, str) else replace(item, reasoning=None)

    async def _generate(self, request: LLMRequest) -> AsyncGenerator[str | LLMReply, None]:
        client = await self._clients.get(self._open)
        await event_loop.pace()
        draft, dialogue = Draft(), None
        try:
            dialogue = Dialogue(request, self._dialect())
            answer = await self._send(client, request, dialogue)
            if request.stream:
                async with aclosing(self._read_stream(answer, request, client, draft)) as pieces:
                    async for piece in pieces:
                        yield piece
            else:
                await self._llama_cpp.check(request, client, self.model, self._options)
                await self._read_body(answer, draft)
            if not draft.complete:
                raise failures.unavailable("the answer ended before it was complete")
        except Exception as error:
            # A connection that breaks after the terminal event has lost no part of the answer.
            whole = draft.complete and failures.is_broken_connection(error, self._sdk)
            if dialogue is None or not (whole or draft.take_error(failures.fields(error), request)):
                raise self._failure(error, client, request, dialogue) from None  # the cause may quote the key
        try:
            draft.settle(request)
        except ModelError as error:
            raise self._failure(error, client, request, dialogue) from None
        tokens = self._tokens(draft.usage)
        yield LLMReply(
            "".join(draft.text),
            tuple(map(dialogue.restore, draft.calls)),
            draft.finish,
            tokens.input,
            tokens.output,
            self._cost(tokens) if any(tokens) else None,
            self.model,
            tokens.cache_read,
            self._reasoning_tokens(draft.usage),
            dialogue.bind(self._reasoning(draft)),
            tokens.cache_write,
            draft.model,
        )

    async def _read_stream(
        self, answer: Any, request: LLMRequest, client: Any, draft: Draft
    ) -> AsyncGenerator[str, None]:
        async with aclosing(getattr(answer, "response", answer)) as response:
            await self._llama_cpp.check(request, client, self.model, self._options)
            if (body := await _plain_json(response)) is not None:
                await self._read_body(body, draft)
                return
            async with aclosing(self._events(answer)) as events:
                while (event := await _next_event(events, draft)) is not None:
                    draft.take_model(event)
                    if piece := self._read_event(event, draft):
                        self.parses_reasoning |= draft.has_reasoned
                        draft.text.append(piece)
                        yield piece

    async def _read_body(self, body: Json, draft: Draft) -> None:
        if body.get("error"):
            raise failures.Reported(body["error"])
        await event_loop.pace()
        draft.take_model(body)
        self._read_whole(body, draft)

    def _open(self) -> Any:
        """The client, after the slow imports. Runs in a thread."""
        sdk = import_module(self._sdk_name)
        import_module("anyio._backends._asyncio")  # which the first request would load on the event loop
        self.price(0, 0)
        self._sdk = sdk
        client = self._client or self._connect()
        # The first request would look this up on the loop's default executor, which the host may have filled.
        if look_up := getattr(import_module(f"{self._sdk_name}._base_client"), "get_platform", None):
            vars(client)["_platform"] = look_up()
        return client

    def _new_client(self, kind: Any, **keywords: Any) -> Any:
        from urllib.request import getproxies

        from toolaware.llm.transport import Transport

        client = self._sdk.DefaultAsyncHttpxClient
        httpx = sys.modules[client.__base__.__module__.partition(".")[0]]  # or httpx2, as the SDK has
        has_proxy = getproxies().keys() & {"http", "https", "all"}
        how = {"verify": web.tls_context()} if has_proxy else {"transport": Transport(httpx)}
        http = dns.own_lookups(client(**how, event_hooks={"response": [self._llama_cpp.notice]}))
        return kind(**{"base_url": self._base_url, **keywords}, max_retries=0, http_client=http)

    def _key(self, *variables: str) -> str | None:
        """The key that was passed, or else the first of these variables that is set."""
        keys = (self._api_key, *map(os.environ.get, variables))
        key = next((key.strip() for key in keys if key and key.strip()), None)
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError(f"The API key for {self!r} holds a character that no key has. Copy it again.")
        return key

    def _no_key(self, variable: str) -> ConfigError:
        return ConfigError(f"{self!r} has no API key. Set {variable}, or pass api_key=.")

    def _dialect(self) -> Dialect:
        server = crc32(f"{self._seller} {self._path}".encode())  # an address may hold a password
        maker = f"{self.provider}:{self.model}@{server:08x}"
        return Dialect(maker, self._call_id, self._plain_keys, self._gapless, self._tool, self._replay)

    def _limit(self, request: LLMRequest) -> int:
        """The output limit. Room for reasoning goes only as far as the server is known to allow."""
        if self._max_tokens:
            return self._max_tokens
        limit = request.max_tokens + self.thinking_tokens
        if window := self._servers_window or self._window:
            limit = min(limit, window - len(request.text) // DENSE_CHARS_PER_TOKEN)
        return max(min(limit, self._servers_limit or limit), request.max_tokens)

    async def _send(self, client: Any, request: LLMRequest, dialogue: Dialogue) -> Any:
        """Post the request. What the server refuses, and a call can do without, is left out from then on.

        An output limit that does not fit the context is left out of this call: the server's own is lower.
        So is reasoning that the server does not accept.
        """
        refused, limit, unlimited = self._refused, self._limit(request), False
        if request.schema in self._refused_schemas:
            refused |= {self._format}
        complaints: dict[str, str] = {}  # believed only once a call without their subject has passed
        while True:
            body = options.merged(self._body(request, dialogue, refused, limit), self._extras(refused))
            for name in () if dialogue.tools else _NEED_TOOLS:
                body.pop(name, None)
            for name in self._limits:
                too_high = self._servers_window and (body.get(name) or 0) >= self._servers_window
                if unlimited or too_high:
                    body.pop(name, None)
            try:
                answer = await self._post(client, body, request.stream, self._options_for(client, request))
            except self._sdk.APIStatusError as error:
                if "failed_generation" in failures.fields(error):
                    raise
                said, is_invalid = str(failures.account(error)), error.status_code in (400, 422)
                if is_invalid and (window := failures.window_in(said)):
                    self._servers_window, unlimited = window, True
                    if not body.keys() & self._limits:
                        raise
                elif is_invalid and (named := self._objections(said, body) - refused):
                    refused |= named
                    complaints |= dict.fromkeys(named, said)
                elif self._has_room(request, limit) and failures.refuses_limit(said, error.status_code):
                    limit, complaints[_ROOM] = _lowered(limit, request.max_tokens, said), said
                elif not (is_invalid and _ABOUT_REASONING.search(said) and dialogue.drop_reasoning()):
                    raise
            else:
                for name, said in complaints.items():
                    self._remember(name, said, request, limit)
                return answer

    def _has_room(self, request: LLMRequest, limit: int) -> bool:
        """Whether the limit holds room for reasoning, which the developer did not ask for."""
        return not self._max_tokens and limit > request.max_tokens

    def _remember(self, name: str, said: str, request: LLMRequest, limit: int) -> None:
        """Spare later calls this refusal, but take from them nothing that only this one could not have."""
        if name == _ROOM:
            if failures.is_too_long(said):
                return
            self._servers_limit, name = limit, f"an output limit above {limit}"
        elif name == self._format and _is_about_one_schema(said):
            self._refused_schemas.append(request.schema)
            name = f"a schema of the {request.phase}"
        else:
            self._refused |= {name}
        log(logging.WARNING, "parameter_refused", model=self.model, parameter=name)

    def _objections(self, message: str, body: Json) -> set[str]:
        """What a server's refusal names that the next body can do without."""
        named = {name for name, words in self._optional.items() if re.search(words, message)}
        if _ABOUT_FORMAT.search(message):
            named.add(self._format)
        return named & body.keys()

    def _options_for(self, client: Any, request: LLMRequest) -> Json:
        """The HTTP client times the silence, so that a ping which the SDK swallows counts as a sign of life."""
        if not (request.stream and request.idle_timeout):
            return self._options
        connect, read = (getattr(client.timeout, step, client.timeout) for step in ("connect", "read"))
        seconds = min(request.idle_timeout, read or request.idle_timeout)
        return self._options | {"timeout": self._sdk.Timeout(seconds, connect=connect)}

    def _extras(self, refused: frozenset[str]) -> Json:
        """What the developer adds to each body."""
        return self._params

    async def _post(self, client: Any, body: Json, stream: bool, options: Json) -> Any:
        if not stream:
            return await self._post_json(client, body, options, cast_to=object)
        how = {"cast_to": object, "stream": True, "stream_cls": self._sdk.AsyncStream[object]}
        return await self._post_json(client, {**body, "stream": True}, options, **how)

    async def _post_json(self, client: Any, body: Json, options: Json, **how: Any) -> Any:
        try:
            return await client.post(self._path, body=body, options=options, **how)
        except UnicodeEncodeError:  # a lone surrogate, which UTF-8 cannot carry; nothing was sent
            body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
            return await client.post(self._path, body=body, options=options, **how)

    async def _events(self, answer: Any) -> AsyncGenerator[Json, None]:
        async with answer:
            await event_loop.pace()
            async for event in answer:
                yield event

    def _failure(
        self, cause: Exception, client: Any, request: LLMRequest, dialogue: Dialogue | None
    ) -> ModelError:
        error = failures.translate(cause, self._sdk)
        if request.attachments and failures.refuses_attachments(error):
            error = failures.attachments_unsupported(str(error))
        elif self._if_not_found and failures.is_unknown_path(error):
            error = ModelError(f"{self._if_not_found} {error}")
        message = dialogue.unquoted(str(error)) if dialogue else str(error)
        for name in ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token"):
            if isinstance(secret := getattr(client, name, None), str) and secret:
                message = message.replace(secret, "[key]")
        message = f"{self!r}: {message[: failures.MAX_MESSAGE]}"
        return ModelError(message, code=error.code, retryable=error.retryable, retry_after=error.retry_after)

    def _cost(self, tokens: Tokens) -> float | None:
        if self._price is not None:
            return (tokens.input * self._price[0] + tokens.output * self._price[1]) / 1e6
        entry = prices.listing(self.model, self._seller)
        return None if entry is None else prices.cost(entry, tokens)

    def _configure(self) -> None:  # noqa: B027
        """Settle what depends on the constructor's arguments."""

    @abstractmethod
    def _connect(self) -> Any:
        """A new SDK client. Runs in a thread."""

    @abstractmethod
    def _tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def _body(self, request: LLMRequest, dialogue: Dialogue, refused: frozenset[str], limit: int) -> Json: ...

    @abstractmethod
    def _read_whole(self, answer: Json, draft: Draft) -> None: ...

    @abstractmethod
    def _read_event(self, event: Json, draft: Draft) -> str | None:
        """Take in one event of a stream, and return the text that it adds."""

    @abstractmethod
    def _tokens(self, usage: Json) -> Tokens: ...

    @abstractmethod
    def _reasoning_tokens(self, usage: Json) -> int: ...

    @abstractmethod
    def _reasoning(self, draft: Draft) -> Any:
        """What must go back with this answer in later requests, as plain JSON, if anything."""

    @abstractmethod
    def _replay(self, data: Any, step: Step) -> Any:
        """That, as it is sent with `step`, or `None`. A host may have kept it, so it can have any shape."""


def _lowered(limit: int, least: int, said: str) -> int:
    """The output limit to try next: the highest lower one that a refusal names, or else half."""
    named = (number for number in map(int, re.findall(r"\b\d{4,6}\b", said)) if least <= number < limit)
    return max(named, default=max(limit // 2, least))


def _is_about_one_schema(said: str) -> bool:
    return bool(_ABOUT_ONE_SCHEMA.search(said) or not _NO_SUCH_FIELD.search(said))


async def _next_event(events: AsyncIterator[Json], draft: Draft) -> Json | None:
    """`None` at the end, or if a server keeps the stream open after a whole answer."""
    if not draft.complete:
        return await anext(events, None)
    with suppress(TimeoutError):
        async with asyncio.timeout(LAST_EVENTS_SECONDS):
            return await anext(events, None)
    return None


async def _plain_json(response: Any) -> Any:
    """The body from a server that was asked for a stream and has answered in one piece, else `None`."""
    if response.headers.get("content-type", "").startswith("application/json"):
        with suppress(ValueError):  # a stream after all, under the wrong type
            return json.loads(await response.aread())
    return None
