"""`context_window` and `prompt_set`, which the turn reads before any call."""

import json

import pytest
from huggingface_hub import constants

from toolaware.llm import AnthropicLLM, FallbackLLM, LocalLLM, OpenAICompatibleLLM, OpenAILLM


@pytest.mark.parametrize("kind", [OpenAILLM, AnthropicLLM, OpenAICompatibleLLM])
def test_a_hosted_model_has_what_it_was_given(kind):
    plain = kind("unlisted", base_url="http://127.0.0.1/v1")  # never called
    given = kind("unlisted", base_url="http://127.0.0.1/v1", context_window=9000, prompt_set="small")
    assert (plain.context_window, plain.prompt_set) == (None, None)
    assert (given.context_window, given.prompt_set) == (9000, "small")


def test_a_listed_model_has_the_price_tables_window_unless_given_another():
    assert AnthropicLLM("claude-haiku-5-5").context_window == 1_000_000
    assert OpenAILLM("gpt-5.4-mini").context_window == 400_000
    assert OpenAILLM("gpt-5.4-mini", context_window=5000).context_window == 5000


def test_a_fallback_has_the_smallest_known_window_and_the_first_models_prompts():
    unknown, large = OpenAILLM("unlisted"), OpenAILLM("gpt-5.4-mini")
    assert FallbackLLM(unknown).context_window is None
    assert FallbackLLM(unknown, large, "local").context_window == 8192
    assert [FallbackLLM(*pair).prompt_set for pair in (("local", large), (large, "local"))] == ["small", None]


def test_a_local_models_window_is_read_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--owner--repo"
    folder = repo / "snapshots" / "abc"
    by_name, by_path = LocalLLM("owner/repo"), LocalLLM(str(folder))
    assert by_name.context_window is by_path.context_window is None
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 2048}))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("abc")
    assert by_name.context_window == by_path.context_window == 2048
