"""Servers from the `mcp.json` of Claude Desktop, Cursor, VS Code and their like."""

import json
import logging
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolaware._support.logs import log
from toolaware.errors import ConfigError
from toolaware.tools.mcp.auth import ClientCredentials, OAuth, is_private_enough
from toolaware.tools.mcp.server import MCPServer

MAX_FILE_BYTES = 10 * 2**20

# Each matches strings too, so that what stands inside one is passed over.
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")
_BRACED = re.compile(r"\$\{([^${}]*)\}")
# Without braces only a word in capitals counts, since passwords and OData's `$filter` have a dollar too.
_VARIABLE = re.compile(_BRACED.pattern + r"|(?<![\w$\\])\$([A-Z_][A-Z0-9_]*)\b")
_LIKE_A_VARIABLE = re.compile(r"\$[{A-Za-z_]|%[A-Z_][A-Z0-9_]{2,}%|\{env:")
_SHELL = re.compile(r"(^|[/\s])(ba|da|fi|k|z)?sh(\s+-\w+)*\s+-\w*c\s|\b(powershell|pwsh)\b")
# Each editor has its own word for these.
_URLS = ("url", "serverUrl", "httpUrl")
_TYPES = ("type", "transport", "transportType")
_INCLUDES = ("includeTools", "enabledTools")
_EXCLUDES = ("excludeTools", "disabledTools")
_OAUTH_FIELDS = {
    "clientid": "client_id",
    "clientsecret": "client_secret",
    "issuer": "issuer",
    "scope": "scopes",
    "scopes": "scopes",
    "granttype": "grant",
}
_FIELDS: dict[str, type] = {
    **dict.fromkeys(("command", "cwd", "envFile", "type", *_URLS), str),
    **dict.fromkeys(("args", *_INCLUDES, *_EXCLUDES), list),
    **dict.fromkeys(("env", "headers"), dict),
    **dict.fromkeys(("disabled", "enabled"), bool),
}
_KINDS = {str: "text", list: "a list", dict: "an object", bool: "true or false"}


def load_mcp_json(
    path: str | os.PathLike[str],
    *,
    only: Collection[str] | None = None,
    inputs: Mapping[str, str] | None = None,
    auth: OAuth | None = None,
    **options: Any,
) -> list[MCPServer]:
    """The enabled servers of an `mcp.json`, none of them started yet. It names programs to run, so trust it first.

    Args:
        path: The file. It may have comments and trailing commas.
        only: The names of the servers to take.
        inputs: The values of VS Code's `${input:id}`.
        auth: For each server at an HTTPS or loopback address that has no `Authorization` header. An entry's
            `oauth` (or Cursor's `auth`) adds `clientId`, `clientSecret`, `issuer` and `scopes`. With
            `"grantType": "client_credentials"` it is `ClientCredentials`, and `"oauth": false` means no
            sign-in.
        **options: For every `MCPServer`. They win over the file, except that `exclude_tools` adds to it.

    An entry that cannot be used is skipped, and logged as `mcp_server_skipped`. That is a `ConfigError` if
    `only` names it or no other is left.

    Besides `command`, `args`, `env`, `cwd` and `headers`, an entry may have `url` (`serverUrl`, `httpUrl`),
    `type` (`transport`, `transportType`), `disabled` (`enabled`), `envFile`, `includeTools` (`enabledTools`,
    `tools`) and `excludeTools` (`disabledTools`).

    `${VAR}`, `${env:VAR}`, `${VAR:-default}` and `$VAR` come from the environment, but the last is left to a
    shell that the command starts. `${workspaceFolder}`, `${workspaceFolderBasename}`, `${userHome}` and
    `${pathSeparator}` are as in VS Code. Other forms, such as `%VAR%`, stay, and are logged as `mcp_variable_unfilled`.

    Servers start in `${workspaceFolder}` unless they have
    `cwd`: the file's folder, or the one above `.vscode` or `.cursor`. With no `auth`, an entry's `oauth` is
    logged as `mcp_oauth_unused`.
    """
    if not isinstance(auth, OAuth | None):
        raise ConfigError(
            'auth takes OAuth(...). Client credentials belong to one server, so put them in its "oauth".'
        )
    file = Path(path).expanduser().absolute()
    try:
        section, entries = _entries(_read(file))
        if missing := set(only or ()) - entries.keys():
            raise ValueError(f"it has no server {min(missing)!r}, only {', '.join(entries) or 'none'}")
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}.") from None
    servers, faults = [], {}
    for name, entry in entries.items():
        if (only is not None and name not in only) or _is_switched_off(entry):
            continue
        try:
            found = _keywords(name, entry, file, inputs or {}, auth)
            keywords = {**found, **options}
            if not isinstance(keywords["exclude_tools"], str):  # which the server refuses, with the remedy
                keywords["exclude_tools"] = [*found["exclude_tools"], *options.get("exclude_tools", ())]
            servers.append(MCPServer(name, **keywords))
        except (OSError, ValueError, RecursionError, ConfigError) as error:
            faults[name] = f"{path}, at {section}.{name}: {str(error).rstrip('.')}."
    if faults and (only is not None or not servers):
        raise ConfigError(" ".join(faults.values()))
    for name, fault in faults.items():
        log(logging.WARNING, "mcp_server_skipped", server=name, error=fault)
    return servers


