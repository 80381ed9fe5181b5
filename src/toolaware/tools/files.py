"""Text files under one folder, and nothing outside it."""

import errno
import heapq
import os
import re
import secrets
import stat
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Unpack

from pydantic import Field
from typing_extensions import TypedDict

from toolaware.errors import ConfigError, ToolError
from toolaware.tools.binding import for_paths
from toolaware.tools.tool import Tool, tool
from toolaware.tools.wording import SourceOptions, Wording

MAX_PATH_CHARS = 1_000
MAX_ENTRIES = 1_000
MAX_MATCHES = 100
MAX_SEARCHED_FILES = 10_000
MAX_SEARCHED_CHARS = 100_000_000
EXCERPT_CHARS = 300

WHOLE_ROOT: Any = object()  # not None or "", which a faulty bind function could return


class Entry(TypedDict):
    name: str
    path: str
    type: Literal["file", "folder", "link", "other"]
    size: int | None


class Listing(TypedDict):
    entries: list[Entry]
    truncated: bool


class Page(TypedDict):
    path: str
    content: str
    truncated: bool
    next_offset: int | None


class Match(TypedDict):
    path: str
    line: int
    text: str


class Matches(TypedDict):
    matches: list[Match]
    skipped_files: int
    truncated: bool


class Written(TypedDict):
    path: str
    size: int


def existing_folder(path: str | os.PathLike[str], keyword: str) -> Path:
    """A developer's folder, with its links resolved."""
    if os.name != "posix":
        raise ConfigError("The file and shell tools need a POSIX system such as Linux or macOS.")
    if not os.path.isdir(path):
        raise ConfigError(f"{os.fspath(path)!r} is not a folder. Create it, or pass another `{keyword}`.")
    return Path(path).resolve()


def owned_folder(root: Path, folder: Any) -> Path:
    """The bound folder under `root`. No value of it, such as an odd user id, names the root or leaves it."""
    if folder is WHOLE_ROOT:
        return root
    names = str(folder).split("/")
    if folder is not None and str(folder).isprintable() and not {"", ".", ".."} & set(names):
        path = root.joinpath(*names)
        if os.path.realpath(path) == str(path):
            return path
    raise ToolError("This user has no usable folder. The bound `folder` must be a plain name, and no link.")


