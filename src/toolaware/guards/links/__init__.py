"""Keeps a reply from carrying data away in a link or an image."""

from toolaware.guards.links.address import addresses
from toolaware.guards.links.guard import LinkGuard, linked_in

__all__ = ["LinkGuard", "addresses", "linked_in"]
