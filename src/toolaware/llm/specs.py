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
    OpenAI's key, organisation, project and headers never go to another spec's server.

    - `openai:ID`: the Responses API, with `OPENAI_API_KEY` and any `OPENAI_BASE_URL`.
    - `azure:DEPLOYMENT`: the same at `AZURE_OPENAI_ENDPOINT`, with `AZURE_OPENAI_API_KEY` or
      `AZURE_OPENAI_AD_TOKEN`. The price and window are known if the deployment is named after its model.
    - `anthropic:ID`: the Messages API, with `ANTHROPIC_API_KEY` or the SDK's token or profile, and any
      `ANTHROPIC_BASE_URL`.
    - `bedrock:ID`: the same in `AWS_REGION`, with AWS credentials or `AWS_BEARER_TOKEN_BEDROCK`.
    - `gemini:ID`: Chat Completions, with `GEMINI_API_KEY` or `GOOGLE_API_KEY`, and any
      `GOOGLE_GEMINI_BASE_URL`.
    - `vertex:ID`: Messages for an id that starts with `claude`, else Chat Completions for Gemini or
      `PUBLISHER/ID`. It reads Google's application default credentials, `GOOGLE_CLOUD_LOCATION`, and any
      `GOOGLE_CLOUD_PROJECT` and `GOOGLE_VERTEX_BASE_URL`.
    - `ollama:ID`: Ollama's own API at `OLLAMA_HOST`, by default `127.0.0.1:11434`.
    - `compatible:ID`: Chat Completions at `TOOL_AWARE_BASE_URL`, with any `TOOL_AWARE_API_KEY`.
    - `local`, `local:REPO`: a `LocalLLM`.

    All but `local` take the keywords of `OpenAILLM` from `TOOL_AWARE_MAX_TOKENS`, `TOOL_AWARE_CONTEXT_WINDOW`,
    `TOOL_AWARE_PROMPT_SET`, `TOOL_AWARE_TOOL_CALLING` and `TOOL_AWARE_PARAMS`. The last is JSON, in which a key
    with a colon is a glob on specs: `{"top_p": 0.9, "ollama:*": {"think": false}}`.

    **Ollama** is asked for a context size: the first that is set of `TOOL_AWARE_CONTEXT_WINDOW`, the
    Modelfile's `num_ctx` and this process's `OLLAMA_CONTEXT_LENGTH`, or else 16,384, and never more than the
    model was trained on. A longer prompt fails with `context_length`, though an old server still cuts it. In
    params, `reasoning_effort` becomes `think`, and what is no field of its request goes into `options`. It
    keeps few of a schema's keywords, so formats, defaults and bounds go into descriptions. It takes no PDF.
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
