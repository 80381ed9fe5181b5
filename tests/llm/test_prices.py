import pytest
from genai_prices import Usage, calc_price

from tests.support.model_calls import ask
from tests.support.wire import Answer, Wire
from toolaware.llm import OpenAICompatibleLLM
from toolaware.llm.prices import Tokens, cost, listing

KNOWN = [
    ("openai", "openai", "gpt-6-luna"),
    ("anthropic", "anthropic", "claude-haiku-5-5"),
    ("bedrock", "aws", "us.anthropic.claude-haiku-5-5"),
    ("gemini", "google", "gemini-2.5-pro"),
]


def listed(model, seller, tokens):
    names = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    usage = Usage(**dict(zip(names, tokens, strict=True)))
    return pytest.approx(float(calc_price(usage, model, provider_id=seller).total_price))


@pytest.mark.parametrize(("provider", "seller", "model"), KNOWN)
async def test_a_call_is_priced_with_its_cached_tokens(connect, provider, seller, model):
    with Wire(Answer("Hi", usage=(1000, 20, 800))) as wire:
        llm = connect(wire, provider, model)
        _, reply = await ask(llm, stream=True)
    assert reply.cost_usd == listed(model, seller, Tokens(1000, 20, 800))
    assert 0 < reply.cost_usd < llm.price(1000, 20)


@pytest.mark.parametrize("tokens", [Tokens(900, 50, 300, 400), Tokens(900_000, 50, 1000, 2000)])
def test_cache_writes_and_tiers_cost_what_genai_prices_says(tokens):
    for _, seller, model in [*KNOWN, (None, "perplexity", "sonar")]:
        assert cost(listing(model, seller), tokens) == listed(model, seller, tokens)


async def test_an_unknown_price_is_none_until_it_is_given(connect):
    with Wire("Hi") as wire:
        assert (await ask(wire.llm("openai")))[1].cost_usd is None
        assert (await ask(wire.llm("openai", price=(2, 10))))[1].cost_usd == pytest.approx(0.0004)
        assert (await ask(connect(wire, "ollama")))[1].cost_usd == 0


def test_a_compatible_server_is_priced_by_its_address_and_never_by_a_models_name():
    def price(url):
        return OpenAICompatibleLLM("deepseek-chat", base_url=url).price(1000, 1000)  # never called

    assert price("https://api.deepseek.com/v1") > 0
    assert price("http://127.0.0.1:8000/v1") is None


async def test_thinking_that_shows_only_in_the_total_is_counted_as_output():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    with Wire(Answer(raw={"choices": [{"message": {"content": "Hi"}}], "usage": usage})) as wire:
        assert (await ask(wire.llm("compatible")))[1].output_tokens == 105
