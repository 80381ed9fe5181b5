import gc
import weakref

import pytest

from tests.support.turns import pipeline, scripted
from toolaware import ToolContext, tool


@pytest.mark.parametrize("mode", ["fast", "full"])
async def test_a_turn_is_freed_as_it_ends_with_no_help_from_the_collector(mode):
    class Deps: ...

    @tool(read_only=True)
    async def look(word: str, ctx: ToolContext) -> str:
        ctx.progress("Looking")
        return "See https://example.com/a."

    chat, deps = pipeline(scripted(("look", {"word": "a"})), [look], mode=mode), Deps()
    await chat.run("Look")
    gc.disable()
    try:
        events = [event async for event in chat.stream("Look", deps=deps)]
        held, deps = weakref.ref(deps), None
        assert (events[-1].result.status, held()) == ("completed", None)
    finally:
        gc.enable()
