"""What an operation puts on the wire."""

import email
import email.policy
import json
from urllib.parse import parse_qsl, unquote
from uuid import UUID

import pytest

from tests.support.http_recorder import serving
from toolaware.dto.people import User
from toolaware.errors import ConfigError, ToolError
from toolaware.tools import HTTPTool, OpenAPITools
from toolaware.tools.context import ToolContext

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
JSON = "application/json"
BY_USER = {"owner": lambda ctx: ctx.user.id}
TEXT, BINARY = {"type": "string"}, {"type": "string", "format": "binary"}

# The values and results of "Style Examples" in OpenAPI 3.2. None is its n/a.
VALUES = ["blue", ["blue", "black", "brown"], {"R": 100, "G": 200, "B": 150}]
TABLE = {
    ("matrix", False): [";color=blue", ";color=blue,black,brown", ";color=R,100,G,200,B,150"],
    ("matrix", True): [";color=blue", ";color=blue;color=black;color=brown", ";R=100;G=200;B=150"],
    ("label", False): [".blue", ".blue,black,brown", ".R,100,G,200,B,150"],
    ("label", True): [".blue", ".blue.black.brown", ".R=100.G=200.B=150"],
    ("simple", False): ["blue", "blue,black,brown", "R,100,G,200,B,150"],
    ("simple", True): ["blue", "blue,black,brown", "R=100,G=200,B=150"],
    ("form", False): ["color=blue", "color=blue,black,brown", "color=R,100,G,200,B,150"],
    ("form", True): ["color=blue", "color=blue&color=black&color=brown", "R=100&G=200&B=150"],
    ("spaceDelimited", False): [None, "color=blue%20black%20brown", "color=R%20100%20G%20200%20B%20150"],
    ("pipeDelimited", False): [None, "color=blue%7Cblack%7Cbrown", "color=R%7C100%7CG%7C200%7CB%7C150"],
    ("deepObject", True): [None, None, "color%5BR%5D=100&color%5BG%5D=200&color%5BB%5D=150"],
    ("deepObject", False): [None, None, "color%5BR%5D=100&color%5BG%5D=200&color%5BB%5D=150"],
}


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def send(server):
    async def send(operation, args, path="/x", method="post", **options):
        document = {"openapi": "3.2.0", "paths": {path: {method: operation}}}
        (tool,) = OpenAPITools(document, **{"base_url": server.url, **options})
        return await sent(server, tool, args)

    return send


async def sent(server, tool, args):
    args = tool.tidy(args)
    assert tool.problems(args) == []
    await tool.handler(**tool.keywords(args, ToolContext(User("ada"))))
    return server.seen.pop()


def parameter(place, name="color", **more):
    return {"parameters": [{"name": name, "in": place, **more}]}


def form(media, properties=None, encoding=None, **schema):
    content = {"schema": {"properties": properties or {}, **schema}, "encoding": encoding or {}}
    return {"requestBody": {"content": {media: content}}}


def parts(request):
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    message = email.message_from_bytes(head + request.body, policy=email.policy.HTTP)
    return [
        (
            p.get_param("name", header="Content-Disposition"),
            p.get_payload(decode=True),
            p["Content-Type"],
            p.get_filename(),
        )
        for p in message.iter_parts()
    ]


@pytest.mark.parametrize(("style", "explode"), TABLE)
async def test_every_style_gives_the_specifications_example_in_every_place(send, style, explode):
    how = {"style": style, "explode": explode}
    for value, expected in zip(VALUES, TABLE[style, explode], strict=True):
        args = {"color": value}
        if style in ("matrix", "label", "simple"):
            assert (await send(parameter("path", **how), args, "/x/{color}")).path == f"/x/{expected}"
        elif expected:
            assert (await send(parameter("query", **how), args)).path == f"/x?{expected}"
            assert (await send(form(FORM, {"color": {}}, {"color": how}), args)).body.decode() == expected
            request = await send(form(MULTIPART, {"color": {}}, {"color": how}), args)
            assert [(name, data.decode()) for name, data, *_ in parts(request)] == parse_qsl(expected)
        if style == "simple":
            assert (await send(parameter("header", **how), args)).headers["color"] == expected


