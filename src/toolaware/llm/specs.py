"""From a spec such as `anthropic:claude-haiku-5-5` to a model."""

import os

from toolaware.errors import ConfigError
from toolaware.llm.anthropic import AnthropicLLM, BedrockLLM
from toolaware.llm.compatible import GeminiLLM, OpenAICompatibleLLM
from toolaware.llm.hosted import HostedLLM
from toolaware.llm.ollama import OllamaLLM
from toolaware.llm.openai import AzureLLM, OpenAILLM
from toolaware.llm.options import from_environment
from toolaware.llm.port import LLM
from toolaware.llm.vertex import VertexClaudeLLM, VertexLLM

_HOSTED: dict[str, type[HostedLLM]] = {
    "openai": OpenAILLM,
    "anthropic": AnthropicLLM,
    "azure": AzureLLM,
    "bedrock": BedrockLLM,
    "gemini": GeminiLLM,
    "vertex": VertexLLM,
    "ollama": OllamaLLM,
}
_FORMS = ", ".join(f"{name}:ID" for name in (*_HOSTED, "compatible")) + ", local or local:REPO"


def resolve(spec_or_llm: str | LLM, *, base_url: str | None = None, api_key: str | None = None) -> LLM:
    """The model that a spec names; a model object is given back. No SDK is loaded and nothing is contacted.

    `base_url` and `api_key` apply to `compatible:` only, so that one server's key cannot reach another.
    A hosted model takes its other keywords from the environment, as docs/models.md describes.
    """
    if not isinstance(spec_or_llm, str):
        if isinstance(spec_or_llm, type) or not callable(getattr(spec_or_llm, "generate", None)):
            raise ConfigError(
                f"An object of type {type(spec_or_llm).__name__} is not a model. Pass a spec ({_FORMS}), an "
                "object with a generate(request) method, or an SDK's client as in OpenAILLM(ID, client=...)."
            )
        return spec_or_llm
    provider, colon, model = (part.strip() for part in spec_or_llm.partition(":"))
    if provider == "local" and (model or not colon):
        from toolaware.small.local import LocalLLM

        return LocalLLM(model) if model else LocalLLM()
    if provider in (*_HOSTED, "compatible") and model:
        keywords = from_environment(f"{provider}:{model}")
        if provider == "compatible":
            api_key = api_key or os.environ.get("TOOL_AWARE_API_KEY")
            return OpenAICompatibleLLM(model, base_url=base_url, api_key=api_key, **keywords)
        is_claude = provider == "vertex" and model.startswith("claude")
        return (VertexClaudeLLM if is_claude else _HOSTED[provider])(model, **keywords)
    raise ConfigError(f"{spec_or_llm!r} does not name a provider and a model. Use one of {_FORMS}.")
