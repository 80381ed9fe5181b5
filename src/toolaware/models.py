"""Which model serves which call, and how a stored turn names it."""

import asyncio
import uuid
from collections.abc import Mapping
from urllib.parse import quote

from toolaware._support.lru import LRU
from toolaware.errors import ConfigError
from toolaware.llm.port import LLM, label
from toolaware.llm.specs import resolve
from toolaware.settings import Settings

PHASES = ("broker", "router", "selector", "summarizer", "composer")
MAX_LENT = 1000
CHARS_PER_TOKEN = 4  # to judge a prompt before it is sent

NO_MODEL = (
    'No model is set. Pass llm="provider:model" (or "local") to ToolAwarePipeline, or set TOOL_AWARE_MODEL.'
)


def reads_attachments(llm: LLM) -> bool:
    return bool(getattr(llm, "reads_attachments", False))


def price(llm: LLM, input_tokens: int, output_tokens: int = 0) -> float | None:
    cost = getattr(llm, "price", None)
    return cost(input_tokens, output_tokens) if cost else None


class Models:
    """Resolves specs once, and finds a model again by the name under which a journal or conversation keeps it."""

    def __init__(
        self,
        settings: Settings,
        default: str | LLM | None,
        named: Mapping[str, str | LLM],
        of_agents: Mapping[str, str | LLM],
    ) -> None:
        self._settings, self._named = settings, named
        self._own: dict[str, LLM] = {}
        self._configured: dict[str, LLM] = {}  # the objects that every process has, by where they stand
        self._lent: LRU[LLM] = LRU(MAX_LENT, weight=lambda *_: 0)  # the objects are the host's
        self._lent_names: LRU[tuple[LLM, str]] = LRU(MAX_LENT, weight=lambda *_: 0)
        default = settings.model if default is None else default
        summary = settings.summary_model
        by_phase = (
            summary,
            settings.router_model,
            settings.candidate_model,
            summary,
            settings.composer_model,
        )
        self._by_phase = {
            phase: self.get(choice)
            for phase, setting in zip(PHASES, by_phase, strict=True)
            if (choice := setting or default) is not None
        }
        self._default = None if default is None else self.get(default)
        places = {"default": default, **{f"agent {quote(name)}": llm for name, llm in of_agents.items()}}
        for choice in named.values():
            self.get(choice)
        for place, given in places.items():
            if given is not None:
                self._configured[f"object:{place}:{_describe(self.get(given))}"] = self.get(given)
        for llm in self._by_phase.values():  # the first look may load a table, which no turn should wait for
            getattr(llm, "context_window", None)

    def get(self, choice: str | LLM) -> LLM:
        """A model by spec, by its name in `models=`, or by a name that `name_of` gave."""
        llm = self._find(self._named.get(choice, choice) if isinstance(choice, str) else choice)
        if self._settings.max_cost_usd is not None and price(llm, 1) is None:
            raise ConfigError(
                f"max_cost_usd is set, but the price of {label(llm)} is unknown. Build the model with "
                "price=(dollars per million input tokens, per million output tokens), or drop the cap."
            )
        return llm

    def _find(self, choice: str | LLM) -> LLM:
        if not isinstance(choice, str):
            return resolve(choice)
        if choice.startswith("object:"):
            if llm := self._configured.get(choice) or self._lent.get(choice):
                return llm
            # One that looks alike may hold another tenant's key, and the default may be hosted where this is not.
            raise ConfigError(
                f"This turn or conversation uses the model object {choice.split(':', 2)[-1]}, which this process does "
                "not have. Pass it as llm=, or list it in ToolAwarePipeline(models={name: model}) in every process."
            )
        if choice not in self._own:
            key = self._settings.api_key.get_secret_value() if self._settings.api_key else None
            self._own.setdefault(choice, resolve(choice, base_url=self._settings.base_url, api_key=key))
        return self._own[choice]

    def name_of(self, choice: str | LLM) -> str:
        llm = self.get(choice)
        if isinstance(choice, str):
            return choice
        if listed := next(
            (name for name, each in (*self._named.items(), *self._configured.items()) if each is llm), None
        ):
            return listed
        # A name is never given twice: an object's address is, and the next one may hold another tenant's key.
        new = llm, f"object:{uuid.uuid4().hex}:{_describe(llm)}"
        _, name = self._lent_names.get(id(llm)) or self._lent_names.put(id(llm), new)
        self._lent.put(name, llm)
        return name

    def for_phase(self, phase: str | None) -> LLM | None:
        return self._by_phase.get("selector" if phase == "cross_check" else phase or "", self._default)

    async def aclose(self) -> None:
        """Close the models that were made here from specs. The host closes its own."""
        closers = (getattr(llm, "aclose", None) for llm in self._own.values())
        await asyncio.gather(*(close() for close in closers if close), return_exceptions=True)


def _describe(llm: LLM) -> str:
    return f"{type(llm).__name__}({label(llm)})"
