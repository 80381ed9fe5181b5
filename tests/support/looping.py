"""A scripted model with a plain loop's habits. It knows none of the library's conventions."""

from toolaware.dto import Reasoning
from toolaware.llm import LLMReply, ToolCall


class Looping:
    """Gives its answers in order to the calls that have tools. An answer is text, a `(name, arguments)`, or a list."""

    model = "looping"
    reads_attachments = True

    def __init__(self, *answers, reasons=False):
        self.answers, self.calls, self._reasons = list(answers), [], reasons

    async def generate(self, request):
        self.calls.append(request)
        if request.schema:
            yield LLMReply(text='{"needs_tools": true, "short_summary": "Summed up."}')
            return
        answer = self.answers.pop(0) if request.tools else "Composed."
        reasoning = Reasoning(maker="looping", data=f"THOUGHT {len(self.calls)}") if self._reasons else None
        if isinstance(answer, LLMReply):
            yield answer
        elif isinstance(answer, str):
            yield LLMReply(text=answer, reasoning=reasoning)
        else:
            calls = answer if isinstance(answer, list) else [answer]
            made = tuple(
                ToolCall(name, arguments, f"call_{at}") for at, (name, arguments) in enumerate(calls)
            )
            yield LLMReply(tool_calls=made, reasoning=reasoning)


def on_the_wire(request):
    """What a provider is sent of the transcript."""
    return [(i.kind, i.text, i.call_id, i.name, i.arguments, i.reasoning) for i in request.transcript]


def starts_with(request, before):
    is_alike = (request.system, request.tools) == (before.system, before.tools)
    return is_alike and on_the_wire(request)[: len(before.transcript)] == on_the_wire(before)


def of_kind(request, kind):
    return [item for item in request.transcript if item.kind == kind]
