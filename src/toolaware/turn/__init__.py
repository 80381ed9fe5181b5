"""One turn: its state and journal, its model calls, and its guarded tool calls."""
