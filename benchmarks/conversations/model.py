"""The scripted model: one that was trained on plain tool loops, and knows nothing of this library.

It has no memory. It knows the recorded exchange that the user has just begun, as a real model knows what to do,
and reads how far the work has got from the request alone.
"""

import re
from itertools import takewhile

from benchmarks.conversations.recordings import values
from benchmarks.conversations.text import as_json, identifiers, stands_in, words
from benchmarks.conversations.wire import Answer

SUMMARY_CHARS = 500
ASKS_FOR_SUMMARY = re.compile(r"\bsummari[sz]e\b", re.IGNORECASE)
SEARCHES_TOOLS = re.compile(r"(?=.*\bsearch)(?=.*\btools\b)", re.IGNORECASE | re.DOTALL)


def answer(request, exchange, batched):
    """`batched` makes all of a round's calls at once, and otherwise it makes one at a time."""
    left = calls_left(request, exchange)
    if request.tools and left:
        calls = _next_round(exchange, left) if batched else left[:1]
        return Answer(calls=_searches(request, calls) or _written(calls))
    if request.schema:
        return Answer(as_json(_filled(request.schema, "", exchange, left)))
    if not request.tools and ASKS_FOR_SUMMARY.search(request.instructions):
        return Answer(_summary(request))
    return Answer(exchange.reply)


def second_opinion(request, exchange):
    """The calls that are left, up to the first whose tool, texts or numbers the request does not hold."""

    def can_write(call):
        shown = (stands_in(value, request.text) for value in values(call.arguments))
        return call.name in request.tools and all(shown)

    return Answer("I cannot tell.", _written(takewhile(can_write, calls_left(request, exchange))))


def calls_left(request, exchange):
    """The recorded calls that no tool message answers. A credential may have been masked since it was written."""
    answered = [(name, sorted(values(arguments))) for name, arguments in request.answered]
    left = []
    for call in exchange.calls:
        key = (call.name, sorted(values(call.arguments)))
        if key in answered:
            answered.remove(key)
        else:
            left.append(call)
    return left


def _next_round(exchange, left):
    calls = next(calls for calls in exchange.rounds if left[0] in calls)
    return [call for call in calls if call in left]


def _written(calls):
    return tuple((call.name, call.arguments) for call in calls)


def _searches(request, calls):
    """One search for each tool that it misses, if an offered tool says that it searches for tools."""
    missing = {call.name: call for call in calls if call.name not in request.tools}
    search = missing and next(filter(_searches_tools, request.tools.values()), None)
    if not search:
        return ()
    [parameter] = search["parameters"]["required"]
    searches = ((search["name"], {parameter: _query(call)}) for call in missing.values())
    return tuple(each for each in searches if each not in request.answered)


def _searches_tools(tool):
    takes_a_query = len(tool["parameters"].get("required", ())) == 1
    return takes_a_query and SEARCHES_TOOLS.match(tool.get("description", ""))


def _query(call):
    """What it wants done, as the words in the names of the tool and its arguments."""
    names = " ".join([call.name, *call.arguments])
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", names)).lower()


def _filled(schema, name, exchange, left):
    """A value of this shape. It says whether tools are needed, and what the user wants, where a name asks that."""
    schema = schema.get("anyOf", [schema])[0]
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {}).items()
            return {field: _filled(part, field, exchange, left) for field, part in fields}
        case "array":
            return []
        case "boolean":
            return "tool" in name and bool(left)
        case "number" | "integer":
            return 1
    return exchange.user if re.search("goal|request", name) else "As the conversation shows."


def _summary(request):
    """As many of the identifiers in the messages as fit, the latest first."""
    kept = dict.fromkeys(word for word in reversed(words(request.conversation)) if identifiers(word))
    return f"Mentioned: {' '.join(kept)} "[:SUMMARY_CHARS].rpartition(" ")[0]
