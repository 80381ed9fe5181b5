"""For the host's tests."""

from toolaware.testing.evaluation import evaluate
from toolaware.testing.evaluation_report import compare
from toolaware.testing.fake_llm import FakeLLM
from toolaware.testing.recording import Recording
from toolaware.testing.replay_report import Difference, Replay
from toolaware.testing.replaying import replay
from toolaware.testing.turns import make_turn

__all__ = ["Difference", "FakeLLM", "Recording", "Replay", "compare", "evaluate", "make_turn", "replay"]
