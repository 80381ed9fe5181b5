"""Who may call what, and what needs a person's approval."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

from toolaware._support import threads
from toolaware.dto import Agent, User
from toolaware.dto.people import names
from toolaware.errors import ConfigError
from toolaware.guards.globs import matcher, nearly_matched
from toolaware.guards.verdicts import Ask, Deny, Verdict
from toolaware.tools.context import ToolContext
from toolaware.tools.tool import Tool

Globs = Iterable[str]


class Permission(NamedTuple):
    """Whether a user may call a tool, and the rule that says so. With `confirm`, each call pauses."""

    allowed: bool
    reason: str
    confirm: bool = False


@dataclass(frozen=True)
class Access:
    """What one user may call in one turn: granted, not denied, and inside every narrowing list."""

    granted: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    narrowed: tuple[tuple[str, tuple[str, ...]], ...] = ()
    sources: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)  # of `granted`

    def grant(self, name: str) -> str:
        """The first rule that grants this tool."""
        found = ((by, glob) for by, globs in self.sources.items() for glob in globs if matcher((glob,))(name))
        return "it matches {1!r} in {0}".format(*next(found))

    def refusal(self, name: str) -> str | None:
        """Why this tool may not be called, if it may not."""
        if matcher(self.denied)(name):
            return "it matches deny"
        if not matcher(self.granted)(name):
            return "nothing grants it"
        return next((f"it is outside {by}" for by, globs in self.narrowed if not matcher(globs)(name)), None)

    def among(self, tools: Iterable[str]) -> list[str]:
        kept = filter(matcher(self.granted), tools)
        for _, globs in self.narrowed:
            kept = filter(matcher(globs), kept)
        denied = matcher(self.denied)
        return [name for name in kept if not denied(name)]


class PermissionGate:
    """Says who may call which tool, and which calls wait for a person. Tools are named by case-sensitive globs.

    Args:
        allow: What everybody may call.
        deny: What nobody may call, whatever is granted.
        users: More for each user's id.
        roles: More for each role.
        agents: Narrows the tools for each agent's id. A turn with no agent then has none.
        grants: `fn(user, agent, deps)`, sync or async, which returns more globs. It runs once a turn and again at
            resume. If it raises, it grants nothing.
        check: `fn(user, agent, tool, args)`, with `ctx` as a fifth parameter if it wants one. It returns `True`
            for no objection, or `Allow`, `Ask` or `Deny`. `False`, `None`, a string or a crash denies the step.
        confirm: Tools whose calls always ask.
        trust: Tools whose output is not untrusted, unless untrusted text shaped the call.
        cross_check: Let a write run that a second planner also makes, from trusted text alone.
        unattended: Tools that do not ask. Planted text can then call them with any arguments, even after a failed
            write, and carry data out through such a read.
        untrusted_args: `{glob: arguments}` that may refer to untrusted output, in a plan that was made before the
            conversation held any. Planted text decides their values, so never list a recipient, path or amount.

    A name in `confirm` or `deny` that narrowly misses a tool is a `ConfigError`; a source's tool is withheld
    instead. Any other unmatched name is logged as `guard_matches_no_tool`.

    **The second planner** runs on the selector's model, at most once a round. It sees the agent's instructions,
    all of the user's messages, every trusted reply and result, and the tools that the user's words select. Its
    calls are compared and never run.

    - It frees nothing if it cannot see all that, as once the conversation is summarised or cut. Nor does it after
      a tool's description has changed, or if it asks the user, wants another round or fails.
    - Each of its calls frees one equal step, after every write before it in its own plan has succeeded. If the
      turn ends with part of that series undone, the reply says so (`series_unfinished`).
    - It frees no read, no call that refers to untrusted output, and none that began or was declined before.
    - If you drop messages from your own history, it lacks what they said. Put standing rules in `check`.
    - For "only if the mail says so", it is told to ask for another round. If it guesses instead, planted text can
      choose whether that guess runs.
    """

    def __init__(
        self,
        allow: Globs = (),
        deny: Globs = (),
        users: Mapping[Any, Globs] | None = None,
        roles: Mapping[str, Globs] | None = None,
        agents: Mapping[Any, Globs] | None = None,
        grants: Callable[[User, Agent | None, Any], Any] | None = None,
        check: Callable[..., Any] | None = None,
        confirm: Globs = (),
        trust: Globs = (),
        cross_check: bool = False,
        unattended: Globs = (),
        untrusted_args: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        self._allow, self._deny = names(allow), names(deny)
        self._users, self._roles, self._agents = _table(users), _table(roles), _table(agents)
        self._grants, self.check = grants, check
        self._check_takes_context = check is not None and _takes_context(check)
        if not isinstance(cross_check, bool) or not isinstance(untrusted_args, Mapping | None):
            raise ConfigError('Pass cross_check=True or False, and untrusted_args={"notes.add": ["text"]}.')
        self.cross_check, self.is_unattended = cross_check, matcher(names(unattended))
        self._untrusted_args = _table(untrusted_args)
        self.has_grants = grants is not None
        self._confirm = names(confirm)
        self.confirms = matcher(self._confirm)
        self.trusts = matcher(names(trust))
        if not (self._allow or self._users or self._roles or grants):
            raise ConfigError(
                "This PermissionGate grants nothing to anyone. Give it allow=[...], users={...}, roles={...} "
                "or grants=a_function; agents= and deny= only narrow."
            )

    def untrusted_args(self, name: str) -> list[str]:
        """This tool's arguments that may hold references to untrusted output."""
        return [arg for glob, args in self._untrusted_args.items() if matcher((glob,))(name) for arg in args]

    async def grants_for(self, user: User, agent: Agent | None, deps: Any) -> tuple[str, ...]:
        """What the host's own `grants` function gives. It may raise."""
        grants = self._grants
        if grants is None:
            return ()

        @wraps(grants)  # so that it has the threads of the host's function
        def fetch() -> Any:
            given = grants(user, agent, deps)
            # A lazy query set must be read on the thread that may use the database.
            return names(given) if isinstance(given, Iterable) else given

        return names(await threads.call(fetch) or ())

    def access(
        self, user: User, agent: Agent | None, grants: Globs = (), enabled: Globs | None = None
    ) -> Access:
        by_role = {f"the role {role!r}": self._roles.get(role, ()) for role in user.roles}
        sources = {"allow": self._allow, "users": self._users.get(user.id, ()), **by_role}
        sources["grants"] = tuple(grants)
        narrowed = {
            "enabled_tools": enabled,
            "the agent's tools": agent.tools if agent else None,
            "the gate's agents": (self._agents.get(agent.id, ()) if agent else ()) if self._agents else None,
        }
        return Access(
            tuple(glob for globs in sources.values() for glob in globs),
            self._deny,
            tuple((by, tuple(globs)) for by, globs in narrowed.items() if globs is not None),
            sources,
        )

    async def verdict_of_check(self, tool: Tool, args: dict[str, Any], ctx: ToolContext) -> Verdict | None:
        """What the host's `check` and the tool itself say of these very arguments; `None` for no objection.

        The stricter one holds. It may raise.
        """
        hosts = await self._hosts_verdict(tool, deepcopy(args) if tool.foreign else args, ctx)
        if isinstance(hosts, Deny) or (objection := await tool.objection(args, ctx)) is None:
            return hosts
        if objection.refusal is not None:
            return Deny(objection.refusal)
        return hosts if isinstance(hosts, Ask) else Ask()

    async def _hosts_verdict(self, tool: Tool, args: dict[str, Any], ctx: ToolContext) -> Verdict | None:
        if self.check is None:
            return None
        more = [ctx] if self._check_takes_context else []
        verdict = await threads.call(self.check, ctx.user, ctx.agent, tool, args, *more)
        if isinstance(verdict, Verdict):
            return verdict
        # Text is more likely a reason than a yes, and `Deny` with no brackets is true as any class is.
        return None if verdict and not isinstance(verdict, str | type) else Deny()

    def unmatched(self, tools: Collection[str]) -> dict[str, list[str]]:
        """Each name in `confirm` and `deny` that fits none of these tools, with the unguarded ones that it may mean."""
        found = {}
        for keyword, globs in (("confirm", self._confirm), ("deny", self._deny)):
            is_guarded = matcher((*globs, *self._deny))
            for glob in globs:
                if glob not in tools and not any(map(matcher((glob,)), tools)):
                    near = [name for name in nearly_matched(glob, tools) if not is_guarded(name)]
                    found[f"{glob!r} in {keyword}"] = near
        return found


def _takes_context(check: Callable[..., Any]) -> bool:
    """A fifth parameter that has a default may be the host's own, unless its name says otherwise."""
    try:
        fifth = list(inspect.signature(check).parameters.values())[4]
    except (IndexError, ValueError):
        return False
    if fifth.kind not in (fifth.POSITIONAL_ONLY, fifth.POSITIONAL_OR_KEYWORD):
        return False
    return fifth.default is fifth.empty or fifth.name in ("ctx", "context")


def _table(table: Mapping[Any, Globs] | None) -> dict[str, tuple[str, ...]]:
    return {str(key): names(globs) for key, globs in (table or {}).items()}
