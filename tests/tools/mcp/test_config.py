import json
import shlex
import sys

import pytest

from tests.support.mcp_servers import WIRE, call, tools_of
from toolaware.errors import ConfigError
from toolaware.tools import OAuth
from toolaware.tools.mcp import load_mcp_json

VS_CODE = """\
{
  // A comment, with "quotes" and a trailing comma,
  "inputs": [{"id": "key", "type": "promptString"}],
  "servers": {
    "wire": {
      "type": "stdio", /* started from the workspace */
      "command": "${env:PYTHON}",
      "args": ["-S", "${SCRIPT}",],
      "envFile": "${workspaceFolder}/.env",
      "env": {
        "ASKED": "${input:key}", "FALLBACK": "${UNSET_HERE:-plain}", "PORT": 8080, "DEBUG": true,
        "NONE": null,
        "HOUSE": "${userHome}", "KEPT": "a//b /* c */ ,] \\" é", "BOTH": "json", "NESTED": "${TRICKY}",
      },
    },
    "old": {"command": "${UNSET_HERE}", "disabled": true},
  },
}
"""


def write(folder, servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return folder / "mcp.json"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
async def test_a_vs_code_file_starts_its_server_as_the_editor_would(tmp_path, monkeypatch, encoding, newline):
    for name, value in {
        "PYTHON": sys.executable,
        "SCRIPT": WIRE[-1],
        "HOME": "/h",
        "TRICKY": "${HOME}",
    }.items():
        monkeypatch.setenv(name, value)
    (tmp_path / ".vscode").mkdir()
    (file := tmp_path / ".vscode" / "mcp.json").write_text(VS_CODE, encoding, newline=newline)
    (tmp_path / ".env").write_text('FILED="one two"\n\n# a note\nBOTH=file\n', encoding, newline=newline)

    [server] = load_mcp_json(file, inputs={"key": "answer"}, read_only=["status"])
    async with server:
        assert (await tools_of(server))["status"].read_only
        status = await call(server, "status")
    expected = {"ASKED": "answer", "FALLBACK": "plain", "PORT": "8080", "DEBUG": "true", "NONE": None}
    expected |= {"HOUSE": "/h", "KEPT": 'a//b /* c */ ,] " é', "BOTH": "json", "FILED": "one two"}
    expected |= {"NESTED": "${HOME}"}
    assert {name: status["env"].get(name) for name in expected} == expected
    assert status["cwd"] == str(tmp_path)


@pytest.fixture
def keywords(tmp_path, monkeypatch):
    """What the server of one entry is made with."""
    monkeypatch.setattr("toolaware.tools.mcp.config.MCPServer", lambda name, **given: given)
    monkeypatch.setenv("PAT", "filled$PAT")
    return lambda **entry: load_mcp_json(write(tmp_path, {"x": entry}))[0]


def test_a_variable_without_braces_is_filled_in(keywords, caplog):
    web = keywords(url="https://a.example/$PAT/mcp", headers={"Authorization": "Bearer $PAT"})
    assert web["url"] == "https://a.example/filled$PAT/mcp"
    assert web["headers"] == {"Authorization": "Bearer filled$PAT"}
    program = keywords(command="a", args=["-c", "$PAT", "$5"], env={"KEY": "$PAT"})
    assert (program["command"], program["env"]) == (["a", "-c", "filled$PAT", "$5"], {"KEY": "filled$PAT"})
    assert caplog.text == ""


def test_a_shell_reads_its_own_variables(keywords, caplog):
    program = keywords(command="/bin/bash", args=["-lc", "A=${PAT}; run $A $b"])
    assert (program["command"][2], caplog.text) == ("A=filled$PAT; run $A $b", "")


@pytest.mark.parametrize("value", ["hunter$PAT", "$hunter", "%HUNTER%", "{env:HUNTER}", "${{ hunter }"])
def test_what_may_be_a_variable_is_kept_with_a_warning_that_does_not_quote_it(keywords, caplog, value):
    assert keywords(command="a", env={"KEY": value})["env"] == {"KEY": value}
    assert "env.KEY is used as it stands" in caplog.text
    assert "hunter" not in caplog.text.lower()


async def test_a_whole_command_line_is_split(tmp_path):
    [server] = load_mcp_json(write(tmp_path, {"wire": {"command": shlex.join(WIRE)}}))
    async with server:
        assert await call(server, "echo", a=1) == {"a": 1}


def test_only_the_named_servers_are_read(tmp_path):
    file = write(tmp_path, {"web": {"url": "http://127.0.0.1/mcp"}, "old": {"type": "sse", "url": "x"}})
    assert list(map(repr, load_mcp_json(file, only=["web"]))) == ["<MCPServer 'web' at 127.0.0.1>"]
    with pytest.raises(ConfigError, match="no server 'wbe', only web, old"):
        load_mcp_json(file, only=["wbe"])


def test_servers_inside_vs_codes_settings_are_found(tmp_path):
    (file := tmp_path / "settings.json").write_text('{"a.b": 1, "mcp": {"servers": {"x": {"command": "x"}}}}')
    assert [server.name for server in load_mcp_json(file)] == ["x"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("npx", "must be an object"),
        ({}, 'either "command" or "url"'),
        ({"command": ["a"]}, '"command" must be text'),
        ({"command": "a", "args": "-y"}, '"args" must be a list'),
        ({"command": "a", "args": [{}]}, r"args\[0\] must be text"),
        ({"command": "a", "disabled": "yes"}, "true or false"),
        ({"command": "a", "env": {"K": "${UNSET_HERE}"}}, r"env\.K uses .* Set UNSET_HERE"),
        ({"command": "a", "args": ["--key=$UNSET_HERE"]}, r"args\[0\] uses .* Set UNSET_HERE"),
        ({"command": "a", "args": ["${input:key}"]}, r"Pass inputs=\{'key'"),
        ({"command": "${config:python.path}"}, "Only an editor"),
        ({"command": "a", "envFile": "absent.env"}, r"absent\.env"),
        ({"type": "ws", "url": "http://127.0.0.1/ws"}, "streamable HTTP"),
        ({"command": "a", "enabled": "no"}, "true or false"),
        ({"command": "a", "disabledTools": "rm"}, "must be a list"),
        ({"command": "a", "excludeTools": [{"name": "rm"}]}, "list of tool names"),
        ({"command": "a", "includeTools": ["a"], "tools": ["b"]}, "two lists"),
        ({"url": "127.0.0.1"}, "http://"),
        ({"url": "http://127.0.0.1/", "headers": {"A": "${UNSET_HERE}"}}, r"headers\.A uses"),
    ],
)
def test_a_bad_server_is_named_with_its_place(tmp_path, entry, message, caplog):
    with pytest.raises(ConfigError, match=rf"mcp\.json, at mcpServers\.x: .*{message}"):
        load_mcp_json(write(tmp_path, {"x": entry}))
    file = write(tmp_path, {"x": entry, "good": {"command": "a"}})
    assert [server.name for server in load_mcp_json(file)] == ["good"]
    assert "mcp_server_skipped" in caplog.text and "at mcpServers.x" in caplog.text
    with pytest.raises(ConfigError, match=message):
        load_mcp_json(file, only=["x", "good"])


