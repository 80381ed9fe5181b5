"""What code itself says to a user, and what it understands of their answers."""

from toolaware.notices.answers import approves, declines
from toolaware.notices.catalogue import Notices, Words

__all__ = ["Notices", "Words", "approves", "declines"]
