"""Short ways to set up a whole turn on a scripted model."""

import json
from datetime import UTC, datetime, timedelta

from toolaware import Settings, ToolAwarePipeline
from toolaware.guards import PermissionGate
from toolaware.testing import FakeLLM, Recording, replay

KEY = "a key for tests, thirty-two long or more"
NEEDS_TOOLS = {"needs_tools": True, "rationale": "live data", "high_level_goal": "do as asked"}
NO_TOOLS = {"needs_tools": False, "rationale": "small talk"}
SUMMARY = {"short_summary": "It worked.", "key_facts": [], "links": [], "confidence": 0.9}


def plan(*steps, **fields):
    """A selector's script, from `(tool_id, args)` pairs."""
    return {"plan_steps": [{"tool_id": tool_id, "args": args} for tool_id, args in steps], **fields}


def scripted(*steps, **scripts):
    """A model that plans these steps, or needs no tool if there is neither a step nor a selector."""
    router = NEEDS_TOOLS if steps or "selector" in scripts else NO_TOOLS
    defaults = {"router": router, "selector": plan(*steps), "summarizer": SUMMARY, "composer": "Done."}
    return FakeLLM(**{"broker": "They talked.", **defaults, **scripts})


def pipeline(llm, tools=(), gate=None, **keywords):
    """A pipeline that allows all tools. `gate` adds to its PermissionGate; names of settings go to Settings."""
    settings = {name: keywords.pop(name) for name in list(keywords) if name in Settings.model_fields}
    permissions = PermissionGate(**{"allow": ["*"], **(gate or {})})
    return ToolAwarePipeline(
        llm=llm, tools=tools, permissions=permissions, settings=Settings(**settings), **keywords
    )


def codes(turn):
    return [step.error_code for step in turn.trace.steps]


def phases(llm):
    return [call.phase for call in llm.calls]


def prompt(llm, phase):
    """The text of that phase's last call."""
    return [call.text for call in llm.calls if call.phase == phase][-1]


async def audit_text(pipeline, turn):
    events = await pipeline.audit(turn.correlation_id)
    assert events
    return json.dumps([event.model_dump(mode="json") for event in events], allow_nan=False)


class Clock:
    def __init__(self, now=datetime(2027, 1, 1, 9, tzinfo=UTC)):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, **span):
        self.now += timedelta(**span)


async def assert_replays(pipeline, turn):
    replayed = await replay(
        Recording.from_audit(await pipeline.audit(turn.correlation_id)), pipeline=pipeline
    )
    assert replayed.same, replayed
