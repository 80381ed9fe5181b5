"""What `http_load.py --beside-a-loop` compares with: its service as a plain loop on the OpenAI SDK.

It streams, and keeps each conversation in PostgreSQL with one read and one insert a turn. It has no guard,
redaction, audit or retry.
"""

import asyncio
import json
import os
import uuid
from contextlib import asynccontextmanager

import psycopg
from fastapi import FastAPI, Header
from fastapi.responses import StreamingResponse
from openai import AsyncOpenAI
from psycopg.types.json import Json
from pydantic import BaseModel

TABLE = """SELECT pg_advisory_xact_lock(1); CREATE TABLE IF NOT EXISTS turns
    (conversation text, user_id text, seq bigserial, items json, PRIMARY KEY (conversation, seq))"""
READ = "SELECT items FROM turns WHERE conversation = %s AND user_id = %s ORDER BY seq"
ADD = "INSERT INTO turns (conversation, user_id, items) VALUES (%s, %s, %s)"
PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOL = {"type": "function", "name": "find_parcel", "description": "Find a parcel.", "parameters": PARAMETERS}


class Body(BaseModel):
    message: str
    conversation_id: str | None = None


def service():
    client, pool = AsyncOpenAI(base_url=os.environ["LOAD_MODEL"], api_key="none"), asyncio.Queue()

    @asynccontextmanager
    async def lifespan(app):
        for _ in range(8):
            pool.put_nowait(await psycopg.AsyncConnection.connect(os.environ["LOAD_STORE"], autocommit=True))
        await execute(TABLE)
        yield

    async def execute(query, *values):
        connection = await pool.get()
        try:
            cursor = await connection.execute(query, values or None)
            return await cursor.fetchall() if cursor.description else None
        finally:
            pool.put_nowait(connection)

    async def turn(body, user):
        ids, conversation = {"correlation_id": str(uuid.uuid4())}, body.conversation_id or str(uuid.uuid4())
        past = [item for [items] in await execute(READ, conversation, user) for item in items]
        new, calls = [{"role": "user", "content": body.message}], True
        while calls:
            asked = {"instructions": "You are a helpful assistant.", "input": past + new, "tools": [TOOL]}
            async for event in await client.responses.create(model="scripted-model", stream=True, **asked):
                if event.type == "response.output_text.delta":
                    yield f"data: {json.dumps({'type': 'text', 'delta': event.delta, **ids})}\n\n"
                elif event.type == "response.completed":
                    response = event.response
            new += [item.model_dump(exclude_none=True) for item in response.output]
            for call in (calls := [item for item in response.output if item.type == "function_call"]):
                output = f"parcel {json.loads(call.arguments)['number']} is with {user}"
                new.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
        await execute(ADD, conversation, user, Json(new))
        result = {
            "status": "completed",
            "reply": response.output_text,
            "conversation_id": conversation,
            **ids,
        }
        yield f"data: {json.dumps({'type': 'done', 'result': result, **ids})}\n\n"

    app = FastAPI(lifespan=lifespan)

    @app.post("/api/chat/stream/")
    async def stream(body: Body, x_user: str = Header()):
        return StreamingResponse(turn(body, x_user), media_type="text/event-stream")

    return app
