"""What a tool needs from the user, in the reply. Its own words stand in a block, marked as its own."""

from collections.abc import Sequence

from toolaware.dto import FormField, PendingStep
from toolaware.notices.catalogue import Words
from toolaware.redaction.spans import placeholders_in
from toolaware.turn.approval_text import block
from toolaware.turn.notes import tool_name

_AFTER_HOST = str.maketrans("?#", "//")


def user_requests(words: Words, pending: Sequence[PendingStep]) -> str:
    """`pending` are steps that have a request, less their secrets."""
    parts = []
    for step in {step.request.id: step for step in pending if step.request}.values():
        request = step.request
        assert request
        tool, url = tool_name(step.tool_id, step.title), request.url or ""
        source = tool if request.source == step.tool_id else tool_name(request.source, None)
        host = url.partition("//")[2].translate(_AFTER_HOST).partition("/")[0]
        parts.append(words.say(f"request.{request.kind}", source=source, host=f"`{host}`"))
        if text := "\n".join(
            filter(None, [request.message.strip(), *(_line(words, field) for field in request.fields())])
        ):
            parts.append(block(text, "text"))
        if url:  # a link that has lost a secret would lead nowhere
            parts.append(block(url, "text") if placeholders_in(url) else f"<{url}>")
    signs_in = all(step.request and step.request.kind == "sign_in" for step in pending)
    return "\n\n".join([*parts, words.say("request.how_to_sign_in" if signs_in else "request.how")])


def _line(words: Words, field: FormField) -> str:
    text = field.title if field.required else f"{field.title} ({words.say('request.optional')})"
    text += f": {field.description}" if field.description else ""
    text += f" [{' | '.join(field.choices)}]" if field.choices else ""
    return f"- {' '.join(text.split())}"
