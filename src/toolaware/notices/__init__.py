"""What code itself says to a user, and what it understands of their answers."""
