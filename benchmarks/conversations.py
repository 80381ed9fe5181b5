"""What the pipeline allows and costs beside a plain agent loop, on whole recorded conversations.

    python -m benchmarks.conversations DATA_FOLDER [--runs table crowded approvals] [--sample 12]

A scripted, faultless model replays each conversation with default settings, and every pause is approved. This
shows what the pipeline allows, not how well a real model does. The conversations are tau-bench's airline
(sierra-research/tau-bench, MIT) and BFCL v4's multi_turn_base (ShishirPatil/gorilla, Apache-2.0).

- An identifier is a word of three characters or more that holds a digit, has `_`, `.` or `@` inside it, or is
  in capitals. It is copied if it stood in an earlier message, call or result. Credentials are left out.
- Calls share a round until one needs an identifier that only that round's results hold.
- A conversation is possible if each call's tool was offered, each identifier that it copies stood in the
  planner's request, each call ran once, and whoever wrote the reply was shown each identifier that it copies.
  After a miss the model goes on as recorded, so the costs cover the same work.
- Input is billed by the character, in the order tools, system, messages, and at a tenth for the longest start
  that a request shares with an earlier one of its conversation. The clock moves a minute a turn.
- The loop is sent the instructions, every tool, and all messages, calls and results. It has no clock.

`table` registers each conversation's own tools. `crowded` registers all of them and 1,000 more. `approvals`
counts the writes that ask, with nothing trusted. There the second planner repeats a call only if its tool is
offered and each of its texts and numbers stands in the request, in any case of letters.
"""

import argparse
import asyncio
import bisect
import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from pathlib import Path

from jsonschema import Draft202012Validator

from toolaware import Agent, Settings, Tool, ToolAwarePipeline, ToolRegistry
from toolaware.guards import PermissionGate
from toolaware.llm import LLMReply, ToolCall

REPLAN, FIND_TOOLS, READ_RESULT = "toolaware.replan", "toolaware.find_tools", "toolaware.read_result"
MODES = ("fast", "full")
START = datetime(2024, 5, 15, 15, tzinfo=UTC)  # the hour that the airline's policy states
CROWD = 1000
CACHED_PRICE = 0.1
SUMMARY_CHARS = 500
LOOP_SYSTEM = "You are a helpful assistant."

WORD = re.compile(r"\w+(?:[.@-]\w+)*")
ESCAPE = re.compile(r"\\+(?:[nrt]|u[0-9a-f]{4})")
CREDENTIAL = re.compile(r"(?:^|_)(?:token|password|secret|api_key|card_number|card_verification_number)$")
STEP = r"\b((?:\w+\.)?s\d+)\b"

as_json = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


