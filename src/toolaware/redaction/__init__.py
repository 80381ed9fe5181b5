"""Finding secrets and personal data. `toolaware.guards.Redactor` is the way in."""

from toolaware.redaction.ner import NERDetector
from toolaware.redaction.spans import Span

__all__ = ["NERDetector", "Span"]
