"""What the host lets a request ask for, and the keywords of the turn that follow from it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from toolaware import StoreUnavailable, ToolAwarePipeline, TurnResult, UnknownConversation, User
from toolaware._support import threads
from toolaware.integrations.fastapi.edge import UPLOADS, WORDS
from toolaware.integrations.fastapi.problems import Problem, admitted
from toolaware.integrations.fastapi.uploads import decoded
from toolaware.integrations.front_ends import File

Narrowing = Callable[[User], Any]


@dataclass(frozen=True)
class Offer:
    pipeline: ToolAwarePipeline
    agents_of: Narrowing | None
    models_of: Narrowing | None
    documents: Callable[..., Any] | None
    file_bytes: int

    async def agents(self, who: User) -> list[str]:
        return await _narrow((a.id for a in self.pipeline.agents.values() if a.active), self.agents_of, who)

    async def models(self, who: User) -> list[str]:
        return await _narrow(self.pipeline.models, self.models_of, who)

    async def check_agent(self, agent_id: str | None, who: User) -> None:
        if agent_id is not None and agent_id not in await self.agents(who):
            raise self._unknown("unknown_agent", who)

    def _unknown(self, code: str, who: User) -> Problem:
        return Problem(404, code, self.pipeline.notices.words(who.locale).say(f"refusal.{code}"))

    async def options(
        self,
        request: Request,
        who: User,
        conversation_id: str,
        files: Sequence[File],
        agent_id: str | None = None,
        model_id: str | None = None,
        may_be_new: bool = False,
    ) -> dict[str, Any]:
        """The keywords of the turn, once every id in the request is known to be this user's to name."""
        await self.check_agent(agent_id, who)
        model, may_be_barred = model_id, model_id is None and self.models_of is not None
        if may_be_barred or not may_be_new:
            # With the store down the turn still answers, and it checks the owner again itself.
            with suppress(StoreUnavailable, *[UnknownConversation] * may_be_new):
                kept = (await self.pipeline.conversations.get(conversation_id, user=who)).model
                model = kept if model is None and kept in self.pipeline.models else model
        if model is not None and model not in await self.models(who):
            raise self._unknown("unknown_model", who)
        uploads, words = request.scope.pop(UPLOADS, None), request.scope[WORDS]
        return {
            "user": who,
            "conversation_id": conversation_id,
            "agent": agent_id,
            "llm": model_id,
            "documents": self.documents,
            "attachments": await decoded(files, uploads, self.file_bytes, words) if files else None,
        }

    async def submit(self, message: str, keywords: dict[str, Any]) -> TurnResult:
        """The request's deps end with it, so the turn gets those of the pipeline's `deps_factory`."""
        correlation_id = await self.pipeline.submit(message, **keywords)
        try:
            return admitted(await self.pipeline.poll(correlation_id, user=keywords["user"]))
        except StoreUnavailable:  # it has started, and a 503 would have the client start it again
            ids = {"correlation_id": correlation_id, "conversation_id": keywords["conversation_id"]}
            return TurnResult.model_validate({**ids, "status": "pending"})


async def _narrow(ids: Iterable[str], allowed_for: Narrowing | None, who: User) -> list[str]:
    if allowed_for is None:
        return list(ids)
    given = await threads.call(allowed_for, who)
    allowed = {given} if isinstance(given, str) else set(map(str, given or ()))
    return [each for each in ids if each in allowed]