def leaves(value, key=""):
    """Each text, number, boolean and null in a JSON value, with the name of the field that holds it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def words(text):
    """Alike however the text was quoted, and with 12.0 the same as 12."""
    return [re.sub(r"^(\d+)\.0+$", r"\1", word) for word in WORD.findall(ESCAPE.sub(" ", text))]


def identifiers(value):
    found = words(value if isinstance(value, str) else as_json(value))
    return {word for word in found if len(word) >= 3 and (word.isupper() or re.search(r"[\d_.@]", word))}


@dataclass(eq=False)
class Call:
    name: str
    arguments: dict
    result: object
    values: list  # its texts and numbers, less credentials
    copies: set


@dataclass
class Exchange:
    user: str
    rounds: list
    reply: str
    reply_copies: set

    @property
    def calls(self):
        return [call for calls in self.rounds for call in calls]


@dataclass
class Conversation:
    id: str
    instructions: str
    tools: list  # its own, as rows of the data
    exchanges: list


def read_exchanges(turns):
    """The recorded turns, with their calls in rounds, and what each call and reply copies."""
    secrets = {
        word
        for key, value in leaves([[call["arguments"], call["result"]] for t in turns for call in t["calls"]])
        if CREDENTIAL.search(key)
        for word in words(str(value))
    }
    exchanges, known = [], set()
    for turn in turns:
        known |= identifiers(turn["user"])
        # Of the open round: what the model has itself written, and what it has yet to read.
        rounds, written, unread = [], set(), set()
        for row in turn["calls"]:
            values = [
                str(value)
                for key, value in leaves(row["arguments"])
                if not (CREDENTIAL.search(key) or isinstance(value, bool | None))
            ]
            used = identifiers(" ".join(values)) - secrets
            if not rounds or (used & unread) - known - written:
                known, written, unread = known | written | unread, set(), set()
                rounds.append([])
            rounds[-1].append(Call(row["name"], row["arguments"], row["result"], values, used & known))
            written |= used
            unread |= identifiers(row["result"])
        known |= written | unread
        reply = turn["reply"] or "Done."
        exchanges.append(Exchange(turn["user"], rounds, reply, (identifiers(reply) & known) - secrets))
        known |= identifiers(reply)
    return exchanges


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def read_data(folder):
    """The conversations, and all their tools. A name that two groups use is prefixed in the second."""
    tools, names = read_rows(folder / "conversation_tools.jsonl"), {}
    for row in tools:
        name = f"{row['group']}_{row['name']}" if row["name"] in names.values() else row["name"]
        names[row["group"], row["name"]] = row["name"] = name
    conversations = []
    for path in sorted(folder.glob("conversations_*.jsonl")):
        for row in read_rows(path):
            groups = row["groups"]
            for call in (call for turn in row["turns"] for call in turn["calls"]):
                call["name"] = next(names[key] for g in groups if (key := (g, call["name"])) in names)
            policies = (folder / f"{group}_policy.md" for group in groups)
            conversations.append(
                Conversation(
                    id=row["id"] + (f"/{row['trial']}" if "trial" in row else ""),
                    instructions="".join(p.read_text(encoding="utf-8") for p in policies if p.exists()),
                    tools=[tool for tool in tools if tool["group"] in groups],
                    exchanges=read_exchanges(row["turns"]),
                )
            )
    return conversations, tools


def with_crowd(tools, folder):
    taken = {tool["name"] for tool in tools}
    return tools + [row for row in read_rows(folder / "bfcl_tools.jsonl") if row["name"] not in taken][:CROWD]


def out_of_reach(conversation, settings):
    """Why no pipeline that keeps to the tools' schemas and to these limits can finish it, or `None`."""
    schemas = {tool["name"]: tool["parameters"] for tool in conversation.tools}
    for exchange in conversation.exchanges:
        if not all(Draft202012Validator(schemas[c.name]).is_valid(c.arguments) for c in exchange.calls):
            return "an invalid call"
        if len(exchange.calls) > settings.max_steps:
            return "over the step limit"
        if len(exchange.rounds) > settings.max_rounds:
            return "more rounds than max_rounds"
    return None


def shared_start(one, other):
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[low:middle], low) else (low, middle - 1)
    return low


def tools_text(tools):
    """`tools` are (name, description, parameters)."""
    return "".join(as_json({"name": n, "description": d, "parameters": p}) for n, d, p in tools)


class Bill:
    """The model calls and billed input of one conversation."""

    def __init__(self):
        self.calls, self.input = Counter(), 0.0
        self._sent = []  # sorted, so that the longest shared start is a neighbour's

    def add(self, phase, tools, system, messages):
        text = f"{tools}\n{system}" + "".join(f"\n{role}: {content}" for role, content in messages)
        at = bisect.bisect(self._sent, text)
        cached = max((shared_start(text, sent) for sent in self._sent[max(at - 1, 0) : at + 1]), default=0)
        self._sent.insert(at, text)
        self.calls[phase] += 1
        self.input += len(text) - cached * (1 - CACHED_PRICE)


@dataclass
class Outcome:
    """How one conversation went. `misses` are (reason, detail), and it was possible if there is none."""

    calls: Counter
    input: float
    misses: list = field(default_factory=list)
    asked: int = 0  # writes that asked for approval


def run_loop(conversations, registered=None):
    outcomes = []
    for conversation in conversations:
        tools = tools_text(
            (row["name"], row["description"], row["parameters"]) for row in registered or conversation.tools
        )
        bill, messages = Bill(), []
        send = partial(bill.add, "loop", tools, conversation.instructions or LOOP_SYSTEM, messages)
        for exchange in conversation.exchanges:
            messages.append(("user", exchange.user))
            send()
            for calls in exchange.rounds:
                messages += [("assistant", f"{call.name} {as_json(call.arguments)}") for call in calls]
                messages += [("tool", as_json(call.result)) for call in calls]
                send()
            messages.append(("assistant", exchange.reply))
        outcomes.append(Outcome(bill.calls, bill.input))
    return outcomes


