"""A model of the host's own needs only `generate`. The models here are scripted."""

from toolaware import ToolAwarePipeline, tool
from toolaware.dto import Item
from toolaware.guards import PermissionGate
from toolaware.llm import LLMReply, LLMRequest, PromptMessage, ToolCall


@tool(name="clock.now", read_only=True)
def now() -> str:
    """The time."""
    return "half past nine"


class TextOnly:
    async def generate(self, request):
        if "half past nine" in request.text:
            yield LLMReply("It is 9:30.")
        else:
            assert "clock.now: The time." in request.text
            yield LLMReply(tool_calls=(ToolCall("clock.now", {}),))


async def test_a_model_that_takes_only_text_reads_its_tools_and_their_results_there():
    pipeline = ToolAwarePipeline(llm=TextOnly(), tools=[now], permissions=PermissionGate(allow=["*"]))
    turn = await pipeline.run("What time is it?")
    assert (turn.reply, [step.tool_id for step in turn.trace.steps]) == ("It is 9:30.", ["clock.now"])


def test_a_request_takes_another_transcript():
    request = LLMRequest("selector", "Pick tools.", (PromptMessage("user", "What time is it?"),))
    call = Item(kind="call", call_id="c1", name="clock.now")
    result = Item(kind="result", call_id="c1", text="12:00", status="success")
    request = request.with_transcript([*request.transcript, call, result])
    assert [item.kind for item in request.transcript] == ["user", "call", "result"]
    assert "12:00" in request.text
