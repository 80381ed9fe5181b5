"""Which block a line of markdown belongs to, told from its first characters.

Parsers of CommonMark disagree in a few corners, mostly around tables and tabs. A line in such a corner is
given a form that they all read alike, so what is taken for code here is code to each of them.
"""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

QUOTE = 0

_SPACES = re.compile(" *")
_ITEM = re.compile(r"(?:[-+*]|([0-9]{1,9})[.)])(?= |\Z)")
_RULE = re.compile(r"([-*_])(?: *+\1){2,}+ *\Z")
_UNDERLINE = re.compile(r"(?:-+|=+) *\Z")
_HEADING = re.compile(r"#{1,6}(?: |\Z)")
_FENCE = re.compile(r"`{3,}+(?!.*`)|~{3,}")
_UNDER_HEADER = re.compile(r" {0,3}(?!- )(?=.*-)[-|:][-|: ]+\Z")
_MARKS = re.compile(r"[-+*_=#>|:.)0-9 \t]*+(?:(?:```|~~~)[^\r\n]*+|[`~]*+)")
_MARKS_IN_FENCE = re.compile(r"[> \t]*+(?:[`~]++[ \t]*+)?")


class Place(NamedTuple):
    """The blocks that are open at a line."""

    containers: tuple[int, ...] = ()  # QUOTE, or by how much a list item indents its content
    # "table" is text that may as well be a paragraph, or have ended: that depends on the parser.
    leaf: Literal["none", "empty item", "heading", "paragraph", "table", "code"] = "none"
    fence: str = ""
    may_be_header: bool = True  # whether a table that began with this line would be in the same containers

    @property
    def margin(self) -> str:
        """What a line starts with to stay in the containers."""
        return "".join(" " * width or "> " for width in self.containers)


class Line(NamedTuple):
    place: Place
    length: int  # of the marks and indentation before the line's content
    shown: str  # what to write for them
    continues: bool = False  # whether the line goes on with the paragraph above


def head_length(place: Place, text: str, start: int, end: int) -> int:
    """How many characters of the line at `start` could be marks. `enter` needs these and one more."""
    marks = _MARKS.match(text, start, end)
    if place.fence and not place.containers:
        marks = _MARKS_IN_FENCE.match(text, start, end)
    return len(marks[0]) if marks else 0


@lru_cache(maxsize=128)  # most lines begin alike
def enter(place: Place, head: str, below_pipe: bool) -> Line:
    """Read the line that starts with `head`. `below_pipe` says that the text above it holds a `|`."""
    line = head.expandtabs(4)
    depth, column, is_disputed = _match_containers(place, line)
    inside = depth == len(place.containers)
    if place.fence and inside:
        return _in_fence(place, head, line, column)
    is_table = below_pipe and bool(_UNDER_HEADER.match(line, column))
    found = None
    if is_table and inside and place.may_be_header:
        found = Place(place.containers, "table"), _skip_spaces(line, column), False
    elif not is_table and not is_disputed:
        found = _open_blocks(place, depth, line, column)
    if found is None:  # an empty line ends whatever was in dispute
        empty = Place(place.containers[:depth]).margin
        after = enter(enter(place, empty, False).place, head, False)
        return after._replace(shown=f"{empty or ' '}\n{after.shown}")
    place, column, continues = found
    if place.fence:  # a pipe would let the line pass for a table's header
        return Line(place, len(head), (line if ">" in line[:column] else head).replace("|", "&#124;"))
    length = _length(head, line[:column])
    return Line(place, length, line[:column] if ">" in line[:column] else head[:length], continues)


def _match_containers(place: Place, line: str) -> tuple[int, int, bool]:
    """How many containers the line stays in, where their marks end, and whether parsers differ on that."""
    column, start = 0, _skip_spaces(line, 0)
    for depth, width in enumerate(place.containers):
        if start == len(line):
            lists = (*place.containers, QUOTE).index(QUOTE, depth)
            return min(lists, len(place.containers) - (place.leaf == "empty item")), start, False
        if width == QUOTE:
            if line[start] != ">" or start - column > 3:
                return depth, column, line[start] == ">"
            column = start + 1 + line.startswith(" ", start + 1)
            start = _skip_spaces(line, column)
        elif start - column >= width:
            column += width
        else:
            return depth, column, False
    return len(place.containers), column, False


def _in_fence(place: Place, head: str, line: str, column: int) -> Line:
    start = _skip_spaces(line, column)
    is_mark = line.startswith(place.fence, start)
    if is_mark and start - column < 4 and not line[start:].rstrip(" ").strip(place.fence[0]):
        place = Place(place.containers, "code")
    tabs_count = QUOTE in place.containers and (is_mark or not head.startswith(line[:column]))
    return Line(place, len(head), line if tabs_count else head)


def _open_blocks(place: Place, depth: int, line: str, column: int) -> tuple[Place, int, bool] | None:
    """The place that the rest of a line leads to and where its content starts, or None if parsers differ."""
    containers, inside = list(place.containers[:depth]), depth == len(place.containers)
    in_text = place.leaf in ("paragraph", "table")
    while (start := _skip_spaces(line, column)) < len(line) and start - column < 4:
        interrupts = in_text and inside
        if line[start] == ">":
            containers.append(QUOTE)
            column = start + 1 + line.startswith(" ", start + 1)
        elif fence := _FENCE.match(line, start):
            return Place(tuple(containers), "code", fence[0]), start, False
        elif _RULE.match(line, start) or (
            interrupts and place.leaf == "paragraph" and _UNDERLINE.match(line, start)
        ):
            return Place(tuple(containers)), start, False
        elif item := _ITEM.match(line, start):
            content = _skip_spaces(line, item.end())
            if interrupts and (content == len(line) or int(item[1] or 1) != 1):
                if place.leaf == "table":
                    return None
                break
            if content == len(line):
                return Place((*containers, item.end() + 1 - column), "empty item"), content, False
            content = content if content - item.end() <= 4 else item.end() + 1
            containers.append(content - column)
            column = content
        else:
            break
        in_text = False
    is_indented = start - column > 3
    may_be_header = len(containers) == depth or containers[-1] == QUOTE
    if start == len(line):
        return Place(tuple(containers)), start, False
    if not is_indented and _HEADING.match(line, start):
        return Place(tuple(containers), "heading", "", may_be_header), start, False
    if not in_text:
        return (
            Place(tuple(containers), "code" if is_indented else "paragraph", "", may_be_header),
            start,
            False,
        )
    if not inside and (place.leaf == "table" or (is_indented and not line[start].isalpha())):
        return None
    return place._replace(may_be_header=inside), start, place.leaf == "paragraph"


def _skip_spaces(line: str, column: int) -> int:
    spaces = _SPACES.match(line, column)
    return spaces.end() if spaces else column


def _length(head: str, expanded: str) -> int:
    """How many characters of `head` became `expanded` when its tabs were."""
    width = 0
    for index, character in enumerate(head):
        if width >= len(expanded):
            return index
        width += 4 - width % 4 if character == "\t" else 1
    return len(head)