async def test_the_default_styles_and_content(send):
    args, as_json = {"color": {"R": 1, "G": "a,b"}}, {"content": {"application/json": {}}}
    assert (await send(parameter("path"), args, "/{color}")).path == "/R,1,G,a%2Cb"
    assert (await send(parameter("header"), {"color": "a,b"})).headers["color"] == "a,b"
    assert unquote((await send(parameter("path", **as_json), args, "/{color}")).path) == '/{"R":1,"G":"a,b"}'
    assert (await send(parameter("header", **as_json), args)).headers["color"] == '{"R":1,"G":"a,b"}'
    assert (await send(parameter("query", content={"text/plain": {}}), {"color": "a"})).path == "/x?color=a"
    misplaced = parameter("path", style="pipeDelimited", schema=TEXT)
    assert (await send(misplaced, {"color": "a"}, "/{color}")).path == "/a"
    fields = form(FORM, {"color": {}, "id": {}, "tag": {}}, {"id": {"contentType": "application/json"}})
    body = (await send(fields, {**args, "id": "7", "tag": ["a", True]})).body.decode()
    assert parse_qsl(body) == [("color", '{"R":1,"G":"a,b"}'), ("id", '"7"'), ("tag", "a"), ("tag", "true")]


async def test_reserved_characters_pass_but_start_no_other_parameter(send):
    request = await send(parameter("query", allowReserved=True), {"color": "a/b:c%20%&owner=bob#+"})
    assert request.path == "/x?color=a/b:c%20%25%26owner=bob%23%2B"


async def test_a_stripe_style_write_and_read(send):
    deep = {name: {"style": "deepObject", "explode": True} for name in ("metadata", "items", "expand")}
    args = {"metadata": {"a": "1"}, "items": [{"price": {"id": "p"}, "live": False}], "expand": ["x", "y"]}
    request = await send(form(FORM, dict.fromkeys(deep, True), deep), args)
    assert unquote(request.body.decode()) == (
        "metadata[a]=1&items[0][price][id]=p&items[0][live]=false&expand[0]=x&expand[1]=y"
    )
    assert (await send(form(FORM, {"metadata": {}}, deep), {"metadata": ""})).body == b"metadata="
    request = await send(form(FORM, additionalProperties=False), {}, method="get")
    assert (request.body, request.headers["Content-Type"]) == (b"", None)


@pytest.mark.parametrize(
    ("operation", "value", "cause"),
    [
        (parameter("path", style="label"), "", "one part of a path"),
        (parameter("path", style="label"), ".", "one part of a path"),
        (parameter("path", style="matrix"), {"a": "b/c"}, "one part of a path"),
        (parameter("path", style="matrix", explode=True), {"owner": "bob"}, "another parameter"),
        (parameter("path"), [".."], "one part of a path"),
        (parameter("path"), [], "one part of a path"),
        (parameter("query", style="pipeDelimited"), ["a|b"], "separates"),
        (parameter("header"), ["a,b", "c"], "separates"),
        (parameter("header", explode=True), {"a=b": "c"}, "separates"),
        (parameter("query", explode=False, allowReserved=True), ["a,b"], "separates"),
        (parameter("path", style="label", explode=True), ["a.b"], "separates"),
        (form(MULTIPART, {"color": {}}, {"color": {"explode": False}}), ["Smith, J"], "separates"),
        (parameter("query", style="deepObject"), {"a]": 1}, "bracket"),
        (parameter("query", allowReserved=True), {"%6Fwner": "bob"}, "another parameter"),
        (parameter("querystring", content={FORM: {}}), {"owner": "bob"}, "another parameter"),
        (form(FORM, {"color": {}}, {"color": {"explode": True}}), {"owner": "bob"}, "another parameter"),
        (form(FORM, {"color": {}}, {"color": {"contentType": "text/xml"}}), {"a": 1}, "as text"),
        (form(MULTIPART, {"color": BINARY}), {"content": "!", "base64": True}, "not base64"),
        (form(MULTIPART, {"color": BINARY}), {"content": "", "filename": "../a"}, "no folder"),
        (
            form(MULTIPART, {"color": BINARY}),
            {"content": "", "content_type": "a/b\r\nX: 1"},
            "one media type",
        ),
        (form(MULTIPART, {"color": BINARY}), "\ud800", "plain text"),
    ],
)
async def test_a_value_that_would_mean_something_else_is_not_sent(send, server, operation, value, cause):
    path = "/{owner}/{color}" if "'path'" in str(operation) else "/{owner}"
    with pytest.raises(ToolError, match=cause):
        await send(operation, {"color": value}, path, bind=BY_USER)
    assert server.seen == []


