"""A host's own history, in whatever shape its chat library stores it, as `Message`s."""

from toolaware.history.reader import UNSIGNED, latest_results, read_history, read_whole

__all__ = ["UNSIGNED", "latest_results", "read_history", "read_whole"]
