"""Which model serves which call, and how a stored turn names it."""

import asyncio
import uuid
from collections.abc import Iterable, Mapping

from toolaware.errors import ConfigError
from toolaware.llm.port import LLM
from toolaware.llm.specs import resolve
from toolaware.lru import LRU
from toolaware.settings import Settings

PHASES = ("broker", "router", "selector", "summarizer", "composer")


def label(llm: LLM) -> str:
    return str(getattr(llm, "model", None) or type(llm).__name__)


class Models:
    """Resolves specs once, and finds a model again by the name under which a journal or conversation keeps it."""

    def __init__(
        self,
        settings: Settings,
        default: str | LLM | None,
        named: Mapping[str, str | LLM],
        others: Iterable[object],
    ) -> None:
        self._settings = settings
        self.named = dict(named)
        self._own: dict[str, LLM] = {}
        self._lent: LRU[LLM] = LRU(1000)
        self._process = uuid.uuid4().hex[:8]
        default = settings.model if default is None else default
        by_phase = (
            settings.summary_model,
            settings.router_model,
            settings.candidate_model,
            settings.summary_model,
            settings.composer_model,
        )
        self._by_phase = {
            phase: self.get(choice)
            for phase, setting in zip(PHASES, by_phase, strict=True)
            if (choice := setting or default) is not None
        }
        self._default = None if default is None else self.get(default)
        self._configured = [*self._by_phase.values(), *map(self.get, (*named.values(), *others))]  # type: ignore[arg-type]

    def get(self, choice: str | LLM) -> LLM:
        """A model by spec, by its name in `models=`, or by a name that `name_of` gave."""
        if not isinstance(choice, str):
            return resolve(choice)
        choice = self.named.get(choice, choice)
        if not isinstance(choice, str):
            return resolve(choice)
        if choice.startswith("object:"):
            return self._lent.get(choice) or self._like(choice.split(":", 2)[2])
        if choice not in self._own:
            key = self._settings.api_key.get_secret_value() if self._settings.api_key else None
            self._own.setdefault(choice, resolve(choice, base_url=self._settings.base_url, api_key=key))
        return self._own[choice]

    def _like(self, description: str) -> LLM:
        # Falling back to the default could send a local-only conversation to a hosted model.
        alike = {id(llm): llm for llm in self._configured if _describe(llm) == description}
        if len(alike) != 1:
            raise ConfigError(
                f"This turn or conversation uses the model object {description}, which this process does not "
                "have. Pass it as llm=, or list it in ToolAwarePipeline(models={name: model})."
            )
        return next(iter(alike.values()))

    def name_of(self, choice: str | LLM) -> str:
        llm = self.get(choice)
        if isinstance(choice, str):
            return choice
        name = next((name for name, each in self.named.items() if each is llm), None)
        if name is None:
            name = f"object:{self._process}-{id(llm):x}:{_describe(llm)}"
            self._lent.put(name, llm)
        return name

    def for_phase(self, phase: str | None) -> LLM | None:
        return self._by_phase.get(phase or "", self._default)

    async def aclose(self) -> None:
        """Close the models that were made here from specs. The host closes its own."""
        closers = (getattr(llm, "aclose", None) for llm in self._own.values())
        await asyncio.gather(*(close() for close in closers if close), return_exceptions=True)


def _describe(llm: LLM) -> str:
    return f"{type(llm).__name__}({label(llm)})"