def _is_switched_off(entry: Any) -> bool:
    return isinstance(entry, dict) and (entry.get("disabled") is True or entry.get("enabled") is False)


def _read(file: Path) -> Any:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MB")
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
    for pattern in (_COMMENT, _TRAILING_COMMA):  # blanked, so that an error's line and column stay right
        text = pattern.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    return json.loads(text, object_pairs_hook=_marking_repeats)


class _Repeated:
    """The value of a key that stands twice in one object. It is a fault only of what needs that key."""


def _marking_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            found[key] = _Repeated
    return found


def _refuse_repeats(*objects: Any) -> None:
    for key, value in (pair for found in objects if isinstance(found, dict) for pair in found.items()):
        if value is _Repeated:
            raise ValueError(f"{key!r} stands twice in one object. Remove or rename one")


def _entries(document: Any) -> tuple[str, dict[str, Any]]:
    _refuse_repeats(document)
    if isinstance(document, dict) and "mcpServers" not in document:
        document = document.get("mcp", document)  # VS Code's settings.json
    sections = [key for key in ("mcpServers", "servers") if isinstance(document, dict) and key in document]
    if len(sections) != 1 or not isinstance(document[sections[0]], dict):
        raise ValueError('it needs one object of servers by name, as "mcpServers" or as "servers"')
    _refuse_repeats(document[sections[0]])
    return sections[0], document[sections[0]]


def _switches(entry: dict[str, Any]) -> dict[str, list[str]]:
    """Which of the server's tools the entry leaves on."""
    for key in (*_INCLUDES, *_EXCLUDES):
        if not all(isinstance(name, str) for name in entry.get(key, ())):
            raise ValueError(f'"{key}" must be a list of tool names')
    includes = [entry[key] for key in _INCLUDES if key in entry]
    if isinstance(entry.get("tools"), list) and all(isinstance(name, str) for name in entry["tools"]):
        includes.append(entry["tools"])  # GitHub Copilot's; other files describe the tools under this key
    if any(other != includes[0] for other in includes):
        raise ValueError("it has two lists of the tools to include. Keep one")
    excluded = [name for key in _EXCLUDES for name in entry.get(key, ())]
    return {"include_tools": includes[0] if includes else ["*"], "exclude_tools": excluded}


def _auth(
    name: str, entry: dict[str, Any], text: Callable[[Any, str], str], shared: OAuth | None, may_share: bool
) -> OAuth | ClientCredentials | None:
    """From `oauth`, or Cursor's `auth`. Editors ask for a sign-in whenever a server wants one, so most say nothing."""
    key = "auth" if "oauth" not in entry and isinstance(entry.get("auth"), dict) else "oauth"
    stated = entry.get(key)
    if not isinstance(stated, dict | bool | None):
        raise ValueError('"oauth" must be an object, true or false')
    fields = stated if isinstance(stated, dict) else {}
    if stated is None or stated is False or fields.get("enabled") is False:
        return shared if stated is None and may_share else None
    given: dict[str, Any] = {}
    for field, value in fields.items():
        if (ours := _OAUTH_FIELDS.get(field.lower().replace("_", ""))) and value is not None:
            given[ours] = value, f"{key}.{field}"
    is_machine = "grant" in given and given.pop("grant")[0] == "client_credentials"
    if not (is_machine or shared):
        log(logging.WARNING, "mcp_oauth_unused", server=name, error="pass auth=OAuth(...) to load_mcp_json")
        return None
    for ours, (value, place) in list(given.items()):
        words = [
            text(each, place) for each in (value if ours == "scopes" and isinstance(value, list) else [value])
        ]
        given[ours] = " ".join(words).split() if ours == "scopes" else words[0]
    if "client_id" in given and "issuer" not in given:
        raise ValueError(f'"{key}" needs "issuer", the authorisation server that gave out its client id')
    if is_machine:
        return ClientCredentials(**{"issuer": None, "client_id": "", "client_secret": "", **given})
    assert shared
    is_elsewhere = "issuer" in given and given["issuer"].rstrip("/") != (shared.issuer or "").rstrip("/")
    if is_elsewhere or "client_id" in given:  # an id belongs to its issuer, and a secret to its id
        given = {"client_id": None, "client_secret": None, **given}
    return replace(shared, **given)


