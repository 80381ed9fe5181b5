import os

import google.auth
import pytest
from google.auth.credentials import Credentials

from tests.support.wire import KEY
from toolaware.llm.specs import resolve

PREFIXES = (
    "OPENAI_",
    "ANTHROPIC_",
    "AWS_",
    "AZURE_",
    "CLOUD_ML_",
    "GEMINI_",
    "GOOGLE_",
    "OLLAMA_",
    "TOOL_AWARE_",
)


class Token(Credentials):
    def refresh(self, request):
        self.token = KEY


@pytest.fixture
def env(monkeypatch, tmp_path):
    """An environment with none of the developer's own keys, profiles or addresses."""
    for name in [name for name in os.environ if name.startswith(PREFIXES)]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "XDG_CONFIG_HOME", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return monkeypatch


@pytest.fixture
def connect(env):
    """`connect(wire, provider)` resolves a spec with every provider's address set to the scripted server."""

    def connect(wire, provider, model="scripted-model", keys=True):
        for name in ("OPENAI_BASE_URL", "TOOL_AWARE_BASE_URL"):
            env.setenv(name, f"{wire.url}/v1")
        for name in (
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_BEDROCK_BASE_URL",
            "GOOGLE_GEMINI_BASE_URL",
            "OLLAMA_HOST",
            "AZURE_OPENAI_ENDPOINT",
            "GOOGLE_VERTEX_BASE_URL",
        ):
            env.setenv(name, wire.url)
        env.setenv("AWS_REGION", "us-east-1")
        if provider == "vertex":
            env.setenv("GOOGLE_CLOUD_LOCATION", "europe-west1")
            # Google's own search for credentials would end at a metadata server.
            env.setattr(google.auth, "default", lambda scopes: (Token(), "shop"))
        elif keys and provider == "azure":
            env.setenv("AZURE_OPENAI_API_KEY", KEY)
        elif keys and provider == "bedrock":
            env.setenv("AWS_ACCESS_KEY_ID", "dummy")
            env.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        elif keys:
            env.setenv(f"{'TOOL_AWARE' if provider == 'compatible' else provider.upper()}_API_KEY", KEY)
        return resolve(f"{provider}:{model}")

    return connect
