"""The two that play the conversations: a textbook loop on the SDK, and the pipeline on its adapter."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

from benchmarks.conversations.stage import Stage
from benchmarks.conversations.text import as_text
from benchmarks.conversations.wire import MODEL, client_of
from toolaware import Agent, Tool, ToolAwarePipeline, ToolRegistry
from toolaware.guards import PermissionGate
from toolaware.llm import OpenAICompatibleLLM

START = datetime(2024, 5, 15, 15, tzinfo=UTC)  # the hour that the airline's policy states
LOOP_SYSTEM = "You are a helpful assistant."


async def run_loop(conversations, registered=None, *, batched):
    """Each conversation's `Outcome` in a loop that sends every tool and message, and has no clock."""
    stage, outcomes = Stage(batched), []
    async with client_of(stage.answer) as client:
        for conversation in conversations:
            stage.begin_conversation(conversation, registered)
            tools = [_definition(row) for row in registered or conversation.tools]
            messages = [{"role": "system", "content": conversation.instructions or LOOP_SYSTEM}]
            for exchange in conversation.exchanges:
                stage.begin_turn(exchange)
                messages.append({"role": "user", "content": exchange.user})
                stage.end_turn(await _loop(client, tools, messages, stage.run_tool))
            outcomes.append(stage.outcome)
    return outcomes


def _definition(row):
    return {"type": "function", "function": {key: row[key] for key in ("name", "description", "parameters")}}


async def _loop(client, tools, messages, run_tool):
    while True:
        # As `tools=`, a thousand schemas would take the SDK a third of a second to walk.
        body = {"model": MODEL, "messages": messages, "extra_body": {"tools": tools}}
        message = (await client.chat.completions.create(**body)).choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = run_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": as_text(result)})


async def run_pipeline(
    conversations,
    registered=None,
    *,
    batched,
    own_history=False,
    stream=False,
    permissions=None,
    open_world=False,
    **keywords,
):
    """Each conversation's `Outcome`. `open_world` makes each group of tools a server. `keywords` are the pipeline's."""
    gate = permissions or PermissionGate(allow=["*"])
    stage, outcomes = Stage(batched, second_planner=gate.cross_check), []
    registry = registered and _registry(registered, stage, open_world)
    async with client_of(stage.answer) as client:
        llm = OpenAICompatibleLLM(MODEL, client=client)
        for conversation in conversations:
            tools = registry or _registry(conversation.tools, stage, open_world)
            chat = Chat(conversation, own_history, stream, llm=llm, tools=tools, permissions=gate, **keywords)
            stage.begin_conversation(conversation, registered)
            outcomes.append(await _play(conversation, chat, stage))
    return outcomes


def _registry(rows, stage, open_world):
    def tool(row):
        async def handler(**arguments):
            return stage.run_tool(row["name"], arguments)

        server = {"open_world": True, "origin": row.get("group")} if open_world else {}
        return Tool(
            row["name"], row["description"], row["parameters"], handler, row.get("read_only", False), **server
        )

    return ToolRegistry(map(tool, rows))


async def _play(conversation, chat, stage):
    async with chat.pipeline:
        for exchange in conversation.exchanges:
            stage.begin_turn(exchange)
            turn = await chat.say(exchange.user)
            while turn.status == "needs_approval":
                reads = [step for step in turn.pending if step.tool_id not in conversation.writes]
                stage.outcome.asked += len(turn.pending) - len(reads)
                stage.outcome.reads_asked += reads
                turn = await chat.approve(turn)
            stage.end_turn(turn.reply, _account(turn))
            await asyncio.sleep(0.002)  # lets a summary that is made beside the turn finish
    return stage.outcome


def _account(turn):
    codes = [step.error_code for step in turn.trace.steps if not step.success]
    return ", ".join([turn.error.code if turn.error else turn.status, *dict.fromkeys(codes)])


class Chat:
    """A host's side of one conversation. Its clock moves a minute with each message."""

    def __init__(self, conversation, own_history, stream, **keywords):
        self._own_history, self._stream = own_history, stream
        self._agent = Agent("assistant", instructions=conversation.instructions)
        self._now, self._history = START, []
        self.pipeline = ToolAwarePipeline(agents=[self._agent], clock=lambda: self._now, **keywords)

    async def say(self, message):
        self._now += timedelta(minutes=1)
        past = {"history": list(self._history)} if self._own_history else {"conversation_id": "conversation"}
        run = self.pipeline.stream if self._stream else self.pipeline.run
        return await self._finished(run(message, user="user", agent=self._agent, **past))

    async def approve(self, turn):
        resume = self.pipeline.resume_stream if self._stream else self.pipeline.resume
        steps = [step.id for step in turn.pending]
        return await self._finished(resume(turn.correlation_id, user="user", approve=steps))

    async def _finished(self, running):
        turn = [event async for event in running][-1].result if self._stream else await running
        self._history += turn.messages
        return turn
