"""`title` and `preview` on every kind of tool, as a request for approval shows them."""

import json

import pytest

from tests.support.mcp_servers import wire_server
from tests.support.turns import pipeline, scripted
from toolaware import ConfigError
from toolaware.integrations.data_protection import DataProtectionTools
from toolaware.tools import FileSystemTool, HTTPTool, OpenAPITools, ShellTool, SQLTool

URL = "http://127.0.0.1:1"  # every step pauses, so nothing is sent
PATHS = {
    "/a": {"post": {"operationId": "cancelOrder", "summary": "Cancel an order."}},
    "/b": {"post": {"operationId": "placeOrder"}},
}
API = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": PATHS}


def saying(text):
    return lambda args, ctx: f"{text} for {ctx.user.id}"


async def shown(source, *steps):
    async with pipeline(scripted(*steps), [source], {"confirm": ["*"]}) as app:
        return [(step.title, step.preview) for step in (await app.run("Go", user="ada")).pending]


@pytest.mark.parametrize(
    ("build", "step", "title"),
    [
        (lambda at, **kw: HTTPTool("order", URL, method="POST", **kw), ("order", {}), "Shop"),
        (lambda at, **kw: ShellTool(["true"], at, **kw), ("shell.run", {"command": ["true"]}), "Shop"),
        (
            lambda at, **kw: FileSystemTool(at, True, **kw),
            ("files.write", {"path": "a", "content": "b"}),
            "Shop - write",
        ),
        (
            lambda at, **kw: SQLTool(f"sqlite:///{at}/a.db", {"clear_cart": "DELETE FROM cart"}, **kw),
            ("sql.clear_cart", {}),
            "Shop - clear cart",
        ),
        (
            lambda at, **kw: OpenAPITools(API, base_url=URL, **kw),
            ("api.cancelOrder", {}),
            "Shop - Cancel an order",
        ),
        (lambda at, **kw: DataProtectionTools(**kw), ("data.redact", {"text": "a"}), "Shop - redact"),
        (lambda at, **kw: wire_server(**kw), ("wire.echo", {}), "Shop - echo"),
    ],
)
async def test_every_kind_takes_a_title_and_a_preview(build, step, title, tmp_path):
    (tmp_path / "a.db").touch()
    source = build(tmp_path, title="Shop", preview=saying("This"))
    assert await shown(source, step) == [(title, "This for ada")]


async def test_a_servers_own_titles_show_and_each_tool_gets_its_own_preview(tmp_path):
    schema = {"inputSchema": {"type": "object"}}
    more = [
        {"name": "a", "title": "Add", **schema},
        {"name": "b", "annotations": {"title": "Book"}, **schema},
    ]
    (tmp_path / "tools.json").write_text(json.dumps(more))
    server = wire_server(
        env={"WIRE_TOOLS": str(tmp_path / "tools.json")},
        title={"wire.echo": "Repeat"},
        preview={"[ab]": saying("Either"), "b": saying("B")},
    )
    assert await shown(server, ("wire.a", {}), ("wire.b", {}), ("wire.echo", {})) == [
        ("Add", "Either for ada"),
        ("Book", "B for ada"),
        ("Repeat", None),
    ]


@pytest.mark.parametrize(
    ("title", "titles"),
    [
        (None, ["Cancel an order", None]),
        ({"*Order": "Shop"}, ["Shop - Cancel an order", "Shop - place order"]),
        ({"cancelOrder": "Stornieren"}, ["Stornieren", None]),
    ],
)
def test_a_summary_is_a_title_and_only_an_exact_name_replaces_it(title, titles):
    assert [tool.title for tool in OpenAPITools(API, base_url=URL, title=title)] == titles


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"title": {"wirte": "Save"}}, "wirte"),
        ({"preview": {"write": "Save"}}, "function"),
        ({"title": 1}, "text"),
    ],
)
def test_a_wrong_title_or_preview_is_refused_at_the_start(options, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        FileSystemTool(tmp_path, True, **options)
