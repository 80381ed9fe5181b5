"""For the host's tests."""

from toolaware.testing.fake_llm import FakeLLM
from toolaware.testing.turns import make_turn

__all__ = ["FakeLLM", "make_turn"]