@pytest.mark.parametrize(
    ("path", "args", "expected"),
    [
        ("/files/{id}#get_shared_link", {"id": "7", "q": "a"}, "/files/7?v=2&q=a"),
        ("/responses?beta=true", {"q": "a"}, "/responses?v=2&beta=true&q=a"),
        ("/find?q=fixed&v=1#label", {}, "/find?v=2&q=fixed"),
        ("/find?q={q}&in={shelf}", {"q": "a", "shelf": "b&c"}, "/find?v=2&in=b%26c&q=a"),
        ("/my files{?q}", {"q": "a"}, "/my%20files?v=2&q=a"),
    ],
)
async def test_paths_with_a_label_or_a_query(send, server, path, args, expected):
    assert (await send(parameter("query", "q"), args, path, base_url=f"{server.url}?v=2")).path == expected


async def test_a_deep_object_cannot_repeat_a_bound_parameter(send):
    both = (
        parameter("query", "filter[owner]")["parameters"]
        + parameter("query", "filter", style="deepObject")["parameters"]
    )
    with pytest.raises(ToolError, match="another parameter"):
        await send(
            {"parameters": both}, {"filter": {"owner": "bob"}}, bind={"filter[owner]": BY_USER["owner"]}
        )


async def test_a_path_value_may_hold_a_slash_where_the_developer_says_so(send):
    request = await send({}, {"id": "team/app"}, "/projects/{id}/issues", allow_slashes=["id"])
    assert request.path == "/projects/team%2Fapp/issues"
    with pytest.raises(ToolError, match="no slash"):
        await send({}, {"id": "team/app"}, "/projects/{id}/issues")


async def test_a_multipart_body_has_its_parts_in_the_documents_order_and_types(send):
    either = {"oneOf": [BINARY, TEXT]}
    fields = {"owner": TEXT, "meta": {"type": "object"}, "photo": TEXT, "link": either, "blob": {}}
    operation = form(MULTIPART, fields, {"photo": {"contentType": "image/png"}})
    args = {"blob": {"content": "{}", "content_type": "a/b"}, "link": "u", "photo": "é", "meta": {"a": [1]}}
    request = await send(operation, args, bind=BY_USER, headers={"Content-Type": "application/json"})
    assert parts(request) == [
        ("owner", b"ada", None, None),
        ("meta", b'{"a":[1]}', "application/json", None),
        ("photo", "é".encode(), "image/png", "photo"),
        ("link", b"u", None, None),
        ("blob", b"{}", "a/b", "blob"),
    ]


async def test_a_form_of_several_shapes_is_one_argument(send):
    shapes = [{"properties": {"file": BINARY}, "required": ["file"]}, {"required": ["url"]}]
    request = await send(form(MULTIPART, oneOf=shapes), {"body": {"file": "x", "n": 1}})
    assert parts(request) == [("file", b"x", "application/octet-stream", "file"), ("n", b"1", None, None)]
    assert (await send(form(FORM), {"body": {"a": "b c", "body": 1}})).body == b"a=b%20c&body=1"


async def test_what_openapi_3_2_adds(server):
    whole = {FORM: {"schema": {"type": "object"}, "encoding": {"f": {"style": "deepObject"}}}}
    search = {"requestBody": {"content": {"application/json": {"$ref": "#/components/mediaTypes/Find"}}}}
    document = {
        "openapi": "3.2.0",
        "$self": "https://example.com/api",
        "paths": {
            "/x": {
                "query": search,
                "get": parameter("querystring", "filter", content=whole),
                "additionalOperations": {
                    "COPY": parameter("querystring", "to", content={"application/json": {}})
                },
            }
        },
        "components": {
            "mediaTypes": {"Find": {"schema": {"$ref": "https://example.com/api#/components/schemas/Find"}}},
            "schemas": {"Find": {"properties": {"q": TEXT}}},
        },
    }
    query, get, copy = tools = list(OpenAPITools(document, base_url=server.url))
    assert [tool.read_only for tool in tools] == [True, True, False]
    request = await sent(server, query, {"q": "a"})
    assert (request.method, json.loads(request.body)) == ("QUERY", {"q": "a"})
    assert (await sent(server, get, {"filter": {"a": 1, "f": {"b": 2}}})).path == "/x?a=1&f%5Bb%5D=2"
    request = await sent(server, copy, {"to": ["a"]})
    assert (request.method, request.path) == ("COPY", "/x?%5B%22a%22%5D")


