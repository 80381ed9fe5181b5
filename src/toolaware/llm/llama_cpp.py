"""What llama.cpp's server drops without a word, on any of its three APIs."""

from contextlib import suppress
from typing import Any

from toolaware._support.json_schema import Json
from toolaware.llm import attachments, failures
from toolaware.llm.dialogue import uses_tools
from toolaware.llm.port import LLMRequest


class LlamaCpp:
    """Knows the server by its answers, so that no other is sent a request that it would not understand."""

    def __init__(self) -> None:
        self._seen = False
        self._shows_tools: bool | None = None

    async def notice(self, response: Any) -> None:
        """A hook for the HTTP client."""
        self._seen = self._seen or response.headers.get("server") == "llama.cpp"

    async def check(self, request: LLMRequest, client: Any, model: str, options: Json) -> None:
        """Raise `ModelError` if the model was not shown all of a request that the server has accepted."""
        if not self._seen:
            return
        if any(map(attachments.is_pdf, request.attachments)):
            raise failures.attachments_unsupported("llama.cpp reads no PDFs.")
        if self._shows_tools is None and uses_tools(request):
            url = f"{str(client.base_url).rstrip('/').removesuffix('/v1')}/props"
            with suppress(Exception):  # behind a proxy, or too old to say: the answer stands
                props = await client.get(url, cast_to=object, options={**options, "params": {"model": model}})
                self._shows_tools = props["chat_template_caps"]["supports_tools"]
            self._shows_tools = self._shows_tools is not False
        if self._shows_tools is False and uses_tools(request):
            raise failures.tools_unsupported("Its chat template has no place for tools.")
