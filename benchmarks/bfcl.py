"""Tool calls of the local model on the Berkeley Function Calling Leaderboard, with and without the pipeline.

The sample is 150 rows of bfcl_calls.jsonl, drawn with a fixed seed from each category in proportion to its
size. --tuning draws from the other rows. --short takes its first rows that are quick to read, for a slow
machine. Three runs share the weights, the runtime and the scorer:

- baseline: greedy decoding with no constraint, under the tool-calling prompt of the model's card, which is
  read from its repository. Any JSON or Python object with a name counts as a call, tagged or not, and is
  scored as written. A row's system message follows that prompt.
- full, fast: `toolaware.testing.evaluate` in that mode, with default settings and a fixed clock.

"arguments" is the share of rows that expect calls and get exactly those; "no call" is that of the rows that
expect none and get none. Each run keeps its results in --out and resumes there.
"""

import argparse
import ast
import asyncio
import json
import random
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from huggingface_hub import hf_hub_download
from jinja2.sandbox import SandboxedEnvironment

from toolaware import Settings, ToolRegistry
from toolaware.errors import ModelError
from toolaware.llm import LocalLLM
from toolaware.llm.port import LLMRequest, PromptMessage
from toolaware.testing import compare, evaluate
from toolaware.testing.evaluation.cases import Call, read_cases
from toolaware.testing.evaluation.report import Row
from toolaware.testing.evaluation.run import run_cases

SIZE, SEED = 150, 0
RUNS = ("baseline", "full", "fast")
NOW = datetime(2027, 3, 10, 8, tzinfo=UTC)
MAX_TOKENS = 1024
SHORT_CHARS = 1500  # of a row's tools and messages, as JSON


def draw(rows, size):
    """Each category is shuffled and spread evenly over one order, so every start of it is stratified."""
    shuffler, places = random.Random(SEED), {}
    for category in sorted({row["category"] for row in rows}):
        # Of the generator's methods, only random() is the same in every version of Python.
        ids = sorted(
            (shuffler.random(), id) for id in sorted(r["id"] for r in rows if r["category"] == category)
        )
        places |= {id: (n + 0.5) / len(ids) for n, (_, id) in enumerate(ids)}
    return sorted(rows, key=lambda row: (places[row["id"]], row["id"]))[:size]


def sample(folder, tuning=None):
    rows = [
        json.loads(line) for line in (folder / "bfcl_calls.jsonl").read_bytes().splitlines() if line.strip()
    ]
    chosen = draw(rows, SIZE)
    if tuning:
        taken = {row["id"] for row in chosen}
        chosen = draw([row for row in rows if row["id"] not in taken], tuning)
    return [
        {
            **row,
            "expected": [{"name": call["name"], "accepted": call["arguments"]} for call in row["expected"]],
        }
        for row in chosen
    ]


def short(rows, size):
    return [row for row in rows if len(json.dumps([row["tools"], row["messages"]])) <= SHORT_CHARS][:size]


def documented_prompt(repo):
    card = Path(repo) / "README.md" if Path(repo).is_dir() else Path(hf_hub_download(repo, "README.md"))
    found = re.search(r'system_prompt = Template\("""(.*?)"""\)', card.read_text("utf-8-sig"), re.DOTALL)
    if not found:
        raise SystemExit(f"{card} holds no tool-calling prompt as SmolLM2's does. Pass --runs full fast.")
    return found[1]


def _decoded(text):
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return None


def parse(text):
    """Every whole object that names a tool, wherever it stands and whatever is broken around it."""
    calls, start = [], 0
    while (start := text.find("{", start)) >= 0:
        ends = (start + brace.end() for brace in re.finditer("}", text[start:]))
        found, end = next(((v, e) for e in ends if (v := _decoded(text[start:e])) is not None), (None, 0))
        if isinstance(found, dict) and isinstance(found.get("name"), str):
            arguments = found.get("arguments", found.get("parameters"))
            arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
            plain = json.loads(json.dumps(arguments, default=list)) if isinstance(arguments, dict) else {}
            calls.append(Call(name=found["name"], arguments=plain))
            start = end
        else:
            start += 1
    return calls


async def baseline(llm, prompt, cases, results):
    template = SandboxedEnvironment().from_string(prompt)

    async def answer(case):
        # The card builds its list with transformers' get_json_schema, which gives this form.
        tools = json.dumps([{"type": "function", "function": tool.model_dump()} for tool in case.tools])
        system = [template.render(tools=tools), *(m.content for m in case.messages if m.role == "system")]
        messages = tuple(PromptMessage(m.role, m.content) for m in case.messages if m.role != "system")
        request = LLMRequest("baseline", "\n\n".join(system), messages, max_tokens=MAX_TOKENS)
        try:
            *_, reply = [item async for item in llm.generate(request)]
        except ModelError as error:
            return Row(routed=False, calls=[], error=error.code, input_tokens=0, output_tokens=0)
        calls, tokens = (
            parse(reply.text),
            {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
        )
        return Row(routed=bool(calls), calls=calls, **tokens)

    setup = {"model": llm.model, "prompts": prompt}
    return await run_cases(read_cases(cases, ToolRegistry()), results, setup, answer)


async def measure(llm, cases, out, names=RUNS):
    out.mkdir(parents=True, exist_ok=True)
    runs = {}
    for name in names:
        results = out / f"{name}.jsonl"
        if name == "baseline":
            runs[name] = await baseline(llm, documented_prompt(llm.model), cases, results)
        else:
            runs[name] = await evaluate(
                cases, results, llm=llm, settings=Settings(mode=name), clock=lambda: NOW
            )
        print(f"\n{name}\n{runs[name]}", flush=True)
    for name in names:
        if name != "baseline" and "baseline" in runs:
            print(f"\nbaseline (before) and {name} (after)\n{compare(runs['baseline'], runs[name])}")
    return runs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds bfcl_calls.jsonl")
    parser.add_argument("--out", type=Path, default=Path(".cache/bfcl"), help="new, after a change of code")
    parser.add_argument("--tuning", type=int, metavar="ROWS", help="so many rows from outside the sample")
    parser.add_argument("--short", type=int, metavar="ROWS", help="only so many of the short rows")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--repo", default=LocalLLM().model)
    parser.add_argument("--threads", type=int, help="1, with a process for each run, is quickest in all")
    arguments = parser.parse_args()
    if any(rows is not None and rows < 1 for rows in (arguments.tuning, arguments.short)):
        parser.error("--tuning and --short take a number of rows above 0")
    if not (arguments.data / "bfcl_calls.jsonl").is_file():
        parser.error(f"{arguments.data} holds no bfcl_calls.jsonl")
    cases = sample(arguments.data, arguments.tuning)
    cases = short(cases, arguments.short) if arguments.short else cases
    # Rows with the same tools follow each other, so that the model's cache of their prompt is used.
    cases.sort(key=lambda row: sorted(map(str, row["tools"])))
    llm = LocalLLM(arguments.repo, threads=arguments.threads)
    llm.load()
    asyncio.run(
        measure(llm, cases, arguments.out / ("tuning" if arguments.tuning else "sample"), arguments.runs)
    )


if __name__ == "__main__":
    main()
