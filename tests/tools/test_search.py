import asyncio
import logging
import threading

import pytest

from toolaware.errors import ConfigError
from toolaware.tools.registry import ToolRegistry
from toolaware.tools.search.words import WordIndex
from toolaware.tools.tool import Tool


def named(name, description="", **properties):
    return Tool(name, description, {"properties": properties}, lambda **_: None)


TOOLS = [
    named("calendar.listEvents", "List what is planned"),
    named("send_invoice", "Bill a customer"),
    named("getHTTPStatus", "Check GitHub"),
    named("book", "Réserver un café"),
    named("ship", "", parcel={"properties": {"postCode": {"description": "Of the recipient"}}}),
    named("convert", "", unit={"enum": ["kelvin", 1]}),
    named("zh", "查询城市的天气预报"),
    named("ja", "メールを送信する"),
    named("th", "จองตั๋วเครื่องบิน"),
    named("hi", "मौसम की जानकारी"),
]


async def found(registry, query, *args, **options):
    return [each.name for each in await registry.search(query, *args, **options)]


class Topics:
    """A scripted embedder: one axis for money, one for time, one for the rest."""

    def __init__(self):
        self.seen = []

    def __call__(self, texts):
        self.seen += texts
        axes = [["invoice" in t or "payment" in t, "calendar" in t or "agenda" in t] for t in texts]
        return [[*pair, not any(pair)] for pair in axes]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("my next event", "calendar.listEvents"),
        ("INVOICES", "send_invoice"),
        ("http", "getHTTPStatus"),
        ("github", "getHTTPStatus"),
        ("cafe", "book"),
        ("post codes", "ship"),
        ("recipients", "ship"),
        ("ｋｅｌｖｉｎ", "convert"),
        ("明天北京天气怎么样", "zh"),
        ("田中さんにメールして", "ja"),
        ("ฉันต้องการตั๋วไปเชียงใหม่", "th"),
        ("आज का मौसम", "hi"),
        pytest.param("lorem " * 200_000 + "send the invoice", "send_invoice", id="after a long paste"),
    ],
)
async def test_words_find_the_one_tool_that_has_them(query, name):
    assert await found(ToolRegistry(TOOLS), query) == [name]


@pytest.mark.parametrize("query", ["", "  ", "what is the", "zebra", "(*[\\\x00\ud800"])
async def test_no_match_gives_nothing(query):
    assert await found(ToolRegistry(TOOLS), query) == []


async def test_a_name_counts_more_than_a_description_and_an_exact_name_most():
    registry = ToolRegistry([named("a.log", "refund"), named("b.refund", "log"), named("do")])
    assert await found(registry, "refund") == ["b.refund", "a.log"]
    assert await found(registry, "do") == ["do"]
    assert await found(registry, "do", among=()) == []


@pytest.mark.parametrize("embedder", [None, Topics()])
async def test_permissions_filter_before_the_cut_and_ties_go_by_name(embedder):
    registry = ToolRegistry([named(f"t{n}", "mail") for n in range(999, 99, -1)], embedder)
    assert await found(registry, "mail", 2) == ["t100", "t101"]
    assert await found(registry, "mail", 2, among=frozenset({"t900", "t500", "t700"})) == ["t500", "t700"]
    assert await found(registry, "mail", 0) == []


async def test_a_changed_registry_ranks_like_a_new_one():
    registry, query = ToolRegistry([named("old", "invoice list"), *TOOLS[:5]]), "list invoices, check parcels"
    await registry.search(query)
    registry.unregister("old")
    registry.register(TOOLS[5:])
    assert await found(registry, query) == await found(ToolRegistry(reversed(TOOLS)), query)


@pytest.mark.parametrize(("size", "on_loop"), [(10, True), (600, False)])
async def test_only_a_large_index_leaves_the_loop(monkeypatch, size, on_loop):
    threads, add = set(), WordIndex.add
    monkeypatch.setattr(WordIndex, "add", lambda *args: threads.add(threading.get_ident()) or add(*args))
    await ToolRegistry(named(f"t{n}") for n in range(size)).search("mail")
    assert (threads == {threading.get_ident()}) is on_loop


async def test_an_embedder_finds_by_meaning_and_embeds_each_tool_once():
    topics = Topics()
    registry = ToolRegistry(TOOLS, topics)
    assert await asyncio.gather(*(found(registry, "payment") for _ in range(5))) == [["send_invoice"]] * 5
    assert len(topics.seen) == len(TOOLS) + 5
    topics.seen.clear()
    registry.unregister("ship")
    registry.register(named("ship", "payment on delivery"))
    registry.disable("calendar.listEvents")
    assert await found(registry, "agenda") == []
    registry.enable("calendar.listEvents")
    assert await found(registry, "agenda") == ["calendar.listEvents"]
    assert topics.seen == ["ship: payment on delivery", "agenda", "agenda"]


async def test_a_cancelled_search_leaves_the_embedding_to_the_next():
    started, topics = asyncio.Event(), Topics()

    async def embed(texts):
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return topics(texts)

    registry = ToolRegistry(TOOLS, embed)
    first, second = (asyncio.create_task(found(registry, "payment")) for _ in range(2))
    await started.wait()
    first.cancel()
    assert await second == ["send_invoice"]


@pytest.mark.parametrize("fault", [lambda t: 1 / 0, lambda t: [], lambda t: [[float("nan")]] * len(t)])
async def test_a_failing_embedder_falls_back_to_words_until_it_recovers(fault, caplog):
    embedders = [Topics(), fault]
    registry = ToolRegistry(TOOLS, lambda texts: embedders[-1](texts))
    with caplog.at_level(logging.WARNING):
        assert await found(registry, "bill") == ["send_invoice"]
    assert "embedder_failed" in caplog.text
    embedders.pop()
    assert await found(registry, "payment") == ["send_invoice"]


def test_an_unknown_embedder_is_refused():
    with pytest.raises(ConfigError, match='"local", or a function'):
        ToolRegistry(embedder="openai")


async def test_a_refused_download_names_the_remedy(monkeypatch):
    def refuse(*_):
        raise OSError("403")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(ConfigError, match="HF_HOME"):
        await ToolRegistry(TOOLS, "local").search("bill")


@pytest.mark.heavy
async def test_the_local_model_finds_a_tool_that_shares_no_word():
    tools = [named("forecast", "Get the weather"), *TOOLS[:3]]
    assert await found(ToolRegistry(tools), "will it rain?") == []
    registry = ToolRegistry(tools, "local")
    assert await found(registry, "will it rain?", 1) == ["forecast"]
    assert await found(registry, "will it rain? " * 500, 1) == ["forecast"]
