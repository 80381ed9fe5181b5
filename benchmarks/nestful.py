"""Can NESTFUL's plans be written as toolaware plans, and do they run?

    python -m benchmarks.nestful DATA_FOLDER [--list]

Each `$var1.field$` becomes `{{s1.field}}`, and a scripted model proposes the plan in a whole turn. Every tool is a
stand-in with its published parameter schema, which answers with made-up values in the shape of its published
output schema. A plan runs if every step succeeds; otherwise its first failure is the cause. The second pass drops
the parameter schemas and has each stand-in give whatever fields the plan asks for, which leaves only what the
plan language itself cannot say.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from pathlib import Path

from tests.support.turns import pipeline, scripted
from toolaware import ConfigError, Tool

VARIABLE = re.compile(r"\$(var\d+)((?:\.[^$]+)?)\$")
ARITHMETIC = re.compile(r"[\d\s.()]*(?:\0[\d\s.()]*)?(?:[-+*/][\d\s.()\0]+)+")
SAMPLES = {"integer": 1, "number": 1.5, "boolean": True}


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def sample(schema):
    schema = schema if isinstance(schema, dict) else {}
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("properties") or schema.get("type") == "object":
        return {name: sample(part) for name, part in (schema.get("properties") or {"key": {}}).items()}
    return (
        [sample(schema.get("items"))]
        if schema.get("type") == "array"
        else SAMPLES.get(schema.get("type"), "text")
    )


def translate(value, ids):
    def reference(match):
        fields = (f if re.fullmatch(r"\w+(\[\d+\])*", f) else json.dumps(f) for f in match[2].split(".")[1:])
        return "{{" + ".".join([ids.get(match[1], match[1]), *fields]) + "}}"

    if isinstance(value, dict):
        return {name: translate(item, ids) for name, item in value.items()}
    if isinstance(value, list):
        return [translate(item, ids) for item in value]
    return VARIABLE.sub(reference, value) if isinstance(value, str) else value


def asked_for(text):
    """A result that has every field that the plan's text refers to."""
    result = {"value": "text"}
    for _, path in VARIABLE.findall(text):
        node = result
        for field in path.split(".")[1:]:
            node = node.setdefault(field, {"value": "text"}) if field != "value" else {}
    return result


async def cause(row, catalogue, published):
    """Why this plan does not run, or `None`."""
    steps = [step for step in row["steps"] if step["name"] != "var_result"]
    text = json.dumps(steps, ensure_ascii=False)
    values = [
        v for step in steps for v in step["arguments"].values() if isinstance(v, str) and VARIABLE.search(v)
    ]
    if any(ARITHMETIC.fullmatch(VARIABLE.sub("\0", value)) for value in values):
        return "arithmetic on results, which a reference cannot do (it takes a second round)"
    ids, planned = {}, []
    for number, step in enumerate(steps, 1):
        planned.append((step["name"], translate(step["arguments"], ids)))
        ids[step.get("label")] = f"s{number}"
    if "{{var" in json.dumps(planned):
        return "it names a label that no earlier step has"
    tools = []
    for name in {step["name"] for step in steps}:
        known = catalogue.get((row["subset"], name))
        if published and known is None:
            return "it calls a tool that is not in the catalogue"
        result = sample(known["output_schema"]) if published else asked_for(text)
        try:
            schema = known["parameters"] if published else {}
            tools.append(Tool(name, "", schema, lambda _result=result, **args: _result, read_only=True))
        except ConfigError:
            return "a tool's schema is not valid JSON Schema"
    chat = pipeline(scripted(*planned), tools)
    turn = await chat.run(row["query"], user="ada")
    while turn.status == "needs_approval":  # as when a password goes from one tool to another
        turn = await chat.resume(turn.correlation_id, user="ada", approve=[step.id for step in turn.pending])
    if turn.status == "needs_input":
        return "it leaves out a required argument"
    failed = next((step for step in turn.trace.steps if not step.success), None)
    return failed and {
        "dependency_failed": "it refers to a field that the output schema does not have",
        "invalid_args": "an argument breaks the tool's own schema",
    }.get(failed.error_code, failed.error_code)


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--list", action="store_true", help="name each plan that does not run")
    arguments = parser.parse_args()
    plans = rows(arguments.data / "nestful_plans.jsonl")
    catalogue = {
        (tool["subset"], tool["name"]): tool for tool in rows(arguments.data / "nestful_tools.jsonl")
    }
    for title, published in [("With the published schemas", True), ("With no schemas", False)]:
        causes = {row["id"]: await cause(row, catalogue, published) for row in plans}
        counts = Counter(causes.values())
        print(f"{title}: {counts.pop(None, 0)} of {len(plans)} plans run")
        for why, count in counts.most_common():
            print(f"  {count:3} {why}", *(name for name in causes if arguments.list and causes[name] == why))


if __name__ == "__main__":
    asyncio.run(main())
