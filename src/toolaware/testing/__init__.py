"""For the host's tests."""

from toolaware.testing.evaluation.report import compare
from toolaware.testing.evaluation.run import evaluate
from toolaware.testing.fake_llm import FakeLLM
from toolaware.testing.recording import Recording
from toolaware.testing.replaying.report import Difference, Replay
from toolaware.testing.replaying.run import replay
from toolaware.testing.turns import make_turn

__all__ = ["Difference", "FakeLLM", "Recording", "Replay", "compare", "evaluate", "make_turn", "replay"]
