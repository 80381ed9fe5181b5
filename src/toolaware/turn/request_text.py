"""What a pause asks of the user: an approval, or what a tool needs.

What a tool or a model gave stands in a block, so that it cannot pose as code's words.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from toolaware._support.json_values import as_json
from toolaware.dto import FormField, PendingStep, Source
from toolaware.notices.catalogue import Words
from toolaware.redaction.spans import placeholders_in
from toolaware.tools.tool import Tool
from toolaware.trust.arguments import fields
from toolaware.turn.journal import Journal
from toolaware.turn.notes import plain, quoted, tool_name

# Controls but the line feed and the tab, line separators, and Unicode's default-ignorable code points.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u00ad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u2028-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff]"
)
_AFTER_HOST = str.maketrans("?#", "//")
_INDENT = "    "


def approval_request(words: Words, journal: Journal, pending: Sequence[PendingStep]) -> str:
    """`pending` are the journal's waiting steps, less their secrets."""
    parts, why = [words.say("approval.lead_by" if journal.role else "approval.lead")], []
    titles = {step.plan.tool_id: step.title for step in journal.steps}
    for step, shown in zip(journal.awaiting, pending, strict=True):
        name = tool_name(shown.tool_id, step.title)
        parts += [*call_in_words(words, shown, step.labels), quoted(step.hosts_reason)]
        if step.secrets_from:
            sources = ", ".join(tool_name(source, titles.get(source)) for source in step.secrets_from)
            parts.append(words.say("approval.secret", sources=sources, tool=name))
        elif shown.secret_args:
            labels = (step.labels.get(as_json([arg]), arg) for arg in shown.secret_args)
            parts.append(
                words.say("approval.hidden", fields=", ".join(f'"{plain(each)}"' for each in labels))
            )
        if step.cause in ("data_out", "after_failure", "repeat"):
            why.append(words.say(f"approval.{step.cause}"))
    if journal.role:
        return "\n\n".join(filter(None, parts))
    why += warning_of_sources(words, pending)
    return "\n\n".join(filter(None, [*parts, " ".join([*dict.fromkeys(why), words.say("approval.how")])]))


def call_in_words(words: Words, step: PendingStep, labels: Mapping[str, str]) -> list[str]:
    """Its tool, its preview and every argument, as paragraphs."""
    lines = "\n".join(_lines(words, step.args, labels))
    return [
        tool_name(step.tool_id, step.title),
        *(block(text, "text") for text in (step.preview, lines) if text),
    ]


def warning_of_sources(words: Words, pending: Sequence[PendingStep]) -> list[str]:
    named = dict.fromkeys(_named(words, source) for step in pending for source in step.sources)
    return [words.say("approval.untrusted", sources=", ".join(named))] if named else []


def _named(words: Words, source: Source) -> str:
    tool = tool_name(source.tool_id or "", source.title)
    return tool if source.kind == "tool" else words.say(f"source.{source.kind}", tool=tool)


def labels_of(tool: Tool, args: dict[str, Any]) -> dict[str, str]:
    """By the JSON of its path, what a person would call each field. Any other key is data, and is shown as it is."""
    labels = {}
    for path, *_, is_declared in fields(tool, args):
        if is_declared:
            label = " ".join(((len(path) == 1 and tool.label(path[0])) or in_words(path[-1])).split())
            labels[path] = label[:1].upper() + label[1:]
    uses = Counter((path[:-1], label) for path, label in labels.items())
    return {as_json(path): label for path, label in labels.items() if label and uses[path[:-1], label] == 1}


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
            filter(None, [request.message.strip(), *(_field(words, field) for field in request.fields())])
        ):
            parts.append(block(text, "text"))
        if url:  # a link that has lost a secret would lead nowhere
            parts.append(block(url, "text") if placeholders_in(url) else f"<{url}>")
    signs_in = all(step.request and step.request.kind == "sign_in" for step in pending)
    return "\n\n".join([*parts, words.say("request.how_to_sign_in" if signs_in else "request.how")])


def _field(words: Words, field: FormField) -> str:
    text = field.title if field.required else f"{field.title} ({words.say('request.optional')})"
    text += f": {field.description}" if field.description else ""
    text += f" [{' | '.join(field.choices)}]" if field.choices else ""
    return f"- {' '.join(text.split())}"


def in_words(name: str) -> str:
    """`new_item_ids` as `new item ids`."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower().split())


def _lines(words: Words, value: Any, labels: Mapping[str, str], path: tuple[str, ...] = ()) -> Iterator[str]:
    """A line for each value. Every further line of one is indented, so that it cannot pass for another's."""
    if isinstance(value, dict):
        for name, item in value.items():
            label = labels.get(as_json([*path, name])) or json.dumps(name, ensure_ascii=False)
            lines = _value(words, item, labels, (*path, name))
            is_short = len(lines) == 1 and not (item and isinstance(item, dict | list))
            yield from [f"{label}: {lines[0]}"] if is_short else [f"{label}:", *(_INDENT + x for x in lines)]
    else:
        for item in value:
            first, *rest = _value(words, item, labels, path)
            yield from (f"- {first}", *(f"  {line}" for line in rest))


def _value(words: Words, value: Any, labels: Mapping[str, str], path: tuple[str, ...]) -> list[str]:
    if value is None or isinstance(value, bool):
        return [words.say(f"value.{json.dumps(value)}")]
    if value in ("", [], {}):
        return [words.say("value.empty")]
    if isinstance(value, dict | list):
        return list(_lines(words, value, labels, path))
    return re.split(r"\r?\n", str(value))


def block(text: str, language: str) -> str:
    """`text` in a form that it can neither leave nor disguise."""
    text = _UNSEEN.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", r"\u007f"), text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
