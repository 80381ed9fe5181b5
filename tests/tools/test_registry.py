import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.mcp_servers import eventually
from toolaware import ToolContext
from toolaware.errors import ConfigError
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.tool import Tool, tool


def named(name, description=""):
    return Tool(name, description, handler=lambda: None)


class Source:
    def __init__(self, *names):
        self.answer = [named(name) for name in names]
        self.asked = 0
        self.closed = False

    async def list_tools(self):
        self.asked += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    async def aclose(self):
        self.closed = True
        if isinstance(self.answer, Exception):
            raise self.answer


class Shop:
    @tool
    def price(self, item: str): ...


def test_it_takes_tools_functions_methods_and_iterables_in_order():
    registry = ToolRegistry([named("b"), (named(name) for name in "ca"), Shop().price])

    @registry.register
    def double(n: int):
        return 2 * n

    assert double(2) == 4
    assert [each.name for each in registry] == ["b", "c", "a", "price", "double"]
    assert (len(registry), "a" in registry, registry.get("z")) == (5, True, None)


def test_a_clash_names_both_tools_and_adds_nothing():
    def first(): ...
    def second(): ...

    registry = ToolRegistry([tool("x")(first)])
    with pytest.raises(ConfigError, match=r"'x'.*first.*second"):
        registry.register(named("y"), tool("x")(second))
    assert list(registry.snapshot()) == ["x"]


@pytest.mark.parametrize(
    ("item", "remedy"),
    [
        (Shop.price, "from an instance"),
        (Shop, "instance"),
        ("search", "Pass a function"),
        ({"name": "search"}, "Pass a function"),
        (None, "Pass a function"),
        (named("toolaware.plan"), "reserved"),
    ],
)
def test_what_is_not_a_usable_tool_is_refused_with_the_remedy(item, remedy):
    with pytest.raises(ConfigError, match=remedy):
        ToolRegistry([item])


async def test_a_snapshot_is_read_only_and_lasts_until_a_change():
    source = Source("s.a")
    registry = ToolRegistry([named("a"), source])
    await registry.refresh()
    before = registry.snapshot()
    source.answer = list(source.answer)
    await registry.refresh()
    assert registry.snapshot() is before
    with pytest.raises(TypeError):
        before["b"] = named("b")
    registry.unregister("a")
    assert (list(before), list(registry.snapshot())) == (["a", "s.a"], ["s.a"])


async def test_disabling_holds_before_and_across_listings():
    source = Source("s.read", "s.drop")
    registry = ToolRegistry([source])
    assert not registry.is_empty and ToolRegistry().is_empty
    registry.disable("s.drop")
    await registry.refresh()
    source.answer = [named("s.drop"), named("s.new")]
    await registry.refresh()
    assert list(registry.snapshot()) == ["s.new"]
    assert await registry.search("drop") == []
    registry.enable("s.drop")
    assert await registry.search("drop") == [source.answer[0]]


async def test_a_late_clash_is_skipped_with_a_warning(caplog):
    mine, source = named("a"), Source("a", "b", "toolaware.c")
    registry = ToolRegistry([source, mine])
    with caplog.at_level(logging.WARNING):
        await registry.refresh()
    assert list(registry) == [mine, source.answer[1]]
    assert caplog.text.count("tool_skipped") == 2
    source.answer = []
    await registry.refresh()
    assert list(registry) == [mine]


async def test_a_failing_source_costs_only_its_own_tools():
    flaky, steady = Source("f"), Source("s")
    registry, listed = ToolRegistry([flaky, steady]), flaky.answer
    for flaky.answer, names in [(listed, {"f", "s"}), (OSError(), {"s"}), (listed, {"f", "s"})]:
        await registry.refresh()
        assert set(registry.snapshot()) == names
    flaky.answer = ConfigError("set the token")
    with pytest.raises(ConfigError, match="set the token"):
        await registry.refresh()
    await registry.aclose()
    assert flaky.closed and steady.closed


async def test_sources_are_asked_at_the_same_time():
    both = asyncio.Barrier(2)

    class Waiting(Source):
        async def list_tools(self):
            await both.wait()
            return self.answer

    registry = ToolRegistry([Waiting("a"), Waiting("b")])
    await asyncio.wait_for(registry.refresh(), 30)
    assert list(registry.snapshot()) == ["a", "b"]


async def test_a_source_that_turns_slow_holds_no_turn_and_no_other_source(monkeypatch):
    monkeypatch.setattr("toolaware.tools.registry.PATIENCE_SECONDS", 0.05)
    may_answer = asyncio.Event()

    class Slow(Source):
        async def list_tools(self):
            await may_answer.wait()
            return self.answer

    slow, quick = Slow("old"), Source("first")
    registry = ToolRegistry([slow, quick])
    asyncio.get_running_loop().call_later(0.1, may_answer.set)
    await registry.refresh_for(ToolContext(), 30)
    assert set(registry.snapshot()) == {"old", "first"}

    may_answer.clear()
    slow.answer, quick.answer = [named("new")], [named("second")]
    await asyncio.wait_for(registry.refresh_for(ToolContext(), 60), 30)
    assert set(registry.snapshot()) == {"old", "second"}
    may_answer.set()
    await eventually(lambda: "new" in registry)


async def test_search_lists_a_source_only_if_it_never_was():
    source = Source("mail.send")
    registry = ToolRegistry([source])
    assert await registry.search("mail") == await registry.search("send") == source.answer
    assert source.asked == 1


@pytest.mark.parametrize("embedder", [None, lambda texts: [["mail" in t, "mail" not in t] for t in texts]])
def test_tools_come_and_go_while_several_loops_search(embedder):
    registry = ToolRegistry([named("mail"), *(named(f"other{n}") for n in range(50))], embedder)

    async def churn(name):
        for _ in range(30):
            registry.register(named(name, "mail"))
            assert {"mail", name} <= {each.name for each in await registry.search("mail", 10)}
            registry.unregister(name)
            assert name not in {each.name for each in await registry.search("mail", 10)}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(asyncio.run, map(churn, "wxyz")))
