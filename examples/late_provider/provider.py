"""A stand-in for such a provider: a job queue on loopback, in front of any model."""

import asyncio
import socket
import uuid
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, HTTPException

from toolaware.dto import Item
from toolaware.llm import LLM, LLMRequest


def job_queue(llm: LLM) -> FastAPI:
    app = FastAPI()
    jobs = app.state.jobs = {}

    async def work(request: LLMRequest) -> dict:
        try:
            *_, reply = [item async for item in llm.generate(request)]
        except Exception as error:
            return {"status": "failed", "error": str(error)}
        return {"status": "done", "reply": reply}

    @app.post("/jobs", status_code=202)
    async def submit(request: LLMRequest, transcript: list[Item]):
        jobs[job := uuid.uuid4().hex] = asyncio.create_task(work(request.with_transcript(transcript)))
        return {"id": job}

    @app.get("/jobs/{job}")
    async def poll(job: str):
        if job not in jobs:
            raise HTTPException(404)
        return jobs[job].result() if jobs[job].done() else {"status": "running"}

    @app.delete("/jobs/{job}")
    async def withdraw(job: str):
        if task := jobs.pop(job, None):
            task.cancel()

    return app


@asynccontextmanager
async def serving(app: FastAPI):
    """Serve on a free port for the block, and give the address."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task
