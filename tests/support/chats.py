"""A conversation with a model that answers as a hosted one does: native calls, or text, whatever the phase."""

import json

from tests.support.turns import NEEDS_TOOLS, SUMMARY, pipeline
from toolaware import Tool
from toolaware.llm import LLMReply, ToolCall

REPLAN, FIND_TOOLS, READ_RESULT = "toolaware.replan", "toolaware.find_tools", "toolaware.read_result"
AGAIN = (REPLAN, {})


def made(name, handler, description="", read_only=True, **properties):
    """A tool whose arguments, given by their JSON types, are all required."""
    schema = {
        "type": "object",
        "properties": {arg: {"type": kind} for arg, kind in properties.items()},
        "required": list(properties),
    }
    return Tool(name, description or name, schema, handler, read_only)


def fillers(count):
    return [made(f"filler.number{n}", lambda: None, f"Look up widget {n}.") for n in range(count)]


def offered(request):
    return [tool.name for tool in request.tools]


class Model:
    """Each planning call takes the next of `rounds`: a list of `(tool, args)`, a text, an exception, or a function
    of the request that gives one. Once they are used up it calls nothing."""

    model = "capable"

    def __init__(self, **members):
        self.rounds, self.calls, self.reply = [], [], "Done."
        vars(self).update(members)

    async def generate(self, request):
        self.calls.append(request)
        if not request.tools:
            fixed = {"router": json.dumps(NEEDS_TOOLS), "summarizer": json.dumps(SUMMARY), "broker": "Notes."}
            yield LLMReply(text=fixed.get(request.phase, self.reply))
            return
        answer = self.rounds.pop(0) if self.rounds else []
        answer = answer(request) if callable(answer) else answer
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, list) and answer:
            yield LLMReply(tool_calls=tuple(ToolCall(*call) for call in answer))
        else:
            yield LLMReply(text=answer or (self.reply if request.may_reply else "NONE"))


class Chat:
    """`past` is "stored", or "own" for a host that keeps the messages as JSON."""

    def __init__(self, tools=(), past="stored", model=None, **keywords):
        self.model, self.history, self._past = model or Model(), [], past
        self.pipeline = pipeline(self.model, tools, **keywords)

    async def say(self, message, *rounds, **keywords):
        self.model.rounds, self.model.calls = list(rounds), []
        past = {"conversation_id": "c"} if self._past == "stored" else {"history": self.history}
        return self._keep(await self.pipeline.run(message, user="ada", **past, **keywords))

    async def approve(self, turn, *ids):
        ids = ids or [step.id for step in turn.pending]
        return self._keep(await self.pipeline.resume(turn.correlation_id, user="ada", approve=list(ids)))

    def _keep(self, turn):
        self.history = [*self.history, *(message.model_dump(mode="json") for message in turn.messages)]
        return turn

    @property
    def phases(self):
        return [call.phase for call in self.model.calls]

    @property
    def planners(self):
        return [call for call in self.model.calls if call.tools]

    @property
    def last(self):
        """The text of the request that the reply came from."""
        return self.model.calls[-1].text
