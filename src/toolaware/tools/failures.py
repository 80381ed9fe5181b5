"""The ways to end a call that other libraries' tools have, beside `ToolError`."""

from toolaware.errors import ToolError


class WordedFailure(ToolError):
    """A failure that has words for the model, but no promise that nothing was changed.

    Its `__cause__` is judged as if it had been raised itself: a timeout leaves a write's outcome unknown.
    """


class NeedsApproval(Exception):
    """Raised before anything is done. The turn pauses, and the tool is called again with `ctx.is_approved`."""
