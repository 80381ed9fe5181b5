"""A small model in this process: no key, no server and no compiler."""


class LocalLLM:
    """A Llama-architecture chat model, run on the CPU."""

    provider = "local"

    def __init__(self, repo: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
        self.model = repo
