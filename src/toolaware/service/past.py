"""Reading a stored conversation for a turn, at a cost that does not grow with its old results."""

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, as_json, is_small
from toolaware._support.lru import LRU, MB, weigh_aside
from toolaware.dto import Conversation, StoredMessage, ToolResult
from toolaware.store import Store
from toolaware.trust.fields import concealed
from toolaware.turn.budget import stub

MAX_LOADED_MESSAGES = 2_000  # since the summary, which keeps them far fewer
KEPT_CONVERSATIONS = 256
KEPT_BYTES = 32 * MB


class Past:
    """Results too old for any prompt to show whole are given in a line each, and not read from the store again.

    `whole_chars` is how much of the latest results stays whole.
    """

    def __init__(self, whole_chars: int) -> None:
        self._whole_chars = whole_chars
        self._old: LRU[list[tuple[StoredMessage, int]]] = LRU(KEPT_CONVERSATIONS, KEPT_BYTES)  # with weights

    async def read(self, store: Store, conversation: Conversation) -> list[StoredMessage]:
        """The messages since the summary."""
        key, since = (conversation.id, conversation.user_id), conversation.summary_seq
        kept = [pair for pair in self._old.get(key) or () if pair[0].seq > since]
        old = [message for message, _ in kept]
        new: list[StoredMessage] = []
        if old and (old[0].seq == since + 1 or len(old) == MAX_LOADED_MESSAGES):  # a summary can be put back
            # The last one is read again: another process may have erased the conversation and begun it anew.
            new = await store.read_messages(conversation.id, old[-1].seq - 1, MAX_LOADED_MESSAGES)
            old, new = (old, new[1:]) if new and _name(new[0]) == _name(old[-1]) else ([], [])
        if not new:
            old, new = [], await store.read_messages(conversation.id, since, MAX_LOADED_MESSAGES)
        if aged := await threads.work_if(not is_small(new, QUICK_CHARS), lambda: self._too_old(new)):
            shrunk = list(map(_shrunk, new[:aged]))
            each = await weigh_aside(shrunk, KEPT_BYTES) // aged + 1
            kept = [*(kept if old else ()), *((message, each) for message in shrunk)][-MAX_LOADED_MESSAGES:]
            self._old.put(key, kept, sum(weight for _, weight in kept))
            old = [message for message, _ in kept]
        return [*old, *new[aged:]][-MAX_LOADED_MESSAGES:]

    def forget(self) -> None:
        self._old.clear()

    def _too_old(self, messages: list[StoredMessage]) -> int:
        """How many of the first messages are. The last two with results never are, since references reach them."""
        size = count = 0
        for at in reversed(range(len(messages))):
            if sizes := [
                len(as_json(concealed(each).result)) for each in messages[at].tool_results if each.success
            ]:
                size, count = size + sum(sizes), count + 1
                if size > self._whole_chars and count >= 2:
                    return at
        return 0


def _name(message: StoredMessage) -> tuple[object, ...]:
    return message.seq, message.id, message.at, message.content


def _shrunk(message: StoredMessage) -> StoredMessage:
    return message.model_copy(update={"tool_results": list(map(_in_a_line, message.tool_results))})


def _in_a_line(result: ToolResult) -> ToolResult:
    short = stub(concealed(result)) if result.success else None
    return result.model_copy(update={"result": short}) if short else result
