"""A model whose provider takes a job now and answers later."""

import asyncio
from contextlib import suppress

import httpx2
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from toolaware.llm import LLMReply, LLMRequest, ModelError

REPLY = TypeAdapter(LLMReply)


class LateLLM:
    """Submits a job, polls until it is done, and withdraws it if the turn stops waiting."""

    model = provider = "late"
    turn_timeout = 900.0  # for a whole turn, in place of the default; a `timeout` setting wins

    def __init__(self, url: str, poll_seconds: float = 0.5) -> None:
        self._url, self._poll_seconds = url, poll_seconds
        self._tls = httpx2.create_ssl_context()  # slow to make, so the clients share one

    async def generate(self, request: LLMRequest):
        # `messages` are only text. The transcript has the calls and their results.
        body = to_jsonable_python({"request": request, "transcript": request.transcript})
        # A client belongs to one event loop, and a model may be called from several.
        async with httpx2.AsyncClient(base_url=self._url, verify=self._tls) as client:
            try:
                accepted = (await client.post("/jobs", json=body)).raise_for_status()
            except httpx2.HTTPError as error:
                raise ModelError(str(error), retryable=_was_not_taken(error)) from error
            job = f"/jobs/{accepted.json()['id']}"
            try:
                reply = await self._wait(client, job)
            finally:
                with suppress(httpx2.HTTPError):
                    await client.delete(job, timeout=1)
        yield REPLY.validate_python(reply)

    async def _wait(self, client: httpx2.AsyncClient, job: str) -> dict:
        """The turn's deadline ends this. A failed poll is repeated here: the turn would pay for a new job."""
        while True:
            await asyncio.sleep(self._poll_seconds)
            try:
                response = await client.get(job)
            except httpx2.TransportError:
                continue
            if response.status_code == 429 or response.is_server_error:
                continue
            if response.is_error:
                raise ModelError(f"The provider answered {response.status_code} for {job}.")
            state = response.json()
            if state["status"] == "done":
                return state["reply"]
            if state["status"] == "failed":
                raise ModelError(state["error"])


def _was_not_taken(error: httpx2.HTTPError) -> bool:
    """Only then is it safe to submit again."""
    refused = isinstance(error, httpx2.HTTPStatusError) and error.response.status_code in (429, 503)
    return refused or isinstance(error, httpx2.ConnectError)
