"""The scripted model, in a process of its own. It answers each request from that request alone.

It prints its URL. Each line read then sets the seconds that a call takes, and is answered with the calls and
bytes since the last one. `Wire` refuses to call a tool that the request did not offer.
"""

import json
import re
import sys
import uuid

from benchmarks.peers.workload import CASES, REPLY, orders, tracking
from tests.support.wire import Answer, Wire, _render

PATTERNS = {
    case: re.compile(re.sub(r"\\\{\d\\\}", r"(\\d+)", re.escape(text))) for case, (text, _) in CASES.items()
}
SEARCHES = {"search_tools": {"queries": ["order status"]}, "tool_search": {"query": "order status"}}
FIND_TOOLS = "toolaware_find_tools"


def answer(request):
    body = request.body
    said = json.dumps(body["input"])
    case, number = next((c, int(found[1])) for c, p in PATTERNS.items() if (found := p.search(said)))
    missing = [order for order in orders(case, number) if tracking(order) not in said]
    # A tool is also offered if a search added it, or left it to the provider's own search, which costs nothing here.
    added = [
        tool for item in body["input"] if item.get("type") == "additional_tools" for tool in item["tools"]
    ]
    body["tools"] = [tool for tool in (*body.get("tools", ()), *added) if "name" in tool]
    fields = (request.schema or {}).get("properties", ())
    if "needs_tools" in fields:
        return {
            "needs_tools": bool(missing),
            "rationale": "It is about orders.",
            "high_level_goal": "order status",
        }
    if not missing:
        summary = {
            "short_summary": f"Order {number} has shipped.",
            "key_facts": [],
            "links": [],
            "confidence": 1,
        }
        return summary if "short_summary" in fields else REPLY.format(number)
    searches = [search for search in SEARCHES.items() if search[0] in request.tools]
    if searches and "function_call" not in said:
        return Answer(calls=searches)
    if "get_order" not in request.tools and FIND_TOOLS in request.tools:
        return Answer(calls=[(FIND_TOOLS, SEARCHES["tool_search"])])
    if case == "chain of three":
        # Only a request whose prompt explains references is answered with them.
        if "{{s1." not in body.get("instructions", ""):
            return Answer(calls=[("get_order", {"number": missing[0]})])
        missing = [number, "{{s1.replaced_by}}", "{{s2.replaced_by}}"]
    return Answer(calls=[("get_order", {"number": order}) for order in missing])


def as_openai_sends(request, scripted):
    """With ids of its own, by which LangChain tells messages apart, and a deferred tool's call in its namespace."""
    if not isinstance(scripted, Answer):
        scripted = Answer(scripted if isinstance(scripted, str) else json.dumps(scripted))
    deferred = any(tool.get("defer_loading") for tool in request.body["tools"])
    unique, objects = uuid.uuid4().hex, []
    for part in _render(request, scripted)[1]:
        text = re.sub(r'"(resp|msg)_1"', rf'"\1_{unique}"', part.decode().split("\ndata: ")[-1])
        if deferred:
            text = text.replace('"name": "get_order"', '"name": "get_order", "namespace": "get_order"')
        objects.append(json.loads(text))
    return Answer(raw=objects if request.stream else objects[0])


def main():
    sizes = []

    def script(request):
        sizes.append(request.size)
        wire.requests.clear()
        return as_openai_sends(request, answer(request))

    with Wire(script, check=False) as wire:
        print(json.dumps(f"{wire.url}/v1"), flush=True)
        for line in sys.stdin:
            wire.delay = json.loads(line)
            print(
                json.dumps({"calls": len(sizes), "bytes": sum(sizes), "problems": wire.problems}), flush=True
            )
            sizes.clear()


if __name__ == "__main__":
    main()
