"""A scripted server that signs its reasoning, and refuses a conversation that does not bring it back rightly.

    with StrictWire("messages", [Answer(calls=[("stock", {})]), "Three."]) as wire:
        llm = wire.llm()

It answers 400 to an unpaired call, to reasoning behind a changed prefix, and to the latest calls without the
reasoning that it gave them. It is stricter than the providers, some of which only answer worse.
"""

import json
from dataclasses import replace
from hashlib import sha256

from tests.support.wire import KEY, Wire, call_id
from toolaware.llm.compatible import GeminiLLM

FLAVOURS = {  # the adapter, and a model's name
    "responses": ("openai", "gpt-6-luna"),
    "messages": ("anthropic", "claude-haiku-5-5"),
    "chat": ("compatible", "routed-model"),
    "deepseek": ("compatible", "deepseek-v4-pro"),
    "gemini": ("gemini", "gemini-3-pro"),
}
THOUGHT = "Privately pondering"  # in all reasoning and every signature
SKIP = "skip_thought_signature_validator"

_NOT_SIGNED = ("cache_control", "prompt_cache_breakpoint", "reasoning_content", "reasoning_details")
_NOT_SIGNED += ("extra_content",)
_REASONING = ("thinking", "redacted_thinking", "reasoning")


class StrictWire(Wire):
    def __init__(self, flavour, script):
        super().__init__(script)
        self.flavour = flavour
        self._given = {}  # by signature: the prefix, the signature before it, and the calls with their ids

    def llm(self, model=None, **options):
        provider, usual = FLAVOURS[self.flavour]
        if provider != "gemini":
            return super().llm(provider, model or usual, **options)
        llm = GeminiLLM(model or usual, api_key=KEY, **options)
        llm._base_url = f"{self.url}/v1beta/openai"  # or every user of this would have to set a variable
        return llm

    def answers(self, request):
        """The entries of each earlier answer in a request."""
        return [answer for _, answer in _answers(request)]

    def signatures(self, request):
        """For each earlier answer in a request, its signature or `None`."""
        return list(map(_signature, self.answers(request)))

    def _answer(self, request):
        self._check_reasoning(request)
        answer = super()._answer(request)
        signature = f"{THOUGHT} {len(self._given)}"
        calls = [(call_id(request, n), given) for n, (_, given) in enumerate(answer.calls)]
        before = next(filter(None, reversed(self.signatures(request))), None)
        self._given[signature] = (_digest(request, _entries(request)), before, calls)
        field = {"chat": "reasoning_details", "gemini": "extra_content"}.get(self.flavour)
        return replace(
            answer, thinking=signature, signature=signature, thinking_in=field or answer.thinking_in
        )

    def _check_reasoning(self, request):
        answers, before = _answers(request), None
        for prefix, answer in answers:
            if signature := _signature(answer):
                assert signature in self._given, "Invalid signature"
                signed, follows, _ = self._given[signature]
                assert signed == prefix, "Invalid signature: the prefix has changed"
                is_gap = self.flavour == "messages" and before not in (None, follows)
                assert not is_gap, "Invalid signature: a thinking block in the middle is missing"
                before = signature
            elif self.flavour == "responses":
                ids = [item.get("id", "") for item in answer]
                assert not any("_call_" in each for each in ids), "Item without its required 'reasoning' item"
            if self.flavour == "deepseek" and request.tools:
                assert "reasoning_content" in answer[0], "`reasoning_content` must be passed back"
            if self.flavour == "gemini" and _calls(answer):
                assert "extra_content" in answer[0]["tool_calls"][0], "A call is missing a thought_signature"
        for prefix, answer in answers[-1:]:
            given = [(signed, calls) for signed, _, calls in self._given.values() if calls]
            assert _signature(answer) or (prefix, _calls(answer)) not in given, "The reasoning was left out"


def shown(request):
    """What the model is shown, in order, less reasoning and cache marks."""
    return _plain([_head(request), *_entries(request)])


def _head(request):
    return [request.body.get(key) for key in ("model", "instructions", "system", "tools")]


def _entries(request):
    return request.body.get("input") or request.body["messages"]


def _answers(request):
    """Each earlier answer's entries, with the digest of all that stands before them."""
    entries, answers, was_answer = _entries(request), [], False
    for at, entry in enumerate(entries):
        is_answer = entry.get("role") == "assistant" or entry.get("type") in ("reasoning", "function_call")
        if is_answer and not was_answer:
            answers.append((_digest(request, entries[:at]), []))
        if was_answer := is_answer:
            answers[-1][1].append(entry)
    return answers


def _digest(request, entries):
    return sha256(json.dumps(_plain([_head(request), *entries])).encode()).digest()


def _plain(value):
    if isinstance(value, list):
        return [
            _plain(each) for each in value if not (isinstance(each, dict) and each.get("type") in _REASONING)
        ]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if key not in _NOT_SIGNED}
    return value


def _parts(value):
    """Every object in an answer, except inside a call's arguments."""
    if isinstance(value, dict):
        yield value
        value = [each for key, each in value.items() if key != "input"]
    for each in value if isinstance(value, list) else ():
        yield from _parts(each)


def _signature(answer):
    keys = ("signature", "encrypted_content", "thought_signature", "reasoning_content")
    found = (part[key] for part in _parts(answer) for key in keys if part.get(key))
    return next((signature for signature in found if signature != SKIP), None)


def _calls(answer):
    calls = []
    for part in _parts(answer):
        if part.get("type") == "tool_use":
            calls.append((part["id"], part["input"]))
        elif part.get("type") in ("function", "function_call"):
            calls.append(
                (part.get("call_id") or part["id"], json.loads(part.get("function", part)["arguments"]))
            )
    return calls