def _keywords(
    name: str, entry: Any, file: Path, inputs: Mapping[str, str], auth: OAuth | None
) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError('a server must be an object with "command" or "url"')
    _refuse_repeats(entry, *entry.values())
    entry = {key: value for key, value in entry.items() if value is not None}
    for key, kind in _FIELDS.items():
        if key in entry and not isinstance(entry[key], kind):
            raise ValueError(f'"{key}" must be {_KINDS[kind]}')
    kinds = [entry[key].lower() for key in _TYPES if isinstance(entry.get(key), str)]
    if {"ws", "websocket"} & set(kinds):
        raise ValueError("WebSocket is not supported. Use the server's streamable HTTP address")
    workspace = file.parent.parent if file.parent.name in (".vscode", ".cursor") else file.parent

    def text(value: Any, place: str, for_shell: bool = False) -> str:
        if isinstance(value, list | dict | None):
            raise ValueError(f"{place} must be text")
        written = value if isinstance(value, str) else json.dumps(value)
        pattern = _BRACED if for_shell else _VARIABLE
        if not for_shell and _LIKE_A_VARIABLE.search(pattern.sub("", written)):
            error = f"{place} is used as it stands. If it names a variable, write ${{NAME}}"
            log(logging.WARNING, "mcp_variable_unfilled", server=name, error=error)
        return pattern.sub(
            lambda found: _variable(found[found.lastindex or 0], place, workspace, inputs), written
        )

    def table(key: str) -> dict[str, str]:
        return {k: text(v, f"{key}.{k}") for k, v in entry.get(key, {}).items() if v is not None}

    def location(key: str) -> Path:
        return workspace / os.path.expanduser(text(entry.get(key, ""), key))

    url = next(filter(None, map(entry.get, _URLS)), None)
    if bool(url) == bool(entry.get("command")):
        raise ValueError('a server needs either "command" or "url"')
    if url:
        url, headers = text(url, "url"), table("headers")
        may_share = is_private_enough(url) and not (
            urlsplit(url).username or "authorization" in map(str.lower, headers)
        )
        return {
            "url": url,
            "transport": "sse" if "sse" in kinds else None,
            "headers": headers,
            "auth": _auth(name, entry, text, auth, may_share),
            **_switches(entry),
        }
    given = entry.get("args", ())
    # A shell reads $NAME itself.
    for_shell = bool(_SHELL.search(" ".join(map(str, [entry["command"], *given]))))
    program = os.path.expanduser(text(entry["command"], "command", for_shell))
    arguments = [text(value, f"args[{index}]", for_shell) for index, value in enumerate(given)]
    # Cursor takes a whole command line here.
    is_line = "args" not in entry and " " in program and not (workspace / program).exists()
    env = _env_file(location("envFile")) if "envFile" in entry else {}
    command = shlex.split(program) if is_line else [program, *arguments]
    return {"command": command, "env": {**env, **table("env")}, "cwd": location("cwd"), **_switches(entry)}


def _env_file(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    with path.open(encoding="utf-8-sig") as stream:
        return {name: value for name, value in dotenv_values(stream=stream).items() if value is not None}


def _variable(expression: str, place: str, workspace: Path, inputs: Mapping[str, str]) -> str:
    name, has_default, default = expression.partition(":-")
    built_in = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name}
    built_in |= {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}
    if name.startswith("input:"):
        key = name.removeprefix("input:")
        value, remedy = inputs.get(key), f"Pass inputs={{{key!r}: ...}}"
    elif ":" in (key := name.removeprefix("env:")):
        value, remedy = None, "Only an editor knows it, so write the value or use ${env:NAME}"
    else:
        value, remedy = built_in.get(name, os.environ.get(key)), f"Set {key} in the environment"
    if has_default:
        return value or default
    if value is None:
        raise ValueError(f"{place} uses ${{{name}}}, which has no value. {remedy}")
    return value