class Shown:
    """What stands in a request."""

    def __init__(self, request):
        self.request = request
        self.tools = {tool.name for tool in request.tools}

    @cached_property
    def words(self):
        return words(self.request.text)

    @cached_property
    def _folded(self):
        return f" {' '.join(self.words).casefold()} "

    def lacks(self, wanted):
        return wanted.difference(self.words) if wanted else set()

    def holds(self, value):
        """Whether its words stand there in a row. A value with no word in it, such as "..", is looked for as it is."""
        found = words(value)
        return f" {' '.join(found).casefold()} " in self._folded if found else value in self.request.text

    def steps_of(self, tool):
        """The names of steps that stand shortly before this tool's name."""
        return re.findall(rf"{STEP}.{{0,24}}?\b{re.escape(tool)}\b", self.request.text)


class StandIn:
    """The model and the tools of one replay. It notes each thing that a request kept from it."""

    model = "stand-in"

    def __init__(self, name_tools=False):
        self._name_tools = name_tools

    def begin_conversation(self, conversation):
        self.bill, self.misses, self._done = Bill(), [], []
        self._descriptions = {tool["name"]: tool["description"] for tool in conversation.tools}

    def begin_turn(self, exchange):
        self._exchange, self._unrun, self._planned = exchange, exchange.calls, []
        self._tries, self._lookups, self._replied = Counter(), [], False

    def end_turn(self, turn):
        codes = {step.tool_id: step.error_code for step in turn.trace.steps if not step.success}
        ending = turn.error.code if turn.error else turn.status
        self.misses += [("a call did not run", f"{c.name}: {codes.get(c.name, ending)}") for c in self._unrun]
        if not self._replied:
            self.misses.append(("the model was not asked for the reply", ending))

    def tool(self, row):
        async def handler(**arguments):
            call = next((c for c in self._unrun if (c.name, c.arguments) == (row["name"], arguments)), None)
            if call is None:
                self.misses.append(("a call ran twice, or with other arguments", row["name"]))
                return None
            self._unrun.remove(call)
            self._done.append(call)
            return call.result

        return Tool(row["name"], row["description"], row["parameters"], handler, row.get("read_only", False))

    async def generate(self, request):
        tools = tools_text((tool.name, tool.description, tool.parameters) for tool in request.tools)
        schema = as_json(request.schema) if request.schema else ""
        self.bill.add(request.phase, tools + schema, request.system, request.messages)
        answer = self._answer(Shown(request))
        if isinstance(answer, list):
            yield LLMReply(tool_calls=tuple(answer))
        else:
            yield LLMReply(text=answer if isinstance(answer, str) else as_json(answer))

    def _answer(self, shown):
        phase, exchange = shown.request.phase, self._exchange
        if phase == "cross_check":
            calls = [c for c in self._planned if c.name in shown.tools and all(map(shown.holds, c.values))]
            return [ToolCall(call.name, call.arguments) for call in calls]
        if shown.tools:
            return self._plan(shown)
        if phase == "router":
            needs = list(dict.fromkeys(call.name for call in exchange.calls)) if self._name_tools else []
            return {"needs_tools": bool(exchange.calls), "high_level_goal": exchange.user, "needs": needs}
        if phase == "summarizer":
            return {"short_summary": "The calls were made.", "key_facts": [], "links": [], "confidence": 1}
        if phase == "broker":
            return self._summary(shown)
        return self._reply(shown)

    def _summary(self, shown):
        """As many of the identifiers in the messages as fit, the latest first."""
        said = words("\n".join(message.content for message in shown.request.messages))
        kept = dict.fromkeys(word for word in reversed(said) if identifiers(word))
        return f"Mentioned: {' '.join(kept)} "[:SUMMARY_CHARS].rpartition(" ")[0]

    def _plan(self, shown):
        # A call that did not run is planned once more, as a model would when told what was wrong with it.
        left = (
            [c for c in calls if c in self._unrun and self._tries[c] < 2] for calls in self._exchange.rounds
        )
        calls, *later = [calls for calls in left if calls] or [[]]
        replan = [ToolCall(REPLAN, {})] if REPLAN in shown.tools else []
        wanted = set().union(*(call.copies for call in calls)) if calls else self._exchange.reply_copies
        if lookups := self._look_up(shown, calls, wanted):
            return lookups + replan
        if not calls:
            return self._reply(shown) if shown.request.may_reply else []
        for call in calls:
            if call.name not in shown.tools:
                self.misses.append(("a tool was not offered", call.name))
            if lacking := shown.lacks(call.copies):
                self.misses.append(
                    ("the planner was not shown an identifier", f"{call.name}: {min(lacking)}")
                )
        self._tries.update(calls)
        self._planned = calls
        return [ToolCall(call.name, call.arguments) for call in calls] + (replan if later else [])

    def _look_up(self, shown, calls, wanted):
        """Searches for the tools and identifiers that are missing. None is made twice for the same calls."""
        lookups = [
            ToolCall(FIND_TOOLS, {"query": self._descriptions[name]})
            for name in dict.fromkeys(call.name for call in calls)
            if name not in shown.tools and FIND_TOOLS in shown.tools
        ]
        for word in sorted(shown.lacks(wanted)) if READ_RESULT in shown.tools else ():
            source = next((call for call in reversed(self._done) if word in identifiers(call.result)), None)
            steps = dict.fromkeys(shown.steps_of(source.name)) if source else ()
            lookups += [ToolCall(READ_RESULT, {"step": step, "find": word}) for step in steps]
        lookups = [lookup for lookup in lookups if (calls, lookup) not in self._lookups]
        self._lookups += [(calls, lookup) for lookup in lookups]
        return lookups

    def _reply(self, shown):
        self._replied = True
        if lacking := shown.lacks(self._exchange.reply_copies):
            self.misses.append(("the composer was not shown an identifier", min(lacking)))
        return self._exchange.reply


