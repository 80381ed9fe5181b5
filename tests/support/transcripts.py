"""Transcripts for a model's port, grown as a turn grows them."""

import json

from toolaware.dto import Item
from toolaware.llm import LLMRequest, ToolSpec

STOCK = ToolSpec("shop.stock", "Counts.", {"type": "object", "properties": {"item": {"type": "integer"}}})


def user(text, *attachments):
    return Item(kind="user", text=text, attachments=attachments)


def note(text):
    return Item(kind="note", text=text)


def model(text):
    return Item(kind="model", text=text)


def call(call_id, name=STOCK.name, **arguments):
    return Item(kind="call", call_id=call_id, name=name, arguments=arguments)


def result(call_id, text="3 left", *attachments, status="success"):
    return Item(kind="result", call_id=call_id, text=text, status=status, attachments=attachments)


async def send(llm, items, system="Be brief.", tools=(STOCK,), **options):
    request = LLMRequest("selector", system, (), tools=tools, **options).with_transcript(items)
    return [piece async for piece in llm.generate(request)][-1]


async def go_on(llm, items, **options):
    """`items` with the model's answer and a result for each of its calls, after a trip through JSON."""
    reply = await send(llm, items, **options)
    added = [Item(kind="reasoning", reasoning=reply.reasoning)] if reply.reasoning else []
    added += [model(reply.text)] if reply.text else []
    for each in reply.tool_calls:
        arguments = json.loads(each.arguments) if isinstance(each.arguments, str) else each.arguments
        added.append(call(each.id, each.name, **arguments))
    added += [result(each.id) for each in reply.tool_calls]
    return [Item.model_validate_json(item.model_dump_json()) for item in (*items, *added)]