def test_a_repeated_key_costs_only_its_entry(tmp_path, caplog):
    bad = '{"command": "a", "env": {"K": "1", "K": "2"}}'
    (file := tmp_path / "mcp.json").write_text(f'{{"servers": {{"x": {bad}, "good": {{"command": "a"}}}}}}')
    assert [server.name for server in load_mcp_json(file)] == ["good"]
    assert "'K' stands twice" in caplog.text


def test_a_server_that_is_switched_off_is_left_out(tmp_path):
    entries = {"off": {"command": "${UNSET_HERE}", "enabled": False}, "on": {"command": "a", "enabled": True}}
    assert [server.name for server in load_mcp_json(write(tmp_path, entries))] == ["on"]


@pytest.mark.parametrize(
    ("switches", "options", "names"),
    [
        ({"disabledTools": ["echo"], "excludeTools": ["*a*"]}, {"exclude_tools": ["die"]}, ["grow", "flood"]),
        ({"includeTools": ["echo", "die"], "excludeTools": ["die"]}, {}, ["echo"]),
        ({"tools": []}, {}, []),
    ],
)
async def test_tools_that_are_switched_off_are_not_offered(tmp_path, switches, options, names):
    [server] = load_mcp_json(write(tmp_path, {"wire": {"command": shlex.join(WIRE), **switches}}), **options)
    async with server:
        assert (list(await tools_of(server)), server.error) == (names, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'/* two\nlines */ {"servers": {\n"a" 1}}', "line 3 column 5"),
        (b"", "line 1"),
        (b"[]", "mcpServers"),
        (b'{"mcpServers": []}', "mcpServers"),
        (b'{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' stands twice"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        pytest.param(b"[" * 100_000, "recursion", id="deep"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"mcp\.json: .*{message}"):
        load_mcp_json(tmp_path / "mcp.json")


@pytest.mark.parametrize(
    ("oauth", "expected"),
    [
        ({"scopes": "notes"}, ("https://a.example", "id", "secret")),
        ({"issuer": "https://a.example"}, ("https://a.example", "id", "secret")),
        ({"issuer": "https://b.example"}, ("https://b.example", None, None)),
        ({"issuer": "https://a.example/other"}, ("https://a.example/other", None, None)),
        ({"issuer": "https://a.example", "clientId": "own"}, ("https://a.example", "own", None)),
    ],
)
def test_a_client_id_and_its_secret_go_to_no_other_issuer(tmp_path, monkeypatch, oauth, expected):
    monkeypatch.setattr("toolaware.tools.mcp.config.MCPServer", lambda name, auth, **_: auth)
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"notes": {"url": "https://notes.example", "oauth": oauth}}}))
    shared = OAuth(
        "https://app.example/in", issuer="https://a.example", client_id="id", client_secret="secret"
    )
    (auth,) = load_mcp_json(file, auth=shared)
    assert (auth.issuer, auth.client_id, auth.client_secret) == expected
