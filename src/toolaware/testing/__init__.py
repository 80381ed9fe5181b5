"""For the host's tests."""

from toolaware.testing.evaluation import evaluate
from toolaware.testing.evaluation_report import compare
from toolaware.testing.fake_llm import FakeLLM
from toolaware.testing.turns import make_turn

__all__ = ["FakeLLM", "compare", "evaluate", "make_turn"]
