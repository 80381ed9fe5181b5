"""Where audits, live turns and conversations are kept."""

from toolaware.store.memory import MemoryStore
from toolaware.store.ports import AuditStore, ConversationStore, JournalStore, Store, TurnFilter, TurnRecord

__all__ = [
    "AuditStore",
    "ConversationStore",
    "JournalStore",
    "MemoryStore",
    "Store",
    "TurnFilter",
    "TurnRecord",
]
