"""Questions to the audit."""

import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypedDict, Unpack

from toolaware.dto import AuditEvent, TurnSummary, UsageRow, User
from toolaware.errors import ConfigError, UnknownTurn
from toolaware.inputs import as_user, is_id
from toolaware.service.storage import Storage
from toolaware.store import TurnFilter
from toolaware.store.erasure import Author
from toolaware.store.ports import UsageKey

MAX_PAGE = 1000
MAX_COMMENT_CHARS = 5_000
_STAMP = "%Y%m%dT%H%M%S.%f"

Viewer = User | str | None


class Filters(TypedDict, total=False):
    """`since` is inclusive and `until` is not. A time with no zone is UTC."""

    user: User | str | None
    tool: str | None
    status: str | None
    conversation_id: str | None
    since: datetime | None
    until: datetime | None


class Page(NamedTuple):
    """Pass `cursor` to `find` for the next page; it is `None` on the last."""

    turns: list[TurnSummary]
    cursor: str | None


class Records:
    """`pipeline.records`. With `viewer=`, only that user's own turns exist, unless they have an auditor role."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._config = storage, storage.config

    async def events(self, correlation_id: str, *, viewer: Viewer = None) -> list[AuditEvent]:
        """A turn's redacted record, as `pipeline.audit` gives it."""
        await self._storage.audit_log.flush()
        async with self._storage.use(correlation_id) as store:
            events = await store.read_audit(correlation_id) if is_id(correlation_id) else []
        only = self._confined_to(viewer)
        return [event for event in events if only in (None, event.user_id)]

    async def find(
        self, *, limit: int = 50, cursor: str | None = None, viewer: Viewer = None, **filters: Unpack[Filters]
    ) -> Page:
        """Turns, the latest first.

        The filters are `user`, `tool`, `status`, `conversation_id`, `since` and `until`. The page has `turns`,
        and the `cursor` of the next.
        """
        if not 1 <= limit <= MAX_PAGE:
            raise ValueError(f"limit is {limit}. Pass 1 to {MAX_PAGE}, and page on with the cursor.")
        before = _position(cursor) if cursor else None
        if (where := self._where(filters, viewer)) is None:
            return Page([], None)
        async with self._storage.use() as store:
            turns = await store.find_turns(where, limit + 1, before)
        if len(turns) <= limit:
            return Page(turns, None)
        last = turns[limit - 1]
        return Page(turns[:limit], f"{last.started_at.astimezone(UTC):{_STAMP}}_{last.correlation_id}")

    async def usage(
        self, by: UsageKey = "user", *, viewer: Viewer = None, **filters: Unpack[Filters]
    ) -> list[UsageRow]:
        """Calls, tokens and cost by `"user"`, `"tool"` or `"model"`.

        A tool is charged the whole cost of each turn that planned it.
        """
        if by not in ("user", "tool", "model"):
            raise ValueError(f"by is {by!r}. Pass 'user', 'tool' or 'model'.")
        if (where := self._where(filters, viewer)) is None:
            return []
        async with self._storage.use(bounded=False) as store:
            return await store.total_usage(where, by)

    async def rate(self, correlation_id: str, rating: int, *, user: Viewer, comment: str = "") -> None:
        """Attach a user's rating, from -1 to 5, to one of their own turns. The latest counts."""
        if type(rating) is not int or not -1 <= rating <= 5 or len(comment) > MAX_COMMENT_CHARS:
            raise ValueError(
                f"A rating is a whole number from -1 to 5, with {MAX_COMMENT_CHARS:,} characters at most."
            )
        started = time.monotonic()
        events = await self.events(correlation_id)
        async with self._storage.use(correlation_id) as store:
            summary = await store.get_summary(correlation_id) if events else None
        if summary is None or summary.user_id != as_user(user).id:
            raise UnknownTurn(f"There is no finished turn {correlation_id!r} for this user.")
        data = self._config.redact({"rating": rating, "comment": comment})
        fields = {
            "seq": events[-1].seq + 1,
            "at": self._config.clock(),
            "kind": "rating",
            "phase": None,
            "data": data,
        }
        author = Author.of(summary.user_id, summary.conversation_id, "audit", time.monotonic() - started)
        async with self._storage.use(correlation_id) as store:
            with author.writing():
                await store.append_audit(
                    [events[-1].model_copy(update=fields)], [summary.model_copy(update={"rating": rating})]
                )

    async def prune(self, older_than: timedelta) -> int:
        """Delete the audit of turns that began longer ago, and paused turns that have expired. Count the former."""
        async with self._storage.use(bounded=False) as store:
            await store.delete_turns(expired_by=self._config.time())
            return await store.prune_audit(TurnFilter(until=self._config.clock() - older_than))

    def _confined_to(self, viewer: Viewer) -> str | None:
        if viewer is None or set(as_user(viewer).roles) & set(self._config.settings.auditor_roles):
            return None
        return as_user(viewer).id

    def _where(self, filters: Filters, viewer: Viewer) -> TurnFilter | None:
        """`None` where nothing can match: the viewer asks for another user's turns."""
        if unknown := filters.keys() - Filters.__optional_keys__:
            raise ConfigError(f"{sorted(unknown)} is not a filter. Use {sorted(Filters.__optional_keys__)}.")
        asked = None if filters.get("user") is None else as_user(filters["user"]).id
        only = self._confined_to(viewer)
        if only is not None and asked not in (None, only):
            return None
        since, until = (
            t.replace(tzinfo=t.tzinfo or UTC) if t else None
            for t in (filters.get("since"), filters.get("until"))
        )
        user_id = asked if only is None else only
        return TurnFilter(
            user_id, filters.get("tool"), filters.get("status"), filters.get("conversation_id"), since, until
        )


def _position(cursor: str) -> tuple[datetime, str]:
    stamp, _, correlation_id = cursor.partition("_")
    try:
        return datetime.strptime(stamp, _STAMP).replace(tzinfo=UTC), correlation_id
    except ValueError:
        raise ValueError("That is not a cursor. Pass the one from the last page.") from None
