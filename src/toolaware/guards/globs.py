"""Case-sensitive globs on tool names."""

import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from fnmatch import translate

from toolaware._support.lru import cached

LETTERS_PER_SLIP, MAX_SLIPS = 6, 2


@cached(1024)
def matcher(globs: tuple[str, ...]) -> Callable[[str], bool]:
    """A test for names that fit any of `globs`. A grant of thousands of plain names stays a set look-up."""
    exact = frozenset(globs)
    patterns = [translate(glob) for glob in globs if any(sign in glob for sign in "*?[")]
    match = re.compile("|".join(patterns) or "(?!)").match
    return lambda name: name in exact or match(name) is not None


def nearly_matched(glob: str, names: Iterable[str]) -> list[str]:
    """The names that `glob` misses only by case, punctuation, a source's prefix or a slip of the finger.

    Another first letter is no slip: `set_price` does not mean `get_price`.
    """
    wanted, initial = _letters(glob), _letters(glob.rpartition(".")[2])[:1]
    slips = min(len(wanted) // LETTERS_PER_SLIP, MAX_SLIPS)

    def is_near(name: str) -> bool:
        letters = _letters(name)
        if glob.endswith("*"):
            letters = letters[: len(wanted)]
        elif glob.startswith("*"):
            letters = letters[-len(wanted) :]
        if abs(len(letters) - len(wanted)) > slips or len(set(letters) ^ set(wanted)) > 2 * slips:
            return False
        same = sum(block.size for block in SequenceMatcher(a=letters, b=wanted).get_matching_blocks())
        return max(len(letters), len(wanted)) - same <= slips

    def may_mean(name: str) -> bool:
        last = name.rpartition(".")[2]
        is_another_verb = "." in name and "." in glob and not _letters(last).startswith(initial)
        starts_alike = (
            each for each in (name, last) if glob.startswith("*") or _letters(each)[:1] == wanted[:1]
        )
        return not is_another_verb and any(map(is_near, starts_alike))

    return list(filter(may_mean, names)) if wanted else []


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
