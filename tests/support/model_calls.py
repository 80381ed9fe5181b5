"""Calling a model through its port, as a turn does."""

from toolaware.llm import LLMReply, LLMRequest, PromptMessage


def request(text="Hi", system="Be brief.", **options):
    return LLMRequest("composer", system, (PromptMessage("user", text),), **options)


async def ask(llm, *args, **options):
    """The pieces of text, and the one reply that must end them."""
    *pieces, reply = [item async for item in llm.generate(request(*args, **options))]
    assert isinstance(reply, LLMReply) and all(isinstance(piece, str) for piece in pieces)
    return pieces, reply
