"""Reading a stored conversation for a turn, at a cost that does not grow with what was read before."""

from typing import NamedTuple

from toolaware._support import threads
from toolaware._support.json_values import QUICK_CHARS, SMALL_CHARS, as_json, is_small
from toolaware._support.lru import LRU, MB, weigh
from toolaware.dto import Conversation, Message, StoredMessage, ToolResult
from toolaware.dto.attachments import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS
from toolaware.dto.messages import keep_views
from toolaware.store import Store
from toolaware.store.ports import ReadAhead, read_ahead
from toolaware.trust.fields import concealed
from toolaware.turn.budget import stub

MAX_LOADED_MESSAGES = 2_000  # since the summary, which keeps them far fewer
FEW_MESSAGES = 8  # which cost less to read again than to keep
KEPT_CONVERSATIONS = 256
KEPT_BYTES = 32 * MB
VIEWS_BYTES = 3_000  # about what turns leave on a message, beside the text of its results


class Read(NamedTuple):
    """A message as it is stored and as a turn takes it. `result_chars` is 0 once its results are a line each."""

    stored: StoredMessage
    message: Message
    result_chars: int
    weight: int


class Past:
    """Keeps what it has read, and asks the store only for what follows.

    Results too old for any prompt to show whole are given in a line each, and such files are emptied.
    `whole_chars` is how much of the latest results stays whole.
    """

    def __init__(self, whole_chars: int) -> None:
        self._whole_chars = whole_chars
        self._kept: LRU[list[Read]] = LRU(KEPT_CONVERSATIONS, KEPT_BYTES)

    async def read(self, store: Store, name: str, user_id: str) -> tuple[Conversation | None, list[Read]]:
        """The conversation, and if it is this user's, its messages since the summary."""
        known = self._kept.get((name, user_id)) or []
        was_kept = bool(known)
        # The last one is read again: another process may have erased the conversation and begun it anew.
        after = known[-1].stored.seq - 1 if known else 0
        token = read_ahead.set(ReadAhead(user_id, after, MAX_LOADED_MESSAGES))
        try:
            conversation = await store.get_conversation(name)
            if conversation is None or conversation.user_id != user_id:
                return conversation, []
            known, new = await _since(store, conversation, known)
        finally:
            read_ahead.reset(token)
        if not was_kept and len(new) <= FEW_MESSAGES and is_small(new, min(self._whole_chars, SMALL_CHARS)):
            return conversation, [Read(stored, _as_message(stored), 0, 0) for stored in new]
        is_large = not is_small(new, QUICK_CHARS)
        known = [*known, *await threads.work_if(is_large, lambda: list(map(_read, new)))][
            -MAX_LOADED_MESSAGES:
        ]
        if aged := self._aged(known):
            known = await threads.work_if(
                is_large or sum(known[at].weight for at in aged) > MB, lambda: _with_aged(known, aged)
            )
        self._kept.put((name, user_id), known, sum([each.weight for each in known]))
        return conversation, known

    def forget(self) -> None:
        self._kept.clear()

    def _aged(self, known: list[Read]) -> dict[int, tuple[bool, bool]]:
        """By place, whether a message's results and whether its files have now become too old.

        The last two messages with results never have, since references reach them.
        """
        aged, chars, with_results, file_bytes, files = {}, 0, 0, 0, 0
        for at in reversed(range(len(known))):
            stored, _, own_chars, _ = known[at]
            if own_chars or stored.attachments:
                own_bytes = sum([len(each.data) for each in stored.attachments])
                is_full = file_bytes >= MAX_ATTACHMENT_BYTES or files >= MAX_ATTACHMENTS
                what = (
                    own_chars > 0 and chars > self._whole_chars and with_results >= 2,
                    is_full and own_bytes > 0,
                )
                chars, with_results = chars + own_chars, with_results + (own_chars > 0)
                file_bytes, files = file_bytes + own_bytes, files + (own_bytes > 0)
                if True in what:
                    aged[at] = what
        return aged


async def _since(
    store: Store, conversation: Conversation, known: list[Read]
) -> tuple[list[Read], list[StoredMessage]]:
    """What still stands of `known` after the summary, and the messages that follow."""
    since = conversation.summary_seq
    known = [each for each in known if each.stored.seq > since]
    # A summary can be put back.
    if known and (known[0].stored.seq == since + 1 or len(known) == MAX_LOADED_MESSAGES):
        last = known[-1].stored
        new = await store.read_messages(conversation.id, last.seq - 1, MAX_LOADED_MESSAGES)
        if new and _name(new[0]) == _name(last):
            return known, new[1:]
    return [], await store.read_messages(conversation.id, since, MAX_LOADED_MESSAGES)


def _name(message: StoredMessage) -> tuple[object, ...]:
    return message.seq, message.id, message.at, message.content


def _as_message(stored: StoredMessage) -> Message:
    return Message(
        stored.role,
        stored.content,
        stored.untrusted,
        stored.tool_results,
        stored.attachments,
        stored.transcript,
    )


def _read(stored: StoredMessage, is_short: bool = False) -> Read:
    message, results = _as_message(stored), stored.tool_results
    chars = 0 if is_short else sum([len(as_json(concealed(each).result)) for each in results if each.success])
    return Read(stored, keep_views(message), chars, weigh(stored, KEPT_BYTES) + VIEWS_BYTES + chars)


def _with_aged(known: list[Read], aged: dict[int, tuple[bool, bool]]) -> list[Read]:
    known = list(known)
    for at, (results, files) in aged.items():
        stored, is_short = known[at].stored, results or not known[at].result_chars
        if results:
            stored = stored.model_copy(update={"tool_results": list(map(_in_a_line, stored.tool_results))})
        if files:
            stored = stored.model_copy(
                update={"attachments": [each.emptied() for each in stored.attachments]}
            )
        known[at] = _read(stored, is_short)
    return known


def _in_a_line(result: ToolResult) -> ToolResult:
    short = stub(concealed(result)) if result.success else None
    return result.model_copy(update={"result": short}) if short else result
