"""A turn's history and documents as a phase gets them: with no secret or forged placeholder in untrusted text."""

from typing import TypeVar

from pydantic import BaseModel

from toolaware._support.json_values import is_small
from toolaware.dto import Document, Message
from toolaware.turn.journal import Journal
from toolaware.turn.privacy import CONTENT, Privacy

M = TypeVar("M", bound=BaseModel)


class Readable:
    """Each is worked out when it is first asked for, or ahead of that and off the event loop."""

    def __init__(self, journal: Journal, privacy: Privacy) -> None:
        self._journal, self._privacy = journal, privacy
        self._history: list[Message] | None = None
        self._documents: list[Document] | None = None

    def history(self) -> list[Message]:
        if self._history is None:
            self._history = list(map(self._message, self._journal.inputs.history))
        return list(self._history)

    def documents(self) -> list[Document]:
        if self._documents is not None:
            return list(self._documents)
        return [self._untrusted(document, "text", "title") for document in self._journal.documents]

    async def prepare_history(self) -> None:
        inputs = self._journal.inputs
        if not is_small([inputs.message, inputs.history]):
            await self._privacy.scrub(self._privacy.vault.read_inputs)
            await self._privacy.scrub(self.history)

    async def prepare_documents(self) -> None:
        """Only once the tools have run, whose secrets a document may hold too."""
        if self._documents is None and not is_small(self._journal.documents):
            self._documents = await self._privacy.scrub(self.documents)

    def _message(self, message: Message) -> Message:
        if message.results and self._privacy.masking:
            results = [self._privacy.defanged(result, *CONTENT) for result in message.results]
            message = message.model_copy(update={"results": results})
        return self._untrusted(message, "content") if message.untrusted else message

    def _untrusted(self, value: M, *fields: str) -> M:
        return self._privacy.defanged(self._privacy.stripped(value, *fields), *fields)
