"""What the host lets a request ask for, and the keywords of the turn that follow from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from toolaware import (
    ConfigError,
    Message,
    StoreUnavailable,
    ToolAwarePipeline,
    TurnResult,
    UnknownConversation,
    UnknownTurn,
    User,
)
from toolaware._support import threads
from toolaware.integrations.fastapi.edge import UPLOADS, WORDS
from toolaware.integrations.fastapi.problems import Problem, admitted
from toolaware.integrations.fastapi.uploads import decoded
from toolaware.integrations.front_ends import File

Narrowing = Callable[[User], Any]
PerRequest = Callable[[User, Any], Any]


@dataclass(frozen=True)
class Offer:
    pipeline: ToolAwarePipeline
    agents_of: Narrowing | None
    models_of: Narrowing | None
    documents: Callable[..., Any] | None
    file_bytes: int
    per_request: PerRequest | None = None

    async def _hosts_choice(self, request: Request | None, who: User) -> Mapping[str, Any]:
        given = await threads.call(self.per_request, who, request) if self.per_request else None
        given = {} if given is None else given
        if not isinstance(given, Mapping) or given.keys() - {"llm", "instructions"}:
            raise ConfigError(
                'per_request must return {"llm": model, "instructions": text}, or a part of that.'
            )
        if not isinstance(given.get("instructions"), str | None):
            raise ConfigError("The instructions from per_request must be text.")
        return given

    async def llm(self, request: Request | None, who: User) -> Any:
        """The model that the host gives this user's turns, if it does."""
        return (await self._hosts_choice(request, who)).get("llm")

    async def llm_to_resume(self, request: Request, who: User, correlation_id: str) -> Any:
        """That of the turn's own user. An approver's model would be sent a conversation that they may not read."""
        if not (self.per_request and who.roles):
            return await self.llm(request, who)
        try:
            await self.pipeline.poll(correlation_id, user=who)
        except UnknownTurn:
            owners = {each.correlation_id: each.requested_by for each in await self.pipeline.approvals(who)}
            return await self.llm(None, User(owner)) if (owner := owners.get(correlation_id)) else None
        return await self.llm(request, who)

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
        conversation_id: str | None,
        files: Sequence[File],
        agent_id: str | None = None,
        model_id: str | None = None,
        may_be_new: bool = False,
        turn_checks: bool = False,
    ) -> dict[str, Any]:
        """The keywords of the turn, once every id in the request is known to be this user's to name.

        With `turn_checks`, the turn's own read of the conversation tells that, which saves one.
        """
        await self.check_agent(agent_id, who)
        hosts = await self._hosts_choice(request, who)
        llm, kept = hosts.get("llm"), None
        may_be_barred = model_id is None and (self.models_of or self.per_request)
        if conversation_id is not None and (may_be_barred or not (may_be_new or turn_checks)):
            # With the store down the turn still answers, and it checks the owner again itself.
            with suppress(StoreUnavailable, *[UnknownConversation] * may_be_new):
                kept = (await self.pipeline.conversations.get(conversation_id, user=who)).model
        if llm is None:
            llm = await self._picked(who, agent_id, model_id, kept)
        elif model_id is not None:
            raise self._unknown("unknown_model", who)
        uploads, words = request.scope.pop(UPLOADS, None), request.scope[WORDS]
        return {
            "user": who,
            "conversation_id": conversation_id,
            "start_conversation": not turn_checks,
            "agent": agent_id,
            "llm": llm,
            "history": [Message("system", text)] if (text := hosts.get("instructions")) else [],
            "documents": self.documents,
            "attachments": await decoded(files, uploads, self.file_bytes, words) if files else None,
        }

    async def _picked(self, who: User, agent_id: str | None, model_id: str | None, kept: str | None) -> Any:
        """The model of a turn for which the host names none. `kept` is that of its conversation."""
        model = kept if model_id is None and kept in self.pipeline.models else model_id
        if model is not None and model not in await self.models(who):
            raise self._unknown("unknown_model", who)
        if model is None and kept and self.per_request:  # the host gave it once, and its key may be gone
            of_agent = self.pipeline.agents[agent_id].llm if agent_id else None
            return of_agent or self.pipeline.keywords.get("llm") or self.pipeline.settings.model
        return model_id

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
