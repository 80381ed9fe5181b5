"""The blocks that chat libraries build a message from: which are its author's words, and which are not.

Only a block that is known to be text counts as words. Whatever is not known counts as a tool's output.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from toolaware._support.json_values import as_json, normalise
from toolaware.history.calls import Call, Output

Fields = dict[str, Any]

# Names are compared as `folded` gives them.
_TEXT = {"text", "inputtext", "outputtext", "textcontent", "refusal"}
_MEDIA = re.compile(r"(?:input|output)?(image|audio|video)(?:url|file)?")
_FILES = {"file", "inputfile", "document", "documenturl", "textplain", "uploadedfile", "binary"}
_FILES |= {"inlinedata", "filedata", "containerupload"}
_RETURNED_FILES = {"binary", "imageurl", "audiourl", "videourl", "documenturl", "uploadedfile"}
_CALLS = {"tooluse", "servertooluse", "mcptooluse", "toolcall", "toolcallchunk", "invalidtoolcall"}
_CALLS |= {"servertoolcall", "servertoolcallchunk", "builtintoolcall", "functioncall", "executablecode"}
_NOT_SAID = _CALLS | {  # thinking, and a library's own markers
    *("thinking", "redactedthinking", "reasoning", "reasoningcontent", "redactedreasoning", "reasoningfile"),
    *("toolapprovalrequest", "stepstart", "cachepoint", "tooladdition", "toolremoval"),
    *("instructiondelta", "instructionbaseline", "modelsettingsdelta", "toolavailabilitydelta"),
}
_UNANSWERED = {"call", "partialcall", "inputstreaming", "inputavailable", "approvalrequested"}
_RESULTS = ("toolresult", "toolreturn", "toolresponse", "functionresponse", "codeexecutionresult")
_CALL_IDS = ("callid", "toolcallid", "tooluseid")
_NAMES = ("toolname", "name", "tooltype")
_ARGUMENTS = ("partialjson", "arguments", "args", "input", "rawinput", "toolkwargs", "action", "operation")
_FAILED = re.compile("error|fail|denied|interrupted|deadline")
_BOOKKEEPING = re.compile(
    r".*(?:metadata|kwargs|usage)|provider.*|lc.*|(?:reasoning|thinking|thought).*|media(?:resolution|processing)"
    r"|(?:invalid)?toolcall(?:s|chunks|id)|functioncall|cachecontrol|promptcachebreakpoint|logprobs|extras"
    r"|stopdetails|container|contextmanagement|failedattempts"
)
_OUTPUT_NAME = re.compile("tool|result|output")


class NoText(Exception):
    """Something that should hold text does not."""


def folded(name: object) -> str:
    """`tool_result`, `tool-result` and `toolResult` are one name."""
    return str(getattr(name, "value", name)).replace("_", "").replace("-", "").lower()


def fields_of(item: Any) -> Fields | None:
    """The fields of a dict or of a library's object, by folded name."""
    if isinstance(item, BaseModel):
        item = item.model_dump()
    elif dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {folded(name): value for name, value in item.items()} if isinstance(item, Mapping) else None


