import json
import socket
import threading
from contextlib import asynccontextmanager
from typing import Annotated

import jsonschema
import pytest
import uvicorn
import yaml
from fastapi import FastAPI, Form, Header, Query, Request, UploadFile
from pydantic import BaseModel

from toolaware.dto.people import User
from toolaware.errors import ConfigError, ToolError
from toolaware.tools import OpenAPITools
from toolaware.tools.context import ToolContext

NEVER_CALLED = "https://api.example.com"
BY_USER = {"owner": lambda ctx: ctx.user.id}
started = threading.Event()


@asynccontextmanager
async def lifespan(_):
    started.set()
    yield


app = FastAPI(lifespan=lifespan, generate_unique_id_function=lambda route: route.name)


class Task(BaseModel):
    title: str
    due: str | None = None
    parts: list["Task"] = []


class Project(BaseModel):
    owner: str
    tasks: list[Task]


@app.get("/{owner}/tasks")
def find(
    owner: str,
    x_token: Annotated[str, Header()],
    x_lang: Annotated[str, Header()] = "en",
    tag: Annotated[list[str] | None, Query()] = None,
) -> list[Task]:
    """Find tasks."""
    return [Task(title=f"{owner} {x_token} {x_lang} {tag}")]


@app.put("/{owner}/project")
def save(owner: str, project: Project) -> Project:
    return Project(owner=f"{owner}/{project.owner}", tasks=project.tasks)


@app.post("/sum")
def total(numbers: list[int]) -> int:
    return sum(numbers)


@app.post("/note")
def note(text: Annotated[str, Form()]) -> str:
    return text


@app.post("/upload")
async def upload(
    file: UploadFile, more: list[UploadFile] | None = None, note: Annotated[str, Form()] = ""
) -> list[str]:
    return [note, *[f"{f.filename} {f.content_type} {await f.read()}" for f in (file, *(more or ()))]]


@app.api_route("/v1/echo", methods=["GET", "POST"], include_in_schema=False)
async def echo(request: Request):
    return {"query": request.query_params.multi_items(), "body": (await request.body()).decode()}


@pytest.fixture(scope="module")
def url():
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert started.wait(30)
        yield address
        server.should_exit = True
        thread.join()


async def call(tools, name, /, **args):
    tool = next(tool for tool in tools if tool.name == f"api.{name}")
    args = tool.tidy(args)
    assert tool.problems(args) == []
    result = await tool.handler(**tool.keywords(args, ToolContext(User("ada"), deps="t-1")))
    jsonschema.validate(result, tool.output_schema)
    return result["body"]


def document(method="get", schemas=None, **operation):
    return {
        "openapi": "3.0.3",
        "paths": {"/echo": {method: {"operationId": "echo", **operation}}},
        "components": {"schemas": schemas or {}},
    }


