"""Case-sensitive globs on tool names."""

import re
from collections.abc import Callable
from fnmatch import translate

from toolaware._support.lru import cached


@cached(1024)
def matcher(globs: tuple[str, ...]) -> Callable[[str], bool]:
    """A test for names that fit any of `globs`. A grant of thousands of plain names stays a set look-up."""
    exact = frozenset(globs)
    patterns = [translate(glob) for glob in globs if any(sign in glob for sign in "*?[")]
    match = re.compile("|".join(patterns) or "(?!)").match
    return lambda name: name in exact or match(name) is not None