async def test_a_comma_that_is_encoded_is_sent(send):
    request = await send(parameter("path", style="matrix"), {"color": ["a,b", "c"]}, "/{color}")
    assert request.path == "/;color=a%2Cb,c"


async def test_an_integer_is_sent_without_a_fraction_and_a_number_as_it_is(send):
    whole = {"type": "integer"}
    fields = {"n": {"anyOf": [whole, {"type": "null"}]}, "x": {"type": "number"}, "all": {"items": whole}}
    args = {"id": 7.0, "n": 2000.0, "x": 2.0, "all": [1.0]}
    for media, body in ((FORM, b"n=2000&x=2.0&all=1"), (JSON, b'{"n": 2000, "x": 2.0, "all": [1]}')):
        request = await send(parameter("path", "id", schema=whole) | form(media, fields), args, "/{id}")
        assert (request.path, request.body) == ("/7", body)


@pytest.mark.parametrize(
    ("media", "stated", "expected"),
    [(FORM, JSON, FORM), (FORM, *[f"{FORM}; charset=utf-8"] * 2), (JSON, *["application/a+json"] * 2)],
)
async def test_a_configured_content_type_never_mislabels_a_form(send, media, stated, expected):
    request = await send(form(media, {"a": TEXT}), {"a": "b"}, headers={"content-type": stated})
    assert request.headers["Content-Type"] == expected


async def test_json_text_is_encoded_once(send):
    operation = form(MULTIPART, {"meta": TEXT}, {"meta": {"contentType": JSON}})
    assert parts(await send(operation, {"meta": '{"a":1}'})) == [("meta", b'{"a":1}', JSON, None)]
    assert parts(await send(operation, {"meta": "{a"})) == [("meta", b'"{a"', JSON, None)]


async def test_raw_bytes_of_any_type_are_skipped(send):
    with pytest.raises(ConfigError, match="not JSON, a form or multipart"):
        await send({"requestBody": {"content": {"*/*": {"schema": BINARY}}}}, {"body": "a,b"})


async def test_an_open_value_cannot_choose_what_is_bound(send, server):
    whole, text = form(JSON), form(FORM, {"meta": TEXT}, {"meta": {"contentType": JSON}})
    for operation, args in (
        (whole, {"body": {"owner": "bob"}}),
        (whole, {"body": {"Owner": None}}),
        (whole, {"body": [{"task": {"owner": "bob"}}]}),
        (text, {"meta": '{"owner": "bob"}'}),
        (parameter("query", "filter", content={JSON: {}}), {"filter": {"owner": "bob"}}),
    ):
        with pytest.raises(ToolError, match="the application sets"):
            await send(operation, args, "/{owner}", bind=BY_USER)
    assert server.seen == []
    request = await send(whole, {"id": "7", "body": {"owner": "ada", "id": 8}}, "/{owner}/{id}", bind=BY_USER)
    assert json.loads(request.body) == {"owner": "ada", "id": 8}


@pytest.mark.parametrize("value", [None, [], [None], {}])
@pytest.mark.parametrize("how", [{}, {"explode": False}, {"style": "deepObject"}, {"in": "header"}])
async def test_a_required_parameter_is_never_left_out(send, server, how, value):
    with pytest.raises(ToolError, match="'color' is required"):
        await send(parameter("query", required=True, **how), {"color": value}, method="delete")
    assert server.seen == []


async def test_a_read_may_leave_a_required_object_to_its_defaults(send):
    request = await send(parameter("query", required=True), {"color": {}}, method="get")
    assert "?" not in request.path


async def test_a_write_never_loses_an_empty_list_or_object(send, server):
    deep = form(FORM, {"tax": {}, "d": {}}, {"tax": {"style": "deepObject"}})
    for operation, args in (
        (deep, {"tax": [], "d": None}),
        (deep, {"tax": {"a": 1, "b": {}}}),
        (form(FORM), {"body": {"tax": []}}),
        (form(MULTIPART, {"tax": {}}), {"tax": []}),
        (parameter("query", "tax"), {"tax": []}),
    ):
        with pytest.raises(ToolError, match="empty list or object in 'tax'"):
            await send(operation, args)
    assert server.seen == []
    assert (await send(deep, {"tax": None, "d": {}})).body == b"d=%7B%7D"
    assert (await send(form(JSON, {"tax": {}}), {"tax": []})).body == b'{"tax": []}'
    assert (await send(parameter("query", explode=False), {"color": []})).path == "/x?color="
    assert (await send(parameter("query"), {"color": []}, method="get")).path == "/x"