def body(schema):
    return {"required": True, "content": {"application/json": {"schema": schema}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


async def test_a_fastapi_application_becomes_tools(url):
    tools = OpenAPITools(app.openapi(), base_url=url, headers=lambda ctx: {"X-Token": ctx.deps})
    reads = {tool.name: tool.read_only for tool in tools}
    assert reads == {
        "api.find": True,
        "api.save": False,
        "api.total": False,
        "api.note": False,
        "api.upload": False,
    }
    assert tools.skipped == {}
    finder = next(iter(tools))
    assert "Find tasks." in finder.description and "x-token" not in finder.parameters["properties"]
    (task,) = finder.output_schema["$defs"].values()
    assert list(task["properties"]) == ["title", "due", "parts"]
    found = await call(tools, "find", owner="bob", tag=["a", "b&c"], **{"x-lang": "fr"})
    assert found[0]["title"] == "bob t-1 fr ['a', 'b&c']"
    assert await call(tools, "total", body=[1, 2]) == 3
    assert await call(tools, "note", text="a&b=é") == "a&b=é"


async def test_files_reach_a_fastapi_application(url):
    tools = OpenAPITools(app.openapi(), base_url=url)
    more = [{"content": "AP8=", "base64": True, "filename": "é.png"}, "plain"]
    assert await call(tools, "upload", file={"content": "a,b", "filename": "t.csv"}, more=more, note="é") == [
        "é",
        "t.csv text/csv b'a,b'",
        r"é.png image/png b'\x00\xff'",
        "more application/octet-stream b'plain'",
    ]


async def test_a_header_argument_neither_replaces_the_developers_nor_adds_one(url):
    tools = OpenAPITools(app.openapi(), base_url=url, headers=lambda ctx: {"X-Token": "t", "X-LANG": "de"})
    assert (await call(tools, "find", owner="a", **{"x-lang": "fr"}))[0]["title"] == "a t de None"
    with pytest.raises(ToolError, match="one line"):
        await call(tools, "find", owner="a", **{"x-lang": "fr\r\nX-Admin: 1"})


async def test_bind_fills_path_and_body_and_recursive_schemas_are_checked(url):
    tools = OpenAPITools(app.openapi(), base_url=url, operations=["s*", "total"], bind=BY_USER)
    saver, _ = tools
    assert list(saver.parameters["properties"]) == ["tasks"]
    assert saver.problems({"tasks": [{"title": "a", "parts": [{"title": 1}]}]})
    tasks = [{"title": "a", "parts": [{"title": "b", "due": None}]}]
    saved = await call(tools, "save", owner="bob", body_owner="bob", tasks=tasks)
    assert (saved["owner"], saved["tasks"][0]["parts"][0]["title"]) == ("ada/ada", "b")


async def test_the_base_url_may_hold_a_bound_placeholder(url):
    tools = OpenAPITools(document(), base_url=url + "/{version}", bind={"version": lambda ctx: "v1"})
    assert await call(tools, "echo") == {"query": [], "body": ""}


def test_a_bind_that_would_not_scope_is_refused():
    with pytest.raises(ConfigError, match="ownr"):
        OpenAPITools(app.openapi(), base_url=NEVER_CALLED, bind={"ownr": str})
    many = document("post", requestBody=body({"type": "array", "items": {"properties": {"owner": {}}}}))
    with pytest.raises(ConfigError, match=r"paths./echo.post.*nested"):
        OpenAPITools(many, base_url=NEVER_CALLED, bind=BY_USER)


async def test_the_forms_of_openapi_3_0(url):
    schemas = {
        "Base": {"required": ["id", "size"], "properties": {"id": {"type": "integer", "readOnly": True}}},
        "Size": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
    }
    own = {
        "size": ref("Size"),
        "nullable": {"type": "string", "enum": ["a"], "nullable": True},
        "word": {"type": "string", "pattern": r"^\p{L}+$"},
        "base": ref("Base"),
    }
    source = document("post", schemas, requestBody=body({"allOf": [ref("Base"), {"properties": own}]}))
    (tool,) = tools = OpenAPITools(source, base_url=f"{url}/v1/")
    assert set(tool.parameters["properties"]) == set(own)
    assert tool.problems({}) and tool.problems({"size": 0}) and tool.problems({"size": 1, "nullable": "b"})
    args = {"size": 1, "nullable": None, "word": "é", "base": {"size": 1}}
    assert json.loads((await call(tools, "echo", **args))["body"]) == args


async def test_query_styles_cannot_reach_what_is_fixed_or_bound(url):
    styles = {
        "v": {},
        "owner": {},
        "flat": {},
        "csv": {"explode": False},
        "pipe": {"style": "pipeDelimited"},
        "deep": {"style": "deepObject"},
        "json": {"content": {"application/json": {}}},
    }
    parameters = [{"name": name, "in": "query", **style} for name, style in styles.items()]
    source = document(parameters=[*parameters, {"name": "Host", "in": "header"}])
    (tool,) = tools = OpenAPITools(source, base_url=f"{url}/v1?v=2", bind=BY_USER)
    assert list(tool.parameters["properties"]) == ["flat", "csv", "pipe", "deep", "json"]
    sent = await call(tools, "echo", flat={"a": 1}, csv=[1, 2], pipe=[1, 2], deep={"k": True}, json=["x"])
    assert dict(sent["query"]) == {
        "v": "2",
        "owner": "ada",
        "a": "1",
        "csv": "1,2",
        "pipe": "1|2",
        "deep[k]": "true",
        "json": '["x"]',
    }
    for key in ("v", "OWNER", "owner[]"):
        with pytest.raises(ToolError, match="another parameter"):
            await call(tools, "echo", flat={key: "bob"})


@pytest.mark.parametrize(("name", "dump"), [("api.json", json.dumps), ("api.YAML", yaml.safe_dump)])
def test_a_file_saved_on_windows_gives_the_same_tools(tmp_path, name, dump):
    (tmp_path / name).write_text(dump(app.openapi()) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    from_file, from_dict = (
        {tool.name: tool.parameters["properties"] for tool in OpenAPITools(source, base_url=NEVER_CALLED)}
        for source in (tmp_path / name, app.openapi())
    )
    assert from_file == from_dict


def test_yaml_words_stay_words(tmp_path):
    (tmp_path / "api.yml").write_text(
        "openapi: 3.1.0\npaths:\n  /a/{id}:\n    parameters:\n"
        "      - {name: on, in: query, required: true, schema: {enum: [no, 2027-01-04, 1.5, 7, null]}}\n"
        "    get: {responses: {200: {content: {application/json: {schema: {type: string}}}}}}\n"
    )
    (tool,) = OpenAPITools(tmp_path / "api.yml", base_url=NEVER_CALLED)
    assert (tool.name, tool.parameters["required"]) == ("api.get_a_id", ["id", "on"])
    assert tool.parameters["properties"]["on"]["enum"] == ["no", "2027-01-04", 1.5, 7, None]
    assert tool.output_schema["properties"]["body"] == {"type": "string"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"swagger": "2.0"}, "at openapi"),
        ({"openapi": "3.1.0", "paths": []}, "`paths` must be an object"),
        ({"openapi": "3.1.0"}, "no usable operation"),
        ({"openapi": "3.1.0", "paths": {".example.org/": {"get": {}}}}, "start with /"),
        (document(parameters={}), "paths./echo.*`parameters` must be a list"),
        (document(parameters=[{"in": "query"}]), r"paths./echo.get: parameters\[0\]"),
        (
            document(parameters=[{"in": "query", "name": "a", "schema": {"type": "text"}}]),
            "echo.get.*properties.a",
        ),
        (document("post", requestBody=body(ref("Absent"))), "paths./echo.post.*Absent"),
        (document("post", {"A": ref("A")}, requestBody=body(ref("A"))), "only to itself"),
        (document("post", {"A": {"allOf": [ref("A")]}}, requestBody=body(ref("A"))), "paths./echo.post"),
        (document("post", requestBody=body({"items": {"$ref": "other.json#/A"}})), "never fetched"),
    ],
)
def test_a_malformed_document_is_refused_with_its_place(source, cause):
    with pytest.raises(ConfigError, match=cause):
        OpenAPITools(source, base_url=NEVER_CALLED)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{\n"openapi": }', "line 2"),
        ("a.yaml", "a: 1\n b: [", "line 2"),
        ("a.yaml", "a: &a [*a]", "cannot be read"),
        (
            "a.yaml",
            "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40)),
            "values",
        ),
    ],
    ids=["json", "yaml", "cycle", "aliases"],
)
def test_an_unreadable_file_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=cause):
        OpenAPITools(tmp_path / name, base_url=NEVER_CALLED)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"get": 7}, "must be an object"),
        ({"get": {"operationId": 7}}, "operationId"),
        ({"get": {"operationId": "two\nlines"}}, "not a tool name"),
        ({"get": {}, "parameters": {}}, "must be a list"),
        ({"get": {"parameters": [{"in": "body", "name": "a"}]}}, "parameters[0]"),
        ({"get": {"parameters": [{"in": "header", "name": "a b"}]}}, "name of a header"),
        ({"get": {"parameters": [{"in": "query", "name": "a", "style": "matrix"}]}}, "style 'matrix'"),
        ({"get": {"responses": {"200": ref("Absent")}}}, "points to nothing"),
        ({"post": {"requestBody": body({"type": "file"})}}, "'file'"),
        ({"post": {"requestBody": body({"enum": ["x" * 70_000]})}}, "the limit is 64,000"),
        ({"post": {"requestBody": body({"items": {"properties": {"owner": {}}}})}}, "nested"),
        ({"post": {"requestBody": {"content": {"image/png": {}}}}}, "image/png"),
        (
            {"post": {"requestBody": {"content": {"multipart/mixed": {"schema": {"type": "array"}}}}}},
            "named fields",
        ),
        ({"trace": {}}, "never sent"),
        ({"$ref": "other.yaml"}, "never fetched"),
        (None, "must be an object"),
    ],
)
def test_a_fault_costs_only_its_own_operation(item, cause, caplog):
    source = document(parameters=[{"in": "query", "name": "owner"}])
    source["paths"] = {"/bad": item, **source["paths"]}
    source["components"]["securitySchemes"] = {"broken": ref("Absent")}
    tools = OpenAPITools(source, base_url=NEVER_CALLED, bind=BY_USER)
    (reason,) = tools.skipped.values()
    assert [tool.name for tool in tools] == ["api.echo"]
    assert cause in reason and "paths./bad" in reason and "openapi_operation_skipped" in caplog.text
    assert OpenAPITools(source, base_url=NEVER_CALLED, operations=["echo"]).skipped == {}