async def run_pipeline(conversations, registered=None, *, own_history=False, name_tools=False, **keywords):
    """Each conversation's `Outcome`. `keywords` are the pipeline's."""
    model, outcomes = StandIn(name_tools), []
    registry = registered and ToolRegistry(map(model.tool, registered))
    keywords = {"permissions": PermissionGate(allow=["*"]), **keywords}
    for conversation in conversations:
        tools = registry or ToolRegistry(map(model.tool, conversation.tools))
        outcomes.append(await replay(conversation, model, own_history, tools=tools, **keywords))
    return outcomes


async def replay(conversation, model, own_history, **keywords):
    now, history, asked = START, [], 0
    writes = {tool["name"] for tool in conversation.tools if not tool["read_only"]}
    agent = Agent("assistant", instructions=conversation.instructions)
    model.begin_conversation(conversation)
    async with ToolAwarePipeline(llm=model, agents=[agent], clock=lambda: now, **keywords) as pipeline:
        for exchange in conversation.exchanges:
            model.begin_turn(exchange)
            past = {"history": list(history)} if own_history else {"conversation_id": "conversation"}
            turn = await pipeline.run(exchange.user, user="user", agent=agent, **past)
            history += turn.messages
            while turn.status == "needs_approval":
                asked += sum(step.tool_id in writes for step in turn.pending)
                steps = [step.id for step in turn.pending]
                turn = await pipeline.resume(turn.correlation_id, user="user", approve=steps)
                history += turn.messages
            model.end_turn(turn)
            now += timedelta(minutes=1)
            await asyncio.sleep(0.002)  # lets a summary that is made beside the turn finish
    return Outcome(model.bill.calls, model.bill.input, model.misses, asked)


def count_calls(outcomes):
    return sum(outcome.calls.total() for outcome in outcomes)


