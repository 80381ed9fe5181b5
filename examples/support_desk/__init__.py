"""A shop's support chat, in which a supervisor approves large refunds."""
