"""One name, however it is spelt."""

import re

_BETWEEN_WORDS = re.compile(r"[\s_-]+")


def plain_name(name: str) -> str:
    """Equal for `user_id`, `userId`, `UserID`, `user-id` and the header `X-User-Id`."""
    return _BETWEEN_WORDS.sub("", name.casefold().removeprefix("x-")) or name
