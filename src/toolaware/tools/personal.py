"""Sources whose tools and credentials are each user's own."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from toolaware.tools.context import ToolContext
from toolaware.tools.tool import Tool


class Callback(NamedTuple):
    """How a sign-in ended, and the turn that began it. `failure` is `None` if the user is now signed in."""

    correlation_id: str
    failure: str | None = None


@runtime_checkable
class PersonalSource(Protocol):
    """A `ToolSource` that turns ask for each user, while `is_personal`."""

    name: str

    @property
    def is_personal(self) -> bool: ...

    async def tools_for(self, ctx: ToolContext) -> Sequence[Tool]: ...

    async def finish_sign_in(self, callback_url: str, ctx: ToolContext) -> Callback | None:
        """`None` if this user began no such sign-in here. Raises `StoreUnavailable`."""

    async def sign_out(self, ctx: ToolContext) -> None: ...