class FileSystemTool:
    """`NAME.list`, `NAME.read`, `NAME.search` and, if `writable`, `NAME.write`, confined to `root`. Needs POSIX.

    Args:
        root: The folder. A symbolic link works if it stays inside, but a search follows none.
        writable: Offer `write`, which replaces a file atomically, keeps its permissions and makes missing
            folders.
        name: The tools' prefix.
        max_bytes: The largest file that is read, searched or written.
        max_chars: The most that one read returns.
        **options: Given to each `Tool`. `bind={"folder": ...}` confines each call to that folder under the
            root. It may have slashes of your own, so check the ids that you take from `deps`. A user's or
            conversation's id that has a slash fails the step: bind its hash.

    - `list(path)` gives up to 1,000 `entries`, each with `name`, `path`, `type` and `size`.
    - `read(path, offset)` gives `content` and `next_offset`.
    - `search(query, path)` finds literal text in any case, in up to 10,000 files. It gives up to 100 `matches`,
      each with `path`, `line` and `text`, and `skipped_files`.
    - `write(path, content)` gives `path` and `size`.

    Only regular UTF-8 files are read. A byte-order mark is dropped and CRLF is read as LF, and `write` gives
    both back. As with every built-in tool, `truncated` says that something was cut, and a write that refers to
    the cut text or list fails with `invalid_args`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        writable: bool = False,
        *,
        name: str = "files",
        max_bytes: int = 5_000_000,
        max_chars: int = 50_000,
        **options: Unpack[SourceOptions],
    ) -> None:
        if min(max_bytes, max_chars) < 1:
            raise ConfigError("FileSystemTool: max_bytes and max_chars must be 1 or more.")
        self._root = existing_folder(root, "root")
        self._max_bytes, self._max_chars = max_bytes, max_chars
        bind = {"folder": lambda _: WHOLE_ROOT, **for_paths(options.get("bind", {}))}
        if unknown := sorted(set(bind) - {"folder", "path"}):
            raise ConfigError(f"bind names {unknown}, but FileSystemTool binds only 'folder' and 'path'.")
        options["bind"] = bind
        reads: dict[str, Callable[..., Any]] = {
            "list": self._list,
            "read": self._read,
            "search": self._search,
        }
        wording = Wording(name, options)
        self._tools = [
            tool(f"{name}.{verb}", None, True, **wording.options(options, verb))(run)
            for verb, run in reads.items()
        ]
        if writable:
            options.pop("cache_for", None)  # it is meant for the reads
            self._tools.append(tool(f"{name}.write", **wording.options(options, "write"))(self._write))
        # The same keywords may serve a writable source and a read-only one.
        wording.check([*reads, "write"])

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def _list(self, path: str = ".", folder: Any = WHOLE_ROOT) -> Listing:
        """List the files and folders in a directory. `path` is relative, and "." is the top."""
        base, inside = self._locate(folder, path)
        if not inside.parts and not os.path.exists(base):  # an owner who has written nothing yet
            return {"entries": [], "truncated": False}
        with _explained(path), self._open_folder(base / inside) as parent, os.scandir(parent) as found:
            first = heapq.nsmallest(MAX_ENTRIES + 1, found, key=lambda entry: entry.name)
            entries = [_entry(inside, entry) for entry in first[:MAX_ENTRIES]]
        return {"entries": entries, "truncated": len(first) > MAX_ENTRIES}

    def _read(self, path: str, offset: Annotated[int, Field(ge=0)] = 0, folder: Any = WHOLE_ROOT) -> Page:
        """Read a text file by its relative path. To go on in a long file, pass `next_offset` as `offset`."""
        base, inside = self._locate(folder, path)
        with _explained(path), self._open_folder(base / inside.parent) as parent:
            text = self._text(parent, inside.name or ".")
        end = offset + self._max_chars
        more = end < len(text)
        content = text[offset:end]
        return {
            "path": _shown(inside),
            "content": content,
            "truncated": more,
            "next_offset": end if more else None,
        }

    def _search(
        self,
        query: Annotated[str, Field(min_length=1, max_length=200)],
        path: str = ".",
        folder: Any = WHOLE_ROOT,
    ) -> Matches:
        """Find the lines that contain `query` (literal text, any case) in the files at or under `path`."""
        base, inside = self._locate(folder, path)
        result: Matches = {"matches": [], "skipped_files": 0, "truncated": False}
        if not inside.parts and not os.path.exists(base):
            return result
        pattern, searched = re.compile(re.escape(query), re.IGNORECASE), 0
        with _explained(path), closing(self._walk(base, inside)) as files:
            for count, (parent, file) in enumerate(files):
                if count == MAX_SEARCHED_FILES or searched > MAX_SEARCHED_CHARS:
                    return {**result, "truncated": True}
                try:
                    text = self._text(parent, file.name)
                except (OSError, UnicodeError):
                    result["skipped_files"] += 1
                    continue
                searched += len(text)
                for number, line in enumerate(text.split("\n") if pattern.search(text) else (), 1):
                    if hit := pattern.search(line):
                        if len(result["matches"]) == MAX_MATCHES:
                            return {**result, "truncated": True}
                        result["matches"].append(
                            {"path": _shown(file), "line": number, "text": _excerpt(hit)}
                        )
        return result

    def _write(self, path: str, content: str, folder: Any = WHOLE_ROOT) -> Written:
        """Create a text file at a relative path, or replace all of its content. Missing folders are made."""
        base, inside = self._locate(folder, path)
        data = content.encode(errors="replace")
        if len(data) > self._max_bytes:
            raise ToolError(f"The content has {len(data):,} bytes. Write at most {self._max_bytes:,}.")
        with _explained(path), self._open_folder(base / inside.parent, create=True) as parent:
            mode = None
            with suppress(FileNotFoundError):
                mode = os.stat(inside.name or ".", dir_fd=parent, follow_symlinks=False).st_mode
                _require_file(mode)
                data = self._as_it_was_saved(parent, inside.name, data)
            draft = f".{secrets.token_hex(8)}.tmp"
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
            try:
                with open(descriptor, "wb") as file:
                    if mode is not None:
                        os.fchmod(descriptor, mode & 0o777)
                    file.write(data)
                    file.flush()
                    os.fsync(descriptor)
                os.replace(draft, inside.name, src_dir_fd=parent, dst_dir_fd=parent)
            except OSError:
                os.unlink(draft, dir_fd=parent)
                raise
        return {"path": _shown(inside), "size": len(data)}

    def _as_it_was_saved(self, parent: int, name: str, data: bytes) -> bytes:
        """`data` with the file's byte-order mark and line ends, which `read` does not show, so no model keeps."""
        old = b""
        with suppress(PermissionError), open(_open_to_read(parent, name), "rb") as file:
            old = file.read(self._max_bytes) or b""
        if 0 < old.count(b"\r\n") == old.count(b"\n") and b"\r" not in data:
            data = data.replace(b"\n", b"\r\n")
        if old.startswith(BOM_UTF8):
            data = BOM_UTF8 + data.removeprefix(BOM_UTF8)
        if len(data) > self._max_bytes:
            raise ToolError(
                f"With the file's line ends, that is {len(data):,} bytes. Write at most {self._max_bytes:,}."
            )
        return data

    def _locate(self, folder: Any, path: str) -> tuple[Path, PurePosixPath]:
        """The caller's folder, and where in it `path` leads once links are followed."""
        base = owned_folder(self._root, folder)
        if len(path) > MAX_PATH_CHARS or "\0" in path:
            raise ToolError(f"That is not a path. Give plain text of at most {MAX_PATH_CHARS:,} characters.")
        # Leaving and coming back is refused too, since its success would confirm a guess at the root's name.
        if os.path.normpath(path).split("/")[0] not in ("", ".."):
            with _explained(path):
                real = PurePosixPath(os.path.realpath(base / path))
            if real.is_relative_to(base):
                return base, real.relative_to(base)
        raise ToolError(
            "That path is outside the permitted folder. Give a relative one such as 'notes/a.txt'."
        )

    @contextmanager
    def _open_folder(self, folder: Path, create: bool = False) -> Iterator[int]:
        """Walk down from the root following no link, so that one swapped in after `_locate` leads nowhere."""
        current = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in folder.relative_to(self._root).parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=current)
                above = current
                current = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)
                os.close(above)
            yield current
        finally:
            os.close(current)

    def _walk(self, base: Path, inside: PurePosixPath) -> Generator[tuple[int, PurePosixPath], None, None]:
        """Each file at or under a path, with the open folder that holds it."""
        with self._open_folder(base / inside.parent) as parent:
            if stat.S_ISREG(os.stat(inside.name or ".", dir_fd=parent, follow_symlinks=False).st_mode):
                yield parent, inside
                return
        with self._open_folder(base / inside) as top:
            for where, folders, names, parent in os.fwalk(dir_fd=top):
                folders.sort()
                yield from ((parent, inside / where / name) for name in sorted(names))

    def _text(self, parent: int, name: str) -> str:
        # Looking first leaves devices unopened; the flags cover a file that is swapped after the look.
        _require_file(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode)
        descriptor = _open_to_read(parent, name)
        with open(descriptor, encoding="utf-8-sig") as file:
            status = os.fstat(descriptor)
            _require_file(status.st_mode)
            if status.st_size > self._max_bytes:
                raise OSError(
                    errno.EFBIG, f"It has {status.st_size:,} bytes and the limit is {self._max_bytes:,}"
                )
            text = file.read(self._max_bytes)
        if "\0" in text:
            raise UnicodeError
        return text