def test_a_name_that_only_a_skipped_operation_has_is_no_misspelling():
    source = document()
    source["paths"]["/{owner}/{id}"] = {"put": {"requestBody": {"content": {"image/png": {}}}}}
    tools = OpenAPITools(source, base_url=NEVER_CALLED, bind=BY_USER, allow_slashes=["id"])
    assert list(tools.skipped) == ["put_owner_id"]
    with pytest.raises(ConfigError, match="allow_slashes names"):
        OpenAPITools(source, base_url=NEVER_CALLED, allow_slashes=["di"])


def test_a_recursive_reference_of_draft_2019_is_checked():
    schemas = {"Tree": {"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}}}
    (tool,) = OpenAPITools(document("post", schemas, requestBody=body(ref("Tree"))), base_url=NEVER_CALLED)
    assert tool.problems({"body": [[1]]}) and not tool.problems({"body": [[[]]]})


def test_a_long_schema_loses_its_inner_descriptions_and_none_of_its_rules(caplog):
    schemas = {"Big": {"properties": {"size": {"type": "integer", "description": "words " * 12_000}}}}
    fields = {"properties": {"big": {**ref("Big"), "description": "Kept."}}}
    (tool,) = OpenAPITools(document("post", schemas, requestBody=body(fields)), base_url=NEVER_CALLED)
    assert tool.parameters["properties"]["big"]["description"] == "Kept."
    assert tool.problems({"big": {"size": "1"}}) and not tool.problems({"big": {"size": 1}})
    assert "openapi_descriptions_left_out" in caplog.text


def test_a_wrong_value_anywhere_gives_tools_or_a_config_error():
    source = json.loads(json.dumps(app.openapi()))
    source["paths"] = {"/{owner}/project": source["paths"]["/{owner}/project"]}
    nodes, refused = [source], 0
    for node in nodes:
        for key, right in list(node.items() if isinstance(node, dict) else enumerate(node)):
            nodes += [right] * isinstance(right, dict | list)
            for node[key] in (None, 7, [[]]):
                try:
                    OpenAPITools(source, base_url=NEVER_CALLED)
                except ConfigError:
                    refused += 1
            node[key] = right
    assert refused > 50