def only_tool(server, operation, path="/x", **options):
    document = {"openapi": "3.1.0", "paths": {path: {"post": operation}}}
    (tool,) = OpenAPITools(document, base_url=server.url, **options)
    return tool


def test_a_field_has_the_rules_of_every_part_that_defines_it(server):
    base = {"properties": {"kind": TEXT, "role": TEXT, "n": {"maximum": 9}}}
    more = {"properties": {"kind": {"enum": ["a"]}, "role": {"readOnly": True}, "n": {"maximum": 5}}}
    for both in ([base, more], [more, base]):
        tool = only_tool(server, form(JSON, allOf=both))
        assert tool.problems({"kind": "a", "n": 5}) == []
        assert all(map(tool.problems, [{"kind": "z"}, {"role": "admin"}, {"n": 6}]))


@pytest.mark.parametrize(
    ("media", "body"), [(JSON, b'{"name": "a", "color": "b"}'), (FORM, b"name=a&color=b")]
)
async def test_further_fields_of_a_stated_type_are_sent(server, media, body):
    operation = form(media, {"name": TEXT, "role": {"readOnly": True}}, additionalProperties=TEXT)
    tool = only_tool(server, operation, "/{owner}", bind=BY_USER)
    assert (await sent(server, tool, {"name": "a", "color": "b", "owner": "bob"})).body == body
    assert all(map(tool.problems, [{"color": [1]}, {"role": "admin"}, {"Owner": "bob"}]))
    with pytest.raises(ToolError, match="the application sets"):
        await sent(server, tool, {"owner[]": "bob"})


async def test_a_required_idempotency_key_is_the_steps(server):
    async def key(schema, **options):
        tool = only_tool(
            server, parameter("header", "Idempotency-Key", required=True, schema=schema), **options
        )
        assert tool.parameters["properties"] == {}
        await tool.handler(**tool.keywords({}, ToolContext(idempotency_key="turn:s1")))
        return server.seen.pop().headers["Idempotency-Key"]

    assert await key(TEXT) == "turn:s1"
    assert await key(TEXT, headers=lambda ctx: {"idempotency-key": "own"}) == "own"
    assert UUID(await key({"format": "uuid"})) == UUID(await key({"format": "uuid"}))


MERGE = "application/merge-patch+json"


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def tool_for(server, body, schemas, media=(JSON,), **options):
    content = {kind: {"schema": body} for kind in media}
    page = {"name": "page", "in": "query", "schema": TEXT}
    patch = {"parameters": [page], "requestBody": {"required": True, "content": content}}
    document = {"openapi": "3.0.3", "components": {"schemas": schemas}, "paths": {"/x": {"patch": patch}}}
    (tool,) = OpenAPITools(document, base_url=server.url, **options)
    return tool


async def test_null_in_a_merge_patch_is_sent_at_any_depth(server):
    labels = {"type": "object", "additionalProperties": TEXT}
    fields = {"id": TEXT, "due": TEXT, "size": {"enum": [1, 2]}, "parent": ref("Task"), "labels": labels}
    schemas = {"Task": {"type": "object", "properties": fields, "required": ["id"]}}
    tool = tool_for(server, ref("Task"), schemas, [JSON, MERGE])
    patch = {"id": "1", "due": None, "size": None, "parent": {"id": "2", "due": None}, "labels": {"a": None}}
    request = await sent(server, tool, {**patch, "page": None})
    assert (request.path, request.headers["Content-Type"], json.loads(request.body)) == ("/x", MERGE, patch)
    assert tool.problems(tool.tidy({"id": None})) and tool.problems({"id": "1", "size": 3})
    plain = tool_for(server, ref("Task"), schemas)
    assert json.loads((await sent(server, plain, {"id": "1", "due": None})).body) == {"id": "1"}


async def test_a_header_makes_a_merge_patch_too(server):
    parameters = {"properties": {"due": TEXT}}
    (tool,) = HTTPTool(
        "a", server.url, method="PATCH", parameters=parameters, headers={"Content-Type": MERGE}
    )
    assert json.loads((await sent(server, tool, {"due": None})).body) == {"due": None}


