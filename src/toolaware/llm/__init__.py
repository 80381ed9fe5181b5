"""Models: the port that a turn calls, and an adapter for each provider. No SDK loads until a first call."""

from toolaware.errors import ModelError
from toolaware.llm.anthropic import AnthropicLLM
from toolaware.llm.compatible import OpenAICompatibleLLM
from toolaware.llm.fallback import FallbackLLM
from toolaware.llm.openai import OpenAILLM
from toolaware.llm.port import LLM, LLMReply, LLMRequest, PromptMessage, ToolCall, ToolSpec
from toolaware.llm.specs import resolve
from toolaware.small.local import LocalLLM

__all__ = [
    "LLM",
    "AnthropicLLM",
    "FallbackLLM",
    "LLMReply",
    "LLMRequest",
    "LocalLLM",
    "ModelError",
    "OpenAICompatibleLLM",
    "OpenAILLM",
    "PromptMessage",
    "ToolCall",
    "ToolSpec",
    "resolve",
]
