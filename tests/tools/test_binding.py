import sqlite3

import pytest

from tests.support.http_recorder import serving
from tests.support.turns import codes, pipeline, scripted
from toolaware import Tool, tool
from toolaware.tools import FileSystemTool, HTTPTool, OpenAPITools, ShellTool, SQLTool

BIND = {"user_id": lambda ctx: ctx.user.id}


async def run(tools, name, args, user="ada", **inputs):
    return await pipeline(scripted((name, args)), tools).run("Go", user=user, **inputs)


@pytest.mark.parametrize("spelling", ["userId", "UserID", "user-id", "USER_ID", "X-User-Id"])
async def test_another_spelling_is_bound_in_a_schema_and_refused_where_keys_are_open(spelling):
    options = {"handler": lambda **args: args, "bind": BIND}
    named = Tool(
        "t", parameters={"properties": {spelling: {}, "user": {}}, "required": [spelling]}, **options
    )
    assert list(named.parameters["properties"]) == ["user"]
    results = [
        (await run([t], "t", {spelling: "bob"})).trace.steps[0].result for t in (named, Tool("t", **options))
    ]
    assert results == [{"user_id": "ada", spelling: "ada"}, None]


async def test_a_function_gets_both_spellings_and_an_exact_name_wins():
    def both(user_id: str, userId: str, userid: str):
        return [user_id, userId, userid]

    made = tool(bind={"userid": lambda ctx: "own", **BIND})(both)
    assert (await run([made], "both", {"userId": "bob"})).trace.steps[0].result == ["ada", "ada", "own"]


async def test_a_query_and_a_command_are_bound_in_another_spelling(tmp_path):
    sqlite3.connect(tmp_path / "db").close()
    queries = {"one": "SELECT :user_id AS who", "two": "SELECT :userId AS who"}
    tools = [
        SQLTool(f"sqlite:///{tmp_path}/db", queries, bind=BIND),
        ShellTool(["echo one {user_id}", "echo two {userId}"], tmp_path, bind=BIND),
    ]
    assert (await run(tools, "sql.two", {"userId": "bob"})).trace.steps[0].result["rows"] == [{"who": "ada"}]
    turn = await run(tools, "shell.run", {"command": ["echo", "two", "{userId}"]})
    assert turn.trace.steps[0].result["stdout"] == "two ada\n"


def posting(name, schema):
    body = {"content": {"application/json": {"schema": {"type": "object", "properties": schema}}}}
    return {"post": {"operationId": name, "requestBody": body}}


async def test_an_api_is_bound_in_another_spelling_at_any_depth():
    paths = {
        "/{user_id}/notes": posting("note", {"extra": {"type": "object"}}),
        "/{userId}/invoices": {"get": {"operationId": "invoices"}},
        "/find": posting("find", {"filter": {"properties": {"userId": {}}}}),
    }
    with serving() as server:
        api = OpenAPITools({"openapi": "3.1.0", "paths": paths}, base_url=server.url, bind=BIND)
        single = HTTPTool("single", server.url + "/{user_id}/{userId}", bind=BIND)
        await run([api], "api.invoices", {"userId": "bob"})
        await run([single], "single", {"userId": "bob"})
        assert codes(await run([api], "api.note", {"extra": {"userId": "bob"}})) == ["tool_error"]
    assert [request.path for request in server.seen] == ["/ada/invoices", "/ada/ada"]
    assert list(api.skipped) == ["find"]


@pytest.fixture
def homes(tmp_path):
    (tmp_path / "users/ada/notes").mkdir(parents=True)
    (tmp_path / "users/ada/notes/a.txt").write_text("diary")
    return tmp_path


def folder(ctx):
    return f"users/{ctx.user.id.lower()}"


@pytest.mark.parametrize(
    ("make", "name", "args"),
    [
        (lambda root: FileSystemTool(root, bind={"folder": folder}), "files.read", {"path": "a.txt"}),
        (lambda root: FileSystemTool(root, bind={"path": folder}), "files.search", {"query": "diary"}),
        (
            lambda root: ShellTool(["cat"], root, bind={"folder": folder}),
            "shell.run",
            {"command": ["cat", "a.txt"]},
        ),
        (
            lambda root: ShellTool(["cat {home}/a.txt"], root, bind={"home": folder}),
            "shell.run",
            {"command": ["cat", "{home}/a.txt"]},
        ),
    ],
)
async def test_an_id_with_a_slash_does_not_lead_into_anothers_folder(homes, make, name, args):
    step = (await run([make(homes)], name, args, user="Ada/notes")).trace.steps[0]
    assert (step.result, step.error_code) == (None, "tool_error")
    assert "such as its hash" in step.error


async def test_the_developers_own_slashes_still_make_a_folder(homes):
    files = FileSystemTool(homes, bind={"folder": lambda ctx: "users/ada"})
    turn = await run([files], "files.read", {"path": "notes/a.txt"}, user="https://id.example.com/7")
    assert turn.trace.steps[0].result["content"] == "diary"
