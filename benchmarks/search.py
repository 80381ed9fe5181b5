"""Recall, speed and prompt size of tool search.

recall  Recall@5 with the whole catalogue registered. Queries are split by the first byte of the SHA-256 of
        their id: the ranking's constants were chosen on the even half, and the odd half was held out. Plain
        BM25 is k1=1.2, b=0.75 over the same stems and fields, unweighted.
speed   CPU time for BFCL's queries, over BFCL's tools repeated under new names to the size wanted. With
        --local the query goes through the real model, but the tools' vectors are random stand-ins.
bytes   What a whole turn sends to a scripted model, averaged over queries, at 100 and 10,000 tools. The
        100 are an even sample of the catalogue.
"""

import argparse
import asyncio
import hashlib
import json
import math
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean, median, quantiles

from toolaware.tools.registry import ToolRegistry
from toolaware.tools.search.minilm import MiniLM
from toolaware.tools.search.terms import terms
from toolaware.tools.search.words import Fields
from toolaware.tools.tool import Tool

SETS = {"toole": ("toole", "toole_multi"), "bfcl": ("bfcl",)}


def rows(data, name):
    return [json.loads(line) for line in (data / f"{name}.jsonl").read_bytes().splitlines() if line.strip()]


def catalogue(specs, size):
    """`size` tools: an even sample of the specs, or the specs again and again under new names."""
    step = max(1, len(specs) // size)
    for number in range(size):
        copy, row = divmod(number * step, len(specs))
        spec = specs[row]
        name = f"team{copy}.{spec['name']}" if copy else spec["name"]
        yield Tool(name, spec["description"], spec["parameters"], lambda **_: "ok", read_only=True)


def plain_bm25(tools):
    counts = {tool.name: Counter(terms(" ".join(Fields.of(tool)))) for tool in tools}
    average = mean(count.total() for count in counts.values())
    postings = defaultdict(dict)
    for name, count in counts.items():
        damping = 1.2 * (0.25 + 0.75 * count.total() / average)
        for word, n in count.items():
            postings[word][name] = n / (n + damping)

    async def search(query):
        scores = Counter()
        for word in terms(query):
            rarity = math.log(1 + (len(tools) - len(postings[word]) + 0.5) / (len(postings[word]) + 0.5))
            for name, weight in postings[word].items():
                scores[name] += rarity * weight
        return [name for name, _ in scores.most_common(5)]

    return search


def ours(tools, embedder=None):
    registry = ToolRegistry(tools, embedder)

    async def search(query):
        return [tool.name for tool in await registry.search(query)]

    return search


async def recall(data, local):
    print("recall@5, %                  tuning  held out     all")
    for source, query_sets in SETS.items():
        specs = rows(data, f"{source}_tools")
        tools = list(catalogue(specs, len(specs)))
        methods = {"plain BM25": plain_bm25(tools), "default": ours(tools)}
        if local:
            methods["local"] = ours(tools, "local")
        for name in query_sets:
            for method, search in methods.items():
                halves = [], []
                for row in rows(data, f"{name}_queries"):
                    relevant = set(row["relevant"])
                    share = len(relevant.intersection(await search(row["query"]))) / len(relevant)
                    halves[hashlib.sha256(row["id"].encode()).digest()[0] % 2].append(100 * share)
                figures = "".join(f"{mean(part):9.1f}" for part in (*halves, halves[0] + halves[1]))
                print(f"{name:13}{method:13}{figures}", flush=True)


async def cpu_ms(work):
    start = time.process_time()
    await work
    return 1000 * (time.process_time() - start)


async def speed(data, local):
    specs, queries = rows(data, "bfcl_tools"), [row["query"] for row in rows(data, "bfcl_queries")]

    async def report(label, search, asked):
        times = [await cpu_ms(search(query)) for query in asked]
        print(f"{label:34} median {median(times):6.3f} ms, 95% {quantiles(times, n=20)[-1]:6.3f} ms")

    await report("10 tools, default", ours(list(catalogue(specs, 10))), queries)
    start = time.process_time()
    tools = list(catalogue(specs, 10_000))
    made = time.process_time()
    registry = ToolRegistry(tools)
    await registry.search("warm up")
    print(f"10,000 tools: made in {made - start:.2f} s, indexed in {time.process_time() - made:.2f} s")
    await report("10,000 tools, default", registry.search, queries)

    async def change_and_search(query):
        registry.unregister(tools[0].name)
        registry.register(Tool(tools[0].name, query, handler=print))
        await registry.search(query)

    await report("10,000 tools, change and search", change_and_search, queries[::20])
    await report("10,000 tools, plain BM25", plain_bm25(tools), queries[::10])
    if local:
        import numpy as np

        model, random, real = MiniLM(), np.random.default_rng(0), {"warm up", *map(str.strip, queries)}
        search = ours(tools, lambda ts: model(ts) if ts[0] in real else random.normal(size=(len(ts), 384)))
        await search("warm up")
        await report("10,000 tools, local", search, queries[::4])
        texts = [Fields.of(tool).as_prose() for tool in catalogue(specs, 50)]
        print(f"embedding one tool: {await cpu_ms(asyncio.to_thread(model, texts)) / len(texts):.0f} ms")


async def prompt_bytes(data, local):
    from toolaware import ToolAwarePipeline
    from toolaware.guards import PermissionGate
    from toolaware.testing import FakeLLM

    specs, queries = rows(data, "bfcl_tools"), [row["query"] for row in rows(data, "bfcl_queries")][::5]
    sent = {}
    for size in (100, 10_000):
        registry, sizes = ToolRegistry(catalogue(specs, size)), []
        for query in queries:
            llm = FakeLLM(
                router={"needs_tools": True, "rationale": "", "high_level_goal": query},
                selector={"plan_steps": []},
                composer="Done.",
            )
            gate = PermissionGate(allow=["*"])
            async with ToolAwarePipeline(llm=llm, tools=registry, permissions=gate) as pipeline:
                await pipeline.run(query, user="ada")
            sizes.append(sum(len(call.text.encode()) for call in llm.calls))
        sent[size] = mean(sizes)
        print(f"{size:,} tools: {sent[size]:,.0f} bytes a turn, {sent[size] / sent[100]:.2f}x")


if __name__ == "__main__":
    parts = {"recall": recall, "speed": speed, "bytes": prompt_bytes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with toole_*.jsonl and bfcl_*.jsonl")
    parser.add_argument("--local", action="store_true", help='also measure embedder="local"')
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for part in [options.only] if options.only else parts:
        asyncio.run(parts[part](options.data, options.local))
