import os

import pytest

from tests.support.turns import pipeline, scripted
from toolaware.dto.people import User
from toolaware.errors import ConfigError, ToolError
from toolaware.tools import files
from toolaware.tools.context import ToolContext
from toolaware.tools.files import FileSystemTool

BY_USER = {"folder": lambda ctx: ctx.user.id}


def call(tools, verb, user="ada", **args):
    tool = next(tool for tool in tools if tool.name == f"files.{verb}")
    args = tool.tidy(args)
    assert tool.problems(args) == []
    return tool.handler(**tool.keywords(args, ToolContext(User(user))))


@pytest.fixture
def root(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "root-other"
    (root / "notes").mkdir(parents=True)
    (root / "notes/a.txt").write_text("first\nThe needle (a.*)\n")
    outside.mkdir()
    (outside / "private.txt").write_text("private needle")
    (root / "to-folder").symlink_to(outside)
    (root / "to-file").symlink_to(outside / "private.txt")
    (root / "dangling").symlink_to(outside / "new.txt")
    (root / "loop").symlink_to("loop")
    (root / "inner").symlink_to("notes")
    return root


def test_only_a_writable_one_offers_write(root):
    assert [tool.name for tool in FileSystemTool(root)] == ["files.list", "files.read", "files.search"]
    tools = list(FileSystemTool(root, writable=True, name="docs", timeout=3, cache_for=5))
    assert [(tool.name, tool.timeout) for tool in tools if not tool.read_only] == [("docs.write", 3)]
    assert all(tool.output_schema and "folder" not in tool.parameters["properties"] for tool in tools)


def test_list_read_search_and_write(root):
    tools = FileSystemTool(root, writable=True)
    assert call(tools, "write", path="new/é.txt", content="é") == {"path": "new/é.txt", "size": 2}
    assert call(tools, "list", path="new")["entries"] == [
        {"name": "é.txt", "path": "new/é.txt", "type": "file", "size": 2}
    ]
    assert call(tools, "read", path="inner/../new/é.txt")["content"] == "é"
    match = {"path": "notes/a.txt", "line": 2, "text": "The needle (a.*)"}
    assert call(tools, "search", query="NEEDLE")["matches"] == [match]
    assert call(tools, "search", query="(a.*", path="inner/a.txt")["matches"] == [match]
    assert call(tools, "search", query="f.rst")["matches"] == []


@pytest.mark.parametrize(
    ("verb", "args"), [("list", {}), ("read", {}), ("search", {"query": "p"}), ("write", {"content": "x"})]
)
def test_no_spelling_or_link_leaves_the_root(root, verb, args):
    tools, outside = FileSystemTool(root, writable=True), root.with_name("root-other")
    for path in (
        *("..", "../root-other/private.txt", "notes/../../root-other", "../root/notes/a.txt"),
        *(str(outside), str(outside / "private.txt"), "to-folder", "to-folder/private.txt", "to-file"),
        *("to-folder/sub/new.txt", "dangling", "loop", "loop/../to-file", "loop/../to-folder/private.txt"),
        *("notes/a.txt\0", "a/" * 600, "x" * 300),
    ):
        with pytest.raises(ToolError) as refusal:
            call(tools, verb, path=path, **args)
        assert str(root.parent) not in refusal.value.message
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [
        ("private.txt", "private needle")
    ]


def test_a_link_swapped_in_after_the_check_is_not_followed(root, monkeypatch):
    tools = FileSystemTool(root, writable=True)
    monkeypatch.setattr(os.path, "realpath", str)  # as if each link had been a plain file when it was checked
    for path in ("to-file", "to-folder/private.txt"):
        with pytest.raises(ToolError):
            call(tools, "read", path=path)
        with pytest.raises(ToolError):
            call(tools, "write", path=path, content="x")


def test_a_listing_says_nothing_of_where_a_link_leads(root):
    entries = call(FileSystemTool(root), "list")["entries"]
    assert entries[-2] == {"name": "to-file", "path": "to-file", "type": "link", "size": None}


def test_what_is_not_a_text_file_is_refused_and_skipped(root):
    folder = root / "odd"
    folder.mkdir()
    os.mkfifo(folder / "pipe")
    (folder / "latin").write_bytes(b"caf\xe9")
    (folder / "binary").write_bytes(b"a\0b")
    (folder / "large").write_text("a" * 101)
    tools = FileSystemTool(root, writable=True, max_bytes=100)
    causes = {"pipe": "regular", "latin": "UTF-8", "binary": "UTF-8", "large": "limit", ".": "is a folder"}
    for name, cause in (causes | {"absent": "No such file"}).items():
        with pytest.raises(ToolError, match=cause):
            call(tools, "read", path=f"odd/{name}")
    assert call(tools, "search", query="a", path="odd") == {
        "matches": [],
        "skipped_files": 4,
        "truncated": False,
    }
    for verb, args in (("list", {}), ("search", {"query": "a"}), ("write", {"content": "a"})):
        with pytest.raises(ToolError):
            call(tools, verb, path="odd/pipe", **args)
    with pytest.raises(ToolError, match="at most 100"):
        call(tools, "write", path="b", content="é" * 51)


def test_a_file_saved_on_windows_reads_like_a_clean_one(root):
    (root / "w.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert call(FileSystemTool(root), "read", path="w.txt")["content"] == "one\ntwo\n"
    assert call(FileSystemTool(root), "search", query="two")["matches"][0]["text"] == "two"


@pytest.mark.parametrize(
    "saved", [b"\xef\xbb\xbfone\r\ntwo\r\n", b"one\r\ntwo", b"\xef\xbb\xbfone\n", b"one\n"]
)
def test_a_file_that_is_read_and_written_back_keeps_its_mark_and_line_ends(root, saved):
    (root / "w.txt").write_bytes(saved)
    tools = FileSystemTool(root, writable=True)
    content = call(tools, "read", path="w.txt")["content"]
    call(tools, "write", path="w.txt", content=content.replace("one", "1"))
    assert (root / "w.txt").read_bytes() == saved.replace(b"one", b"1")


def test_every_cut_is_stated(root, monkeypatch):
    (root / "long").write_text("é" * 1000 + "pin" + "é" * 1000 + "\npin" * 200)
    tools = FileSystemTool(root, max_chars=1500)
    first = call(tools, "read", path="long")
    rest = call(tools, "read", path="long", offset=first["next_offset"])
    assert (first["truncated"], rest["truncated"]) == (True, False)
    assert first["content"] + rest["content"] == (root / "long").read_text()
    found = call(tools, "search", query="pin")
    assert found["truncated"] and len(found["matches"]) == files.MAX_MATCHES
    assert found["matches"][0]["text"] == "…" + "é" * 100 + "pin" + "é" * 197 + "…"
    monkeypatch.setattr(files, "MAX_ENTRIES", 2)
    monkeypatch.setattr(files, "MAX_SEARCHED_FILES", 2)
    assert call(tools, "list")["truncated"] and call(tools, "search", query="absent")["truncated"]


def test_a_write_keeps_the_mode_and_a_failed_one_keeps_the_file(root, monkeypatch):
    tools, file = FileSystemTool(root, writable=True), root / "notes/a.txt"
    file.chmod(0o600)
    call(tools, "write", path="notes/a.txt", content="second")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ToolError, match="No space"):
        call(tools, "write", path="notes/a.txt", content="third")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("second", 0o600)
    assert os.listdir(file.parent) == ["a.txt"]


def test_a_bound_folder_keeps_users_apart(root):
    tools = FileSystemTool(root, writable=True, bind=BY_USER)
    assert call(tools, "list")["entries"] == call(tools, "search", query="needle")["matches"] == []
    call(tools, "write", user="bob", path="diary", content="bob's")
    call(tools, "write", path="diary", content="ada's", folder="bob")
    (root / "ada/shortcut").symlink_to("../bob/diary")
    assert (root / "bob/diary").read_text() == "bob's"
    assert [match["text"] for match in call(tools, "search", query="'s")["matches"]] == ["ada's"]
    for path in ("../bob/diary", "shortcut"):
        with pytest.raises(ToolError, match="outside"):
            call(tools, "read", path=path)


@pytest.mark.parametrize("folder", [None, "", ".", "..", "/", "ada/../notes", "inner", "to-folder", "a\0"])
def test_an_odd_bound_folder_opens_nothing(root, folder):
    with pytest.raises(ToolError, match="no usable folder"):
        call(FileSystemTool(root, bind={"folder": lambda ctx: folder}), "list")


def test_mistakes_of_setup_are_named(root):
    with pytest.raises(ConfigError, match="not a folder"):
        FileSystemTool(root / "absent")
    with pytest.raises(ConfigError, match="user_id"):
        FileSystemTool(root, bind={"user_id": str})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{s1.content}}", None),
        ("{{s1.content}} from {{s2.path}}", None),
        ("{{s3.entries[*].name}}", None),
        ("{{s1.content}}{{s2.content}}", b"1,ab\n2,b\n"),
        ("{{s1.path}} {{s3.entries[0].name}}", b"r.csv a.txt"),
    ],
)
async def test_no_write_gets_a_part_for_the_whole(tmp_path, monkeypatch, content, expected):
    monkeypatch.setattr(files, "MAX_ENTRIES", 1)
    (tmp_path / "a.txt").touch()
    (tmp_path / "r.csv").write_bytes(b"1,ab\n2,b\n")
    llm = scripted(
        ("files.read", {"path": "r.csv"}),
        ("files.read", {"path": "r.csv", "offset": 6}),
        ("files.list", {}),
        ("files.write", {"path": "copy", "content": content}),
    )
    async with pipeline(llm, [FileSystemTool(tmp_path, writable=True, max_chars=6)]) as app:
        turn = await app.run("Copy it", user="ada")
        if turn.pending:
            turn = await app.resume(turn.correlation_id, user="ada", approve=[turn.pending[0].id])
    write = turn.trace.steps[3]
    if expected:
        assert (tmp_path / "copy").read_bytes() == expected
    else:
        assert (write.error_code, "is not whole" in write.error) == ("invalid_args", True)
        assert not (tmp_path / "copy").exists()