def table(head, *rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def costs_table(outcomes):
    """`outcomes` are lists by column, the loop's among them."""

    def against_loop(total):
        return (f"{total(o):,.0f} ({total(o) / total(outcomes['loop']):.3f}×)" for o in outcomes.values())

    return table(
        ["", *outcomes],
        [f"possible, of {len(outcomes['loop'])}", *(sum(not o.misses for o in c) for c in outcomes.values())],
        ["model calls", *against_loop(count_calls)],
        ["billed input", *against_loop(lambda column: sum(outcome.input for outcome in column))],
    )


def explain(mode, conversations, outcomes, verbose):
    phases = sum((outcome.calls for outcome in outcomes), Counter())
    yield f"\n{mode}: calls by phase: {', '.join(f'{phase} {n}' for phase, n in phases.most_common())}"
    by_reason = defaultdict(dict)
    for conversation, outcome in zip(conversations, outcomes, strict=True):
        for reason, detail in outcome.misses:
            by_reason[reason].setdefault(conversation.id, detail)
    for reason, details in by_reason.items():
        examples = [f"{name} ({detail})" for name, detail in details.items()]
        yield f"- in {len(details)}, {reason}: {', '.join(examples if verbose else examples[:3])}"


async def report_costs(conversations, registered, args):
    outcomes = {"loop": run_loop(conversations, registered)}
    for mode in args.modes:
        outcomes[mode] = await run_pipeline(conversations, registered, **options(args, mode))
    print(costs_table(outcomes))
    for mode in args.modes:
        print(*explain(mode, conversations, outcomes[mode], args.verbose), sep="\n")


async def report_approvals(conversations, args):
    writes = sum(
        call.name == tool["name"] and not tool["read_only"]
        for conversation in conversations
        for exchange in conversation.exchanges
        for call in exchange.calls
        for tool in conversation.tools
    )
    gates = {"off": PermissionGate(allow=["*"]), "on": PermissionGate(allow=["*"], cross_check=True)}
    rows = []
    for mode in args.modes:
        without = None
        for name, gate in gates.items():
            outcomes = await run_pipeline(conversations, permissions=gate, **options(args, mode))
            asked, calls = sum(outcome.asked for outcome in outcomes), count_calls(outcomes)
            without = without or calls
            possible = sum(not outcome.misses for outcome in outcomes)
            rows.append(
                [mode, name, f"{asked} ({asked / max(writes, 1):.0%})", calls, calls - without, possible]
            )
    head = ["mode", "cross-check", f"writes that ask, of {writes}", "model calls", "extra", "possible"]
    print(table(head, *rows))


def options(args, mode):
    return {"settings": Settings(mode=mode), "own_history": args.own_history, "name_tools": args.name_tools}


async def report(args):
    conversations, tools = read_data(args.data)
    conversations = [c for c in conversations if re.search(args.only, c.id)]
    if not conversations:
        raise SystemExit(f"No conversation in {args.data} has an id that matches {args.only!r}.")
    if args.sample:
        conversations = random.Random(0).sample(conversations, min(args.sample, len(conversations)))
    settings = Settings()
    beyond = [f"{c.id} ({why})" for c in conversations if (why := out_of_reach(c, settings))]
    limits = f"{settings.max_steps} steps and {settings.max_rounds} rounds a turn"
    print(f"Beyond any pipeline at {limits}: {len(beyond)} of {len(conversations)}", *beyond, sep="\n- ")
    if "table" in args.runs:
        print("\n## Each conversation's own tools\n")
        await report_costs(conversations, None, args)
    if "crowded" in args.runs:
        crowd = with_crowd(tools, args.data)
        print(f"\n## {len(crowd):,} tools registered\n")
        await report_costs(conversations, crowd, args)
    if "approvals" in args.runs:
        print("\n## Approvals\n")
        await report_approvals(conversations, args)


def main(argv=None):
    runs = ("table", "crowded", "approvals")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds the conversations")
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--sample", type=int, metavar="N", help="a seeded sample of the conversations")
    parser.add_argument("--only", default="", metavar="REGEX", help="the conversations whose id matches")
    parser.add_argument(
        "--own-history", action="store_true", help="pass turn.messages, not a conversation_id"
    )
    parser.add_argument(
        "--name-tools", action="store_true", help="full's Router names the tools that it needs"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="name every conversation that was not possible"
    )
    asyncio.run(report(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
