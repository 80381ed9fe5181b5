"""What the rule says of a call. A gate's `check` may give one too."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from toolaware.dto import Source
from toolaware.errors import ConfigError


@dataclass(frozen=True)
class Verdict:
    """Only `Allow` is true.

    The library fills in the rest: `cause` names the line of the rule that decided, `sources` the untrusted text
    behind it, and `args` are the arguments that were judged.
    """

    reason: str = ""
    _: KW_ONLY
    cause: str = ""
    sources: tuple[Source, ...] = ()
    args: dict[str, Any] | None = field(default=None, repr=False)  # a bound one may be a secret

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise ConfigError(f"The reason of {type(self).__name__} must be text, such as 'Over 200.'.")

    def __bool__(self) -> bool:
        return isinstance(self, Allow)


class Allow(Verdict):
    """The call may run. From `check`, it lets this one call run as if its tool were `unattended`."""


@dataclass(frozen=True)
class Ask(Verdict):
    """A person must approve the call, and is shown the reason: the user, or somebody else who has the role `by`.

    With `by`, the approver gets the step, its reason and its outcome, masked for both their roles and the user's.
    They cannot edit it, and of two who answer at once, one counts. The step runs with the roles that the user had
    when they last spoke in that turn, and with `deps_factory(user)`. The audit's `turn_resumed` names the
    approver. No later request replaces this one, and an equal call is refused as already waiting.
    """

    by: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.by is None or (isinstance(self.by, str) and self.by)):
            raise ConfigError(
                f"by is {self.by!r}. Pass the name of one role, or leave it out to ask the user."
            )


class Deny(Verdict):
    """The call must not run. The model and the user read the reason."""
