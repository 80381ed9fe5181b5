"""Which cloud a passed client or address belongs to, in OpenTelemetry's names for providers."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

_BY_CLASS = {"AzureOpenAI": "azure.ai.openai", "Foundry": "azure.ai.inference"}
_BY_HOST = {
    (".openai.azure.com", ".cognitiveservices.azure.com"): "azure.ai.openai",
    (".services.ai.azure.com",): "azure.ai.inference",
    ("aiplatform.googleapis.com", ".rep.googleapis.com"): "gcp.vertex_ai",
    ("generativelanguage.googleapis.com",): "gcp.gemini",
    ("api.groq.com",): "groq",
    ("api.deepseek.com",): "deepseek",
    (".mistral.ai",): "mistral_ai",
    ("api.x.ai",): "x_ai",
    ("api.perplexity.ai",): "perplexity",
}


def provider_of(client: Any, base_url: str | None) -> str | None:
    """`None` where neither says more than the adapter knows."""
    kinds, host = " ".join(base.__name__ for base in type(client).__mro__), ""
    with suppress(ValueError):
        host = urlsplit(base_url or str(getattr(client, "base_url", ""))).hostname or ""
    by_class = (name for word, name in _BY_CLASS.items() if word in kinds)
    by_host = (name for endings, name in _BY_HOST.items() if host.endswith(endings))
    return next(by_class, None) or next(by_host, None)
