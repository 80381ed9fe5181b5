"""Where a browser comes back to after a sign-in."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from toolaware import User
from toolaware.integrations.fastapi.answers import json_response, published
from toolaware.integrations.fastapi.bodies import ChatResponse
from toolaware.integrations.fastapi.offer import Offer


class SignInRequest(BaseModel):
    url: str = Field(max_length=32_000, description="The whole address that the browser came back to.")


class SignInResponse(BaseModel):
    state: Literal["signed_in", "declined", "failed", "unknown"]
    source: str | None = None
    correlation_id: str | None = None
    turn: ChatResponse | None = None


def add_sign_in(router: APIRouter, offer: Offer, me: Any, host_deps: Any) -> None:
    """`me` and `host_deps` are the router's dependencies. The turn goes on even if the browser leaves."""
    pipeline = offer.pipeline

    @router.get("/sign-in/{issuer}", response_class=PlainTextResponse)
    async def callback(request: Request, issuer: str, who: User = me, deps: Any = host_deps) -> Response:
        """End a sign-in, go on with its turn, and tell the user in a sentence."""
        done = await pipeline.finish_sign_in(
            str(request.url), user=who, deps=deps, llm=await offer.llm(request, who)
        )
        said = pipeline.notices.words(who.locale).say(f"sign_in.{done.state}")
        return PlainTextResponse(said, 400 if done.state in ("failed", "unknown") else 200)

    @router.post("/sign-in/", response_model=SignInResponse)
    async def forwarded(
        request: Request, body: SignInRequest, who: User = me, deps: Any = host_deps
    ) -> Response:
        """The same for a callback that came to a page of your own, which has the user's credentials."""
        done = await pipeline.finish_sign_in(body.url, user=who, deps=deps, llm=await offer.llm(request, who))
        turn = await published(done.turn) if done.turn else None
        return await json_response(done.model_dump(exclude={"turn"}) | {"turn": turn})
