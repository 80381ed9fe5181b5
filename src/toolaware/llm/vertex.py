"""`vertex:ID`, with the project and credentials that Google Cloud's own tools would use."""

import os
import re
from typing import Any, NamedTuple

from toolaware._support import threads
from toolaware._support.json_schema import Json
from toolaware.errors import ConfigError, ModelError, needs_extra
from toolaware.llm.anthropic import AnthropicLLM, signing_aside
from toolaware.llm.compatible import GeminiLLM
from toolaware.llm.dialogue import Dialogue
from toolaware.llm.openai import only_key
from toolaware.llm.port import LLMRequest


class VertexClaudeLLM(AnthropicLLM):
    """A Claude model, through the Messages API."""

    provider, _seller = "gcp.vertex_ai", "google"

    def _connect(self) -> Any:
        account = _account()
        return self._new_client(
            signing_aside(self._sdk.AsyncAnthropicVertex),
            base_url=os.environ.get("ANTHROPIC_VERTEX_BASE_URL") or account.root,
            region=account.location,
            project_id=account.project,
            credentials=account.credentials,
        )


class VertexLLM(GeminiLLM):
    """A Gemini model, or another publisher's as `PUBLISHER/ID`, through Chat Completions."""

    provider = "gcp.vertex_ai"

    def _connect(self) -> Any:
        account = _account()
        url = f"{account.root}/projects/{account.project}/locations/{account.location}/endpoints/openapi"
        self._credentials = account.credentials
        return self._new_client(self._sdk.AsyncOpenAI, base_url=url, **only_key("no-key"))

    async def _post_json(self, client: Any, body: Json, options: Json, **how: Any) -> Any:
        credentials = self._credentials
        if not credentials.valid:
            await threads.wait_on("Google's credentials", _refresh, credentials)
        headers: dict[str, str] = {}
        credentials.apply(headers)
        client.api_key = credentials.token  # so that it is taken out of errors
        options = options | {"headers": {name.title(): value for name, value in headers.items()}}
        return await super()._post_json(client, body, options, **how)

    def _body(self, request: LLMRequest, dialogue: Dialogue, refused: frozenset[str], limit: int) -> Json:
        model = self.model if "/" in self.model else f"google/{self.model}"
        return super()._body(request, dialogue, refused, limit) | {"model": model}


class _Account(NamedTuple):
    root: str
    project: str
    location: str
    credentials: Any


def _account() -> _Account:
    """Blocks while Google's library looks for credentials."""
    with needs_extra("vertex", "A vertex: model"):
        import google.auth
        from google.auth.exceptions import GoogleAuthError
    location = _first("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")
    if not re.fullmatch(r"[a-z0-9-]+", location):
        raise ConfigError("A vertex: model needs GOOGLE_CLOUD_LOCATION, such as global or europe-west1.")
    try:
        credentials, project = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    except GoogleAuthError:  # its text may quote the file
        raise ConfigError(
            "A vertex: model found no credentials that it can read. Set GOOGLE_APPLICATION_CREDENTIALS to a "
            "key file, or run `gcloud auth application-default login`."
        ) from None
    project = _first("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID") or project or ""
    if not re.fullmatch(r"\w[\w.:-]*", project):
        raise ConfigError("A vertex: model needs the id of a project in GOOGLE_CLOUD_PROJECT.")
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    host = hosts.get(location, f"{location}-aiplatform")
    root = _first("GOOGLE_VERTEX_BASE_URL").rstrip("/") or f"https://{host}.googleapis.com"
    return _Account(f"{root}/v1", project, location, credentials)


def _refresh(credentials: Any) -> None:
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.auth.transport.requests import Request

    try:
        credentials.refresh(Request())
    except GoogleAuthError as error:  # its text may quote a key
        passes = error.retryable or isinstance(error, TransportError)
        raise ModelError(
            f"Google gave no token for the credentials ({type(error).__name__}).",
            code="model_unavailable" if passes else "model_auth",
            retryable=passes,
        ) from None


def _first(*variables: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")
