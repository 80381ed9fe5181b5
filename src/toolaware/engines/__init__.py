"""Engines run submitted turns."""

from toolaware.engines.in_process import InProcessEngine
from toolaware.engines.port import Advance, Engine

__all__ = ["Advance", "Engine", "InProcessEngine"]
