import pytest

from tests.support.model_calls import ask, request
from tests.support.wire import Answer, Wire
from toolaware.errors import ConfigError
from toolaware.llm import FallbackLLM, LLMReply, ModelError


class Scripted:
    """A scripted model with only the one method that the port demands."""

    def __init__(self, error=None):
        self.error = error

    async def generate(self, request):
        if self.error:
            raise self.error
        yield LLMReply("Scripted.")


@pytest.mark.parametrize("fault", [Answer(status=529), Answer(status=401), Answer(fault="error")])
async def test_the_next_model_answers_when_one_fails_before_any_text(connect, fault):
    with Wire([fault, "Second."]) as wire:
        first = connect(wire, "anthropic", "one")
        connect(wire, "openai")
        pieces, reply = await ask(FallbackLLM(first, "openai:two"), stream=True)
    assert (pieces, reply.model) == (["Second."], "two")


async def test_no_other_model_is_asked_once_text_is_out():
    with Wire([Answer("Half", fault="error")]) as wire:
        pieces = FallbackLLM(wire.llm("anthropic"), wire.llm("openai")).generate(request(stream=True))
        assert await anext(pieces) == "Half"
        with pytest.raises(ModelError, match="Overloaded"):
            await anext(pieces)
    assert len(wire.requests) == 1


async def test_a_model_that_hangs_is_left_at_the_timeout():
    with Wire(Answer(fault="hang")) as wire:
        _, reply = await ask(FallbackLLM(wire.llm("openai"), Scripted(), timeout=0.05))
    assert (reply.text, reply.model) == ("Scripted.", "Scripted")


async def test_leaving_the_stream_hangs_up():
    with Wire(Answer("Hello", fault="hang")) as wire:
        pieces = FallbackLLM(wire.llm("openai"), Scripted()).generate(request(stream=True))
        await anext(pieces)
        await pieces.aclose()
        assert wire.idle.wait(10)


async def test_when_all_fail_the_error_is_retryable_if_any_was():
    busy = ModelError("busy", code="model_rate_limited", retryable=True, retry_after=2)
    with pytest.raises(ModelError, match=r"busy.*bug") as caught:
        await ask(FallbackLLM(Scripted(busy), Scripted(KeyError("bug"))))
    assert (caught.value.code, caught.value.retryable, caught.value.retry_after) == (
        "model_rate_limited",
        True,
        2,
    )


async def test_a_fault_in_the_set_up_is_not_hidden():
    with pytest.raises(ConfigError):
        await ask(FallbackLLM(Scripted(ConfigError("no key")), Scripted()))


async def test_price_timeout_and_closing_cover_every_model():
    slow = Scripted()
    slow.turn_timeout = 600
    with Wire("Hi") as wire:
        cheap, dear = wire.llm("openai", price=(1, 1)), wire.llm("openai", price=(2, 3))
        assert FallbackLLM(cheap, dear).price(10**6, 10**6) == 5
        llm = FallbackLLM(cheap, slow)
        assert (llm.price(1, 1), llm.turn_timeout) == (None, 600)
        await ask(llm)
        await llm.aclose()
        assert wire.idle.wait(10)
