"""The recorded conversations, and what each call and reply copies from what came before it."""

import json
import re
from dataclasses import dataclass

from jsonschema import Draft202012Validator

from benchmarks.conversations.text import identifiers, words

CROWD = 1000
CREDENTIAL = re.compile(r"(?:^|_)(?:token|password|secret|api_key|card_number|card_verification_number)$")


@dataclass(eq=False)
class Call:
    name: str
    arguments: dict
    result: object
    copies: set  # the identifiers in it that stood in an earlier message, call or result


@dataclass
class Exchange:
    user: str
    rounds: list  # calls share a round until one needs an identifier that only that round's results hold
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

    @property
    def writes(self):
        return {tool["name"] for tool in self.tools if not tool["read_only"]}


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


def values(arguments):
    """A call's texts and numbers, less its credentials."""
    return [
        str(value)
        for key, value in leaves(arguments)
        if not (CREDENTIAL.search(key) or isinstance(value, bool | None))
    ]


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
            used = identifiers(" ".join(values(row["arguments"]))) - secrets
            if not rounds or (used & unread) - known - written:
                known, written, unread = known | written | unread, set(), set()
                rounds.append([])
            rounds[-1].append(Call(row["name"], row["arguments"], row["result"], used & known))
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
    """Why no pipeline that keeps to the tools' schemas and to this step limit can finish it, or `None`."""
    schemas = {tool["name"]: tool["parameters"] for tool in conversation.tools}
    for exchange in conversation.exchanges:
        if not all(Draft202012Validator(schemas[c.name]).is_valid(c.arguments) for c in exchange.calls):
            return "an invalid call"
        if len(exchange.calls) > settings.max_steps:
            return "over the step limit"
    return None
