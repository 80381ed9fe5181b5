"""One turn, with no store and no lease in sight. Start with `flow`."""