def first(fields: Fields, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def holds_more(fields: Fields, read: set[str]) -> bool:
    """Whether a field that was not `read` holds data, such as sources. An id, a name or a time is none."""
    return any(
        isinstance(value, Mapping | list | tuple) or (isinstance(value, str) and _OUTPUT_NAME.search(name))
        for name, value in fields.items()
        if name not in read and isinstance(value, Mapping | list | tuple | str) and value
        if not _BOOKKEEPING.fullmatch(name)
    )


def call_in(fields: Fields, name: str = "") -> list[Call]:
    """The call that these fields describe, or none if it has no name."""
    inner = fields_of(first(fields, "function", "custom")) or fields  # Chat Completions
    arguments = first(inner, *_ARGUMENTS)
    if arguments is None:  # a provider's own tool
        arguments = {key: inner[key] for key in ("queries", "code") if inner.get(key)}
    name = _label(inner, *_NAMES) or name
    return [Call(_label(fields, *_CALL_IDS, "id"), name, arguments)] if name else []


def result_in(fields: Fields, text: str, *ids: str, failed: bool = False) -> Output:
    """`text` as the result that these fields describe. `ids` are further names for its call's id."""
    typed = [fields_of(fields.get(name)) or {} for name in ("output", "content")]
    states = [first(fields, "status", "state", "outcome")]
    states += [each.get("type") for each in typed if each.keys() & {"value", "errorcode"}]
    states += ["denied" for each in typed if each.get("type") == "execution-denied"]
    failed |= any(_FAILED.search(folded(state)) for state in states)
    failed |= any(fields.get(flag) for flag in ("iserror", "error"))
    return Output(text, True, _label(fields, *_CALL_IDS, *ids), _label(fields, *_NAMES), failed)


def names_a_call(fields: Fields) -> bool:
    return bool(_label(fields, *_CALL_IDS))


def _label(fields: Fields, *names: str) -> str:
    given = next((fields[name] for name in names if fields.get(name) not in (None, "")), "")
    return str(normalise(given, 500)[0])


class Content:
    """What one message's blocks hold. `cites` says that its words rest on something from outside."""

    def __init__(self, blocks: Any = None) -> None:
        self.words: list[str] = []
        self.steps: list[Call | Output] = []
        self.said_after = 0  # how many of the steps stand before its last words
        self.attached: list[str] = []
        self.cites = False
        self.add(blocks)

    @property
    def outputs(self) -> list[Output]:
        return [step for step in self.steps if isinstance(step, Output)]

    def merge(self, other: "Content") -> None:
        """Add what another field of the same message holds, less what both hold."""
        known = set(map(_identity, self.steps))
        self.steps += [step for step in other.steps if _identity(step) not in known]
        if not any(self.words):
            self.words, self.said_after = other.words, other.said_after
        self.attached += other.attached
        self.cites |= other.cites

    def add(self, blocks: Any) -> None:
        for block in blocks if isinstance(blocks, list | tuple) else [blocks]:
            if isinstance(block, str | int | float):
                self._say(_as_text(block))
            elif (fields := fields_of(block)) is None:
                self.steps += [] if block is None else [Output(_as_text(block))]
            elif kind := first(fields, "partkind", "blocktype", "type", "kind"):
                self._add_typed(folded(kind), fields, block)
            else:
                self._add_keyed(fields, block)

    def add_call(self, call: Any) -> None:
        """One of Vercel's tool calls, which holds its own result once it has one."""
        fields = fields_of(call) or {}
        kind, state = str(fields.get("type")), folded(fields.get("state"))
        calls = call_in(fields, kind[5:500] if kind.startswith("tool-") else "")
        self.steps += calls
        result = first(fields, "result", "output", "errortext")
        text = _as_text(call if result is None else result)
        if result is None and state == "approvalresponded":  # it has not run yet
            self.steps.append(Output(text))
        elif result is not None or state not in _UNANSWERED:
            output = result_in({**fields, "output": None}, text)
            output.call = calls[0] if calls else None
            self.steps.append(output)

    def add_file(self, fields: Fields, kind: str = "file") -> None:
        """A picture or a recording is only noted. A document is untrusted, and its text is kept if it is there."""
        source = fields_of(fields.get("source")) or {}
        media_type = str(first(fields, "mediatype", "mimetype", "contenttype"))
        if media := _MEDIA.fullmatch(kind) or _MEDIA.match(media_type):
            self.attached.append(f"[{media[1]}]")
            return
        plain = source.get("data") if source.get("type") == "text" else None
        text = plain or first(source, "text", "content") or first(fields, "text", "content")
        self.attached.append("[file]")
        self.steps.append(Output(output_text(text) or "[file]"))

    def _say(self, words: str) -> None:
        self.words.append(words)
        if words.strip():
            self.said_after = len(self.steps)

    def _add_typed(self, kind: str, fields: Fields, block: Any) -> None:
        if kind in _TEXT:
            self._add_text(fields)
        elif kind == "toolinvocation" and "toolinvocation" in fields:
            self.add_call(fields["toolinvocation"])
        elif "state" in fields and (kind.startswith("tool") or kind == "dynamictool"):
            self.add_call(block)
        elif kind == "file" and (inner := fields_of(fields.get("content"))):  # pydantic-ai wraps it
            self.add_file(inner)
        elif kind in _FILES or _MEDIA.fullmatch(kind):
            self.add_file(fields, kind)
        elif kind.endswith("toolreturn"):
            self.steps.append(result_in({**fields, "content": None}, _returned(fields.get("content"))))
        elif kind == "retryprompt" and fields.get("toolname"):
            self.steps.append(result_in(fields, _as_text(fields.get("content") or block), failed=True))
        elif kind.endswith(("result", "output")):
            text = _result_text(fields, block)
            answers = kind.endswith(_RESULTS) or names_a_call(fields)
            self.steps.append(result_in(fields, text) if answers else Output(text))
        elif kind in _CALLS:
            self.steps += call_in(fields)
            if first(fields, "output", "result") is not None:
                self.steps.append(result_in(fields, _as_text(block), "id"))
        elif kind not in _NOT_SAID or first(fields, "output", "result") is not None:
            self.steps.append(Output(_as_text(block)))

    def _add_text(self, fields: Fields) -> None:
        text = first(fields, "text", "refusal", "content")
        if (inner := fields_of(text)) is not None:  # OpenAI's threads
            fields, text = inner, inner.get("value")
        if not isinstance(text, str):
            raise NoText
        self._say(text)
        self.cites |= holds_more(fields, {"type"})

    def _add_keyed(self, fields: Fields, block: Any) -> None:
        """Bedrock and Gemini name a block's kind by its one key."""
        held = {
            k: v
            for k, v in fields.items()
            if v is not None and (k in _NOT_SAID or not _BOOKKEEPING.fullmatch(k))
        }
        if len(held) != 1:
            self.steps += [Output(_as_text(block))] if held else []
            return
        [(kind, value)] = held.items()
        inner = fields_of(value) or {}
        if kind == "text" and isinstance(value, str):
            self._say("" if fields.get("thought") else value)
        elif kind == "guardcontent" and "grounding_source" not in _as_text(value):
            self.add(
                [
                    {"type": name, **(fields_of(part) or {}), "qualifiers": None}
                    for name, part in inner.items()
                ]
            )
        elif kind == "citationscontent":
            self.add(inner.get("content"))
            self.cites = True
        elif inner and (kind in _FILES or _MEDIA.fullmatch(kind)):
            self.add_file(inner, kind)
        elif kind.endswith(_RESULTS):
            failed = bool((fields_of(inner.get("response")) or {}).get("error"))  # Gemini
            self.steps.append(result_in(inner, _result_text(inner, value), "id", failed=failed))
        elif kind.endswith(("result", "response")):
            self.steps.append(Output(_result_text(inner, value)))
        elif kind in _CALLS:
            self.steps += call_in(inner, "code_execution" if kind == "executablecode" else "")
        elif kind not in _NOT_SAID:
            self.steps.append(Output(_as_text(value if kind == "json" else block)))


def _identity(step: Call | Output) -> tuple[str, ...]:
    return (step.id, step.name, "call") if isinstance(step, Call) else (step.id, step.text)


def output_text(output: Any) -> str:
    """All that a tool gave, be it blocks or data."""
    if not isinstance(output, list | tuple):
        return _as_text(output)
    pieces: list[str] = []
    for block in output:
        try:
            content = Content([block])
            pieces += [*content.words, *(each.text for each in content.outputs)] or content.attached
        except NoText:  # data that only looks like a block
            pieces.append(_as_text(block))
    return "\n".join(filter(None, pieces))


def _returned(value: Any) -> str:
    """What a tool of pydantic-ai's gave. Its model is shown the files in a list, so each is noted as a block is."""
    items = [fields_of(each) or {} for each in value] if isinstance(value, list | tuple) else []
    files = [each for each in items if folded(each.get("kind")) in _RETURNED_FILES]
    return _as_text(value) + "\n[file]" * len(files)


def _result_text(fields: Fields, block: Any) -> str:
    output = fields_of(fields.get("output")) or {}
    if "type" in output and "value" in output:  # Vercel's model messages
        return (output_text if output["type"] == "content" else _as_text)(output["value"])
    if "content" in fields:
        return output_text(fields["content"])
    data = first(fields, "output", "result", "response")
    return _as_text(block if data is None else data)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else as_json(normalise(value)[0])