def _open_to_read(parent: int, name: str) -> int:
    return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)


def _require_file(mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "It is a folder" if stat.S_ISDIR(mode) else "It is not a regular file")


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """Report a failure by the caller's own spelling of the path, never by the real one."""
    try:
        yield
    except UnicodeError:
        raise ToolError(f"{path!r} is not UTF-8 text. Only such files can be read.") from None
    except OSError as error:
        raise ToolError(
            f"Cannot use {path!r}: {error.strerror}. List the folder to see what it has."
        ) from None


def _entry(inside: PurePosixPath, entry: os.DirEntry[str]) -> Entry:
    shown: Entry = {
        "name": _shown(entry.name),
        "path": _shown(inside / entry.name),
        "type": "other",
        "size": None,
    }
    if entry.is_symlink():
        shown["type"] = "link"
    elif entry.is_dir():
        shown["type"] = "folder"
    elif entry.is_file():
        shown["type"] = "file"
        with suppress(FileNotFoundError):  # removed since the folder was read
            shown["size"] = entry.stat(follow_symlinks=False).st_size
    return shown


def _shown(path: PurePosixPath | str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _excerpt(hit: re.Match[str]) -> str:
    start = max(0, min(hit.start() - EXCERPT_CHARS // 3, len(hit.string) - EXCERPT_CHARS))
    end = start + EXCERPT_CHARS
    return "…" * (start > 0) + hit.string[start:end] + "…" * (end < len(hit.string))
