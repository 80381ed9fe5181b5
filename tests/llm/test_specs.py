import subprocess
import sys

import pytest

from tests.support.model_calls import ask
from tests.support.wire import KEY, Wire
from toolaware.errors import ConfigError
from toolaware.llm import LocalLLM, OpenAICompatibleLLM, OpenAILLM
from toolaware.llm.specs import resolve


@pytest.mark.parametrize(
    ("provider", "name", "path"),
    [
        ("openai", "openai", "/v1/responses"),
        ("anthropic", "anthropic", "/v1/messages"),
        ("compatible", "openai_compatible", "/v1/chat/completions"),
        ("ollama", "ollama", "/api/chat"),
        ("azure", "azure.ai.openai", "/openai/v1/responses"),
        (
            "vertex",
            "gcp.vertex_ai",
            "/v1/projects/shop/locations/europe-west1/endpoints/openapi/chat/completions",
        ),
        ("gemini", "gcp.gemini", "/v1beta/openai/chat/completions"),
        ("bedrock", "aws.bedrock", "/model/name:8b/invoke"),
    ],
)
async def test_a_spec_reaches_its_provider_with_its_own_key(connect, provider, name, path):
    with Wire("Hi") as wire:
        llm = connect(wire, provider, "name:8b")
        await ask(llm)
    (sent,) = wire.requests
    assert (llm.provider, llm.model, sent.path) == (name, "name:8b", path)
    credential = {"ollama": "no-key", "bedrock": "AWS4-HMAC-SHA256"}.get(provider, KEY)
    assert credential in sent.headers.get("x-api-key", sent.headers.get("authorization"))


@pytest.mark.parametrize("provider", ["compatible", "ollama", "gemini", "azure", "vertex"])
async def test_nothing_of_openais_reaches_another_server(connect, env, provider):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        env.setenv(name, "private")
    env.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    with Wire("Hi") as wire:
        await ask(connect(wire, provider, keys=provider in ("gemini", "azure")))
    assert "private" not in str(wire.requests[0].headers)


async def test_the_compatible_address_and_key_apply_to_nothing_else(connect, env):
    with Wire("Hi") as wire, Wire("Hi") as other:
        connect(wire, "openai")
        env.setenv("TOOL_AWARE_API_KEY", "from-env")
        await ask(resolve("openai:m", base_url=other.url, api_key="given"))
        await ask(resolve("compatible:m", base_url=other.url, api_key="given"))
        await ask(resolve("compatible:m", base_url=other.url))
        await ask(OpenAICompatibleLLM("m", base_url=other.url))
    keys = [sent.headers["authorization"].split()[1] for sent in wire.requests + other.requests]
    assert keys == [KEY, "given", "from-env", "no-key"]


@pytest.mark.parametrize(
    ("provider", "variable"),
    [
        ("openai", "OPENAI_API_KEY"),
        ("anthropic", "ANTHROPIC_API_KEY"),
        ("gemini", "GEMINI_API_KEY"),
        ("azure", "AZURE_OPENAI_API_KEY"),
        ("bedrock", "AWS_ACCESS_KEY_ID"),
    ],
)
async def test_a_missing_key_names_its_variable(connect, env, provider, variable):
    env.setenv(variable, "")
    with Wire([]) as wire, pytest.raises(ConfigError, match=variable):
        await ask(connect(wire, provider, keys=False))


@pytest.mark.parametrize(("lack", "remedy"), [("region", "AWS_REGION"), ("extra", r"toolaware\[bedrock\]")])
async def test_bedrock_names_what_it_lacks(connect, env, lack, remedy):
    with Wire([]) as wire:
        llm = connect(wire, "bedrock")
        env.delenv("AWS_REGION") if lack == "region" else env.setitem(sys.modules, "boto3", None)
        with pytest.raises(ConfigError, match=remedy):
            await ask(llm)


async def test_a_key_pasted_with_its_line_ending_works_and_a_broken_one_is_not_quoted():
    with Wire("Hi") as wire:
        await ask(wire.llm("openai", api_key=f"{KEY}\r\n"))
        with pytest.raises(ConfigError, match="Copy it again") as caught:
            await ask(wire.llm("openai", api_key=f"{KEY}\nmore"))
    assert wire.requests[0].headers["authorization"] == f"Bearer {KEY}" and KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("box", "http://box:11434/v1"),
        (":9000", "http://127.0.0.1:9000/v1"),
        ("[::1]:9000", "http://[::1]:9000/v1"),
        ("https://box/ollama/", "https://box/ollama/v1"),
        ("http://box:9000/v1", "http://box:9000/v1"),
    ],
)
def test_ollama_host_is_read_in_each_of_its_forms(env, host, url):
    env.setenv("OLLAMA_HOST", host)
    assert resolve("ollama:m")._base_url + "/v1" == url  # never called


@pytest.mark.parametrize(
    "bad", ["gpt-6-luna", "", "openai", "openai:", "local:", "acme:x", None, {}, OpenAILLM]
)
def test_what_is_no_model_gets_the_list_of_forms(bad):
    with pytest.raises(ConfigError, match="anthropic:ID"):
        resolve(bad)


def test_compatible_needs_an_address(env):
    with pytest.raises(ConfigError, match="TOOL_AWARE_BASE_URL"):
        resolve("compatible:m")


def test_local_specs_and_objects():
    llm = resolve("local:owner/repo")
    assert isinstance(resolve("local"), LocalLLM) and "owner/repo" in llm.model
    assert resolve(llm) is llm


@pytest.mark.heavy
def test_resolving_loads_no_sdk():
    code = """
import sys
from toolaware.llm.specs import resolve
for provider in ("openai", "anthropic", "bedrock", "gemini", "ollama", "azure", "vertex"):
    resolve(f"{provider}:m")
assert not {"openai", "anthropic", "genai_prices", "httpx2", "boto3"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