def methods(base=(), tag=TEXT, **discriminator):
    def subtype(parent, field):
        return {"allOf": [ref(parent), {"properties": {field: TEXT}, "required": [field]}]}

    fields = {
        "type": "object",
        "properties": {"kind": tag, "owner": TEXT},
        "required": ["kind"],
        **dict(base),
    }
    return {
        "Method": {**fields, "discriminator": {"propertyName": "kind", **discriminator}},
        "Card": subtype("Method", "holder"),
        "Bank": subtype("Method", "branch"),
        "Gift": subtype("Card", "note"),
    }


MAPPING = {"card": "Card", "visa": ref("Card")["$ref"], "bank": "Bank"}
CHOICES = {"oneOf": [ref("Card"), ref("Bank")]}


@pytest.mark.parametrize(
    ("body", "schemas", "card"),
    [
        (CHOICES | {"discriminator": {"propertyName": "kind", "mapping": MAPPING}}, methods(), "visa"),
        (CHOICES | {"discriminator": {"propertyName": "kind"}}, methods(), "Card"),
        (ref("Method"), methods(mapping=MAPPING), "card"),
        (ref("Method"), methods(), "Card"),
        (ref("Method"), methods(CHOICES, mapping=MAPPING), "card"),
    ],
    ids=["oneOf", "oneOf by name", "base", "base by name", "base that lists its heirs"],
)
async def test_a_discriminator_picks_the_schema_that_a_body_must_fit(server, body, schemas, card):
    tool = tool_for(server, body, schemas)
    fits_both = {"kind": card, "holder": "Bo", "branch": "North"}
    assert json.loads((await sent(server, tool, {"body": fits_both})).body) == fits_both
    assert tool.problems({"body": {"kind": card, "branch": "North"}})
    assert tool.problems({"body": {**fits_both, "kind": "cash"}})


def test_a_base_schema_stands_for_its_heirs_heirs_and_inside_a_list_and_an_heir_only_for_itself(server):
    tool = tool_for(server, {"properties": {"all": {"items": ref("Method")}}}, methods())
    assert not tool.problems({"all": [{"kind": "Gift", "holder": "Bo", "note": "Hi"}, {"kind": "Method"}]})
    assert tool.problems({"all": [{"kind": "Gift", "holder": "Bo"}]})
    heir = tool_for(server, ref("Card"), methods())
    assert set(heir.parameters["properties"]) == {"page", "kind", "owner", "holder"}


@pytest.mark.parametrize(("tags", "mapping"), [(["a", "b"], {}), ([1, 2], {"1": "A", "2": "B"})])
def test_choices_that_have_tags_of_their_own_go_by_those(server, tags, mapping):
    schemas = {name: {"properties": {"kind": {"enum": [tag]}}} for name, tag in zip("AB", tags, strict=True)}
    body = {"oneOf": [ref("A"), ref("B")], "discriminator": {"propertyName": "kind", "mapping": mapping}}
    tool = tool_for(server, body, schemas)
    assert [bool(tool.problems({"body": {"kind": tag}})) for tag in (*tags, "A")] == [False, False, True]


async def test_where_subtypes_cannot_be_offered_the_base_schema_is_with_a_warning(server, caplog):
    tool = tool_for(server, ref("Method"), methods(), bind=BY_USER)
    assert json.loads((await sent(server, tool, {"kind": "Method"})).body) == {
        "kind": "Method",
        "owner": "ada",
    }
    assert "openapi_subtypes_left_out" in caplog.text


def test_heirs_that_repeat_the_discriminator_stay_apart(server):
    schemas = methods(mapping=MAPPING)
    for name in ("Card", "Bank"):
        schemas[name]["discriminator"] = schemas["Method"]["discriminator"]
    tool = tool_for(server, ref("Method"), schemas)
    assert not tool.problems({"body": {"kind": "visa", "holder": "Bo"}})
    assert tool.problems({"body": {"kind": "bank", "holder": "Bo"}})


def test_a_malformed_discriminator_costs_only_the_subtypes(server, caplog):
    tool = tool_for(server, ref("Method"), methods(mapping=["Card"]))
    assert not tool.problems({"kind": "card"})
    assert "`mapping` must be an object" in caplog.text
