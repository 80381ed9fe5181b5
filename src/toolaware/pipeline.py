"""The front door."""

import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, Self, Unpack

from toolaware import assembly
from toolaware._support.json_values import normalise
from toolaware.audit import Tracer
from toolaware.config import Config
from toolaware.dto import Agent, Approval, AuditEvent, Event, SignIn, Status, TurnResult, User
from toolaware.engines import Engine, InProcessEngine
from toolaware.errors import ConfigError
from toolaware.guards import PermissionGate, RateLimiter, Redactor, StepLimiter
from toolaware.guards.permission_gate import Permission
from toolaware.guards.screens import Screen
from toolaware.guards.verdicts import Verdict
from toolaware.inputs import as_user
from toolaware.llm.port import LLM
from toolaware.models import Models
from toolaware.notices.catalogue import Notices, Overrides
from toolaware.phases import ContextBroker, FinalComposer, OutcomeSummarizer, Router, ToolRunner, ToolSelector
from toolaware.prompts import Prompts
from toolaware.service import background, review, second_person, sign_in, start, waiting
from toolaware.service.approvals import approvals
from toolaware.service.conversations import Conversations
from toolaware.service.records import Records
from toolaware.service.request import TurnOptions
from toolaware.service.turns import TurnService
from toolaware.settings import Settings
from toolaware.store import Store
from toolaware.sync import Sync
from toolaware.tools.registry import Registrable, ToolRegistry
from toolaware.tools.tool import Tool
from toolaware.turn.journal import Answer

Who = User | str | int | None
Edits = Mapping[str, Mapping[str, Any]]
Answers = Mapping[str, Mapping[str, Any] | None]


class ToolAwarePipeline:
    """Runs guarded, audited, tool-using chat turns. Build one, and share it among all users.

    A fault of a model, a tool or the store becomes part of a turn's result; only `ConfigError` and cancellation
    raise out of `run`. Where a keyword and a setting say the same thing, the keyword wins.

    Args:
        llm: A spec such as `"openai:ID"`, or a model object. By default `TOOL_AWARE_MODEL`.
        tools: Tools, functions and sources of tools, or a `ToolRegistry`.
        permissions: Who may call what. Required if there are tools.
        step_limiter: By default, `Settings.max_steps` steps a turn.
        rate_limiter: By default, only a limit that stops a client in a loop.
        redactor: By default, `Redactor()`.
        screens: Each is `fn(message, ctx)`, sync or async, and returns `None`, `Flag` or `Block`. They run before
            the rate limit and any model, and one that raises blocks the turn. They also see edits and answers to
            forms; if one blocks those, the turn still waits. A typed yes is not screened.
        broker: A phase of your own, as are `router`, `selector`, `runner`, `summarizer` and `composer`.
        prompts: A folder of UTF-8 `NAME.j2` files, or `{name: text}`. `check_prompts` lists their variables.
        agents: Those that a turn may name by id. Any other id is then refused.
        models: `{name: spec or model}`, so that a turn, a model picker or another process can name one.
        store: A database URL or a store. By default a `MemoryStore`.
        engine: What runs submitted turns. By default this process.
        deps_factory: Gives the `deps` of a turn or a resume that is passed none.
        thread_cleanup: Called on a worker thread after each sync tool or callback.
        tracer: Gets a span for each turn, phase and call.
        settings: By default, from the environment.
        clock: Returns a `datetime` or Unix seconds.
        notices: Your own words for what code says to a user; see `Notices`.

    Attributes:
        conversations: Stored conversations.
        records: Queries of the audit.
        sync: The methods of the pipeline, of `records` and of `conversations`, for code with no event loop.
        keywords: What it was built with, so that `ToolAwarePipeline(**pipeline.keywords | {"llm": other})` is a
            variant that shares the same tools. `registry`, `settings`, `agents`, `models`, `engine` and `notices`
            are attributes too.
    """

    def __init__(
        self,
        *,
        llm: str | LLM | None = None,
        tools: Registrable | ToolRegistry | None = None,
        permissions: PermissionGate | None = None,
        step_limiter: StepLimiter | None = None,
        rate_limiter: RateLimiter | None = None,
        redactor: Redactor | None = None,
        screens: Iterable[Screen] = (),
        broker: ContextBroker | None = None,
        router: Router | None = None,
        selector: ToolSelector | None = None,
        runner: ToolRunner | None = None,
        summarizer: OutcomeSummarizer | None = None,
        composer: FinalComposer | None = None,
        prompts: str | os.PathLike[str] | Mapping[str, str] | None = None,
        agents: Iterable[Agent] = (),
        models: Mapping[str, str | LLM] | None = None,
        store: str | Store | None = None,
        engine: Engine | None = None,
        deps_factory: Callable[[User], Any] | None = None,
        thread_cleanup: Callable[[], object] | None = None,
        tracer: Tracer | None = None,
        settings: Settings | None = None,
        clock: Callable[[], datetime | float] | None = None,
        notices: Overrides | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self" and value is not None}
        self.settings = settings = settings or Settings()
        self.registry = assembly.build_registry(tools, permissions)
        self.agents = {agent.id: agent for agent in agents}
        self.models = dict(models or {})
        config = Config(
            settings=settings,
            models=Models(
                settings, llm, self.models, {a.id: a.llm for a in self.agents.values() if a.llm is not None}
            ),
            prompts=Prompts(prompts),
            notices=Notices(settings.locale, notices),
            registry=self.registry,
            agents=self.agents,
            gate=permissions,
            step_limiter=step_limiter or StepLimiter(settings.max_steps),
            rate_limiter=rate_limiter or RateLimiter(),
            redactor=redactor or (Redactor() if settings.redact else None),
            screens=[screens] if callable(screens) else list(screens),
            store=assembly.build_store(store),
            clock=assembly.build_clock(clock),
            tracer=tracer,
            deps_factory=deps_factory,
            thread_cleanup=thread_cleanup,
            prompt_sets=assembly.PROMPT_SETS,
            date_values=assembly.DATE_VALUES,
        )
        phases = assembly.build_phases(
            config,
            broker=broker,
            router=router,
            selector=selector,
            runner=runner,
            summarizer=summarizer,
            composer=composer,
        )
        self.engine = engine or InProcessEngine()
        if self.engine.durable and not config.store.persistent:
            raise ConfigError(
                "A durable engine's workers need a store that they share. Pass store='postgresql://...'."
            )
        assembly.warn_of_missing_key(config)
        self._turns = turns = TurnService(config, phases, self.engine)
        self.conversations = Conversations(turns.storage, turns.recent, turns.replies)
        self.records = Records(turns.storage)
        self.notices = config.notices
        self.sync = Sync(self)
        # What was given for these may have been an iterator, which is now used up.
        given |= {"tools": self.registry, "screens": config.screens, "agents": tuple(self.agents.values())}
        self.keywords: Mapping[str, Any] = MappingProxyType(given | {"settings": settings})

    async def run(self, message: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """Answer one message, or take it as the answer to a request for approval.

        Args:
            message: Up to 100,000 characters. It may be empty if there are attachments.
            user: An id, or a `User`. All turns with none count as one anonymous user.
            agent: An id, or an `Agent`.
            history: Earlier messages, which you keep: `Message`s, or another chat library's, as objects or JSON.
            trust_history: Vouches for the assistant messages in `history` that the library does not know as its
                own. It clears no mark and vouches for no tool result. Never pass it for what a browser sent.
            conversation_id: Has the store keep the history. Its first use starts the conversation, for that user.
            start_conversation: If false, an id that is not yet this user's raises `UnknownConversation`.
            documents: `Document`s for the composer, or `fn(context, decision)`, sync or async, that returns them.
            attachments: Images and PDFs, as `Attachment`s.
            output: A pydantic class for the answer; see `TurnResult`.
            deps: Anything for your tools and callbacks. It reaches no model and no record.
            llm: The model for this turn. Each phase takes the first of: its own `llm`, this, the conversation's,
                the agent's, its setting (such as `router_model`), and the pipeline's.
            correlation_id: The turn's id, by default a UUID4. The same user, id, message, conversation, agent and
                model get the first turn back, after waiting for it if it still runs. Any other reuse is `blocked`
                (`duplicate_id`). A process's last 256 turns come back exactly, and others from the redacted
                audit.
            metadata: A dict for the audit.

        Cancelling it stops model calls and async reads. A write that has begun finishes, and is recorded first.

        **Your own history.** The formats of OpenAI, Anthropic, Bedrock Converse, Gemini, the Vercel AI SDK,
        LangChain, LlamaIndex, pydantic-ai and AG-UI are read. A `system` or `developer` message joins the
        instructions, so never pass one that a browser sent. Other libraries' calls, results and unknown blocks
        are untrusted; their images are only noted, and their thinking is left out. Past 2,000 messages or
        1,000,000 characters, the oldest are cut. Of more than 4,000 items the earlier ones are not read, but for
        the opening instructions, and count as untrusted. A call with no result is `outcome_unknown`, and a message
        that cannot be read blocks the turn, as `invalid_history`. To mark one yourself, put `untrusted: true` in
        it, or in its `metadata`, `response_metadata` or `additional_kwargs`.

        The library knows its own replies by a digest in the store: an HMAC of the user's id and the reply, less
        white space, under `secret_key`. It lasts for `digest_ttl`, or until the user is erased. Once a text was
        an untrusted reply to a user, it is untrusted in all their histories. While digests cannot be read, so is
        every assistant message. With no key, a reader of the store can confirm a guess at a reply.

        **A stored conversation.** Each exchange is saved without its secrets, unless it was blocked. Turns that
        run at the same time are all saved, but do not see each other. A turn's `llm` stays the conversation's
        model, so pass a spec or a name from `models` that other processes can find. If the store is down, the
        turn answers without the history and is `degraded`, as is one that cannot be saved.

        A turn reads only the stored summary and the messages since, so a late turn costs about what an early one
        does. If a process died during a write, the next turn tells the model that its outcome is unknown.

        **A typed answer** is read in all seven languages, whatever the locale, and without regard to case, accents,
        width or polite words. A yes with an attachment is no plain yes. After a message that is neither yes nor no,
        the request ends in a stored conversation, and with your own `history` it still waits. While the store is
        down, a yes or no is refused with `store_unavailable`.
        """
        return await waiting.result(start.start(self._turns, message, options))

    def run_sync(
        self, message: str, *, inline_tools: bool = False, **options: Unpack[TurnOptions]
    ) -> TurnResult:
        """`run` from sync code, on any thread, also one where a loop is running.

        The turn runs on the library's own background loop, which starts when it is first needed, and again after
        a fork. With `inline_tools`, sync tools run on this thread and have no hard timeout.
        """
        return waiting.wait_for(self.run(message, **options), inline_tools)

    def stream(self, message: str, **options: Unpack[TurnOptions]) -> AsyncGenerator[Event]:
        """One turn as events, with `done` last. Closing the iterator cancels the turn."""
        return waiting.events(lambda sink: start.start(self._turns, message, options, sink))

    async def resume(
        self,
        correlation_id: str,
        *,
        user: Who,
        approve: Iterable[str] = (),
        deps: Any = None,
        edit: Edits | None = None,
        remember: Iterable[str] = (),
        answers: Answers | None = None,
        decline: Iterable[str] = (),
        llm: str | LLM | None = None,
    ) -> TurnResult:
        """Continue a paused turn. Pending steps that are not in `approve` are declined.

        `decline` names the steps that a no is meant for. If it comes late, it then declines no step that has come
        up since.

        `edit` replaces arguments of approved steps; a bad one leaves the turn waiting, with the error `invalid_edit`.
        The tools of approved steps in `remember` are not asked about again in this conversation.

        A step that has a `request` takes no approval. `answers` gives the values for a request by its id, or `None`
        to decline it; the others wait on. Values that do not fit leave the turn waiting, with `invalid_answer`.

        A step that has `by` is answered by somebody else who has that role, and who gets only that step back.
        Once a turn has asked their role before, they must name a step to answer it. Its user can withdraw it, with
        no `approve`.

        A turn that began on a model object which only its first process had needs that model again, as `llm`.

        **Edits and waivers.** An edit replaces only the arguments that it names, and `None` removes an optional
        one. Its values are literal, so `{{s1}}` is plain text, and a bound argument cannot be edited. With your
        own `history`, `remember` holds while you pass the user's messages and the last reply whole and unchanged.

        **Retries and crashes.** However many resumes arrive, in whatever process, a write runs once and each gets
        the result. A write starts only after the store has recorded that. If its process then dies, the next
        resume after `lease` seconds reports `outcome_unknown`, unless the tool is `idempotent`. A decline wins
        until the write has begun, also over an approval that raised `StoreUnavailable` and reaches the store
        late. In a database, the paused state is encrypted with `secret_key` (AES-256-GCM, bound to the turn's
        id), and deleted when the turn ends.

        Raises:
            UnknownTurn: For any other user, and after `approval_ttl`.
        """
        answer, model = _answer(approve, edit, remember, answers), self._name_of(llm)
        return await waiting.result(
            second_person.answer(
                self._turns, correlation_id, as_user(user), answer, _ids(decline), deps, None, model
            )
        )

    def resume_stream(
        self,
        correlation_id: str,
        *,
        user: Who,
        approve: Iterable[str] = (),
        deps: Any = None,
        edit: Edits | None = None,
        remember: Iterable[str] = (),
        answers: Answers | None = None,
        decline: Iterable[str] = (),
        llm: str | LLM | None = None,
    ) -> AsyncGenerator[Event]:
        """`resume` as events."""
        return waiting.events(
            lambda sink: second_person.answer(
                self._turns,
                correlation_id,
                as_user(user),
                _answer(approve, edit, remember, answers),
                _ids(decline),
                deps,
                sink,
                self._name_of(llm),
            )
        )

    def _name_of(self, llm: str | LLM | None) -> str | None:
        return None if llm is None else self._turns.config.models.name_of(llm)

    async def finish_sign_in(
        self,
        callback_url: str,
        *,
        user: Who,
        deps: Any = None,
        resume: bool = True,
        llm: str | LLM | None = None,
    ) -> SignIn:
        """Take the address that a sign-in sent the browser to, and go on with the turn that asked. Safe to repeat.

        `user` is whoever is signed in to your application in that browser. Never take it from the address.
        `llm` is as for `resume`.

        To go on yourself, as with `resume_stream`, pass `resume=False`, and then `answers={request.id: {}}`.
        """
        return await waiting.result(
            sign_in.finish(self._turns, callback_url, as_user(user), deps, resume, self._name_of(llm))
        )

    async def sign_out(self, source: str, *, user: Who) -> None:
        """Delete this user's tokens for the server of this name, and ask their issuer to revoke them."""
        await sign_in.sign_out(self._turns, source, as_user(user))

    async def approvals(self, user: Who) -> list[Approval]:
        """This user's paused turns, and then others' that wait for one of their roles.

        It lists up to 200 of their own, the latest first. Among them are those that have `expired`, and those
        that are `unreadable` because their key is gone. Neither can be approved.
        """
        return await approvals(self._turns, as_user(user))

    async def submit(self, message: str, **options: Unpack[TurnOptions]) -> str:
        """Start a turn in the background and return its id. Raises `EngineUnavailable` if nothing was started.

        It takes the keywords of `run`, and applies screens and the rate limit first. The same `correlation_id`,
        user and message give the same turn. Any other reuse of the id gets a new one, which polls as `blocked`.
        """
        return await waiting.result(start.submit(self._turns, message, options))

    async def poll(self, correlation_id: str, *, user: Who) -> TurnResult:
        """A turn's result without its secrets, or one whose status is `pending`. It is kept for `result_ttl`.

        Somebody else's turn raises `UnknownTurn`, here and in `watch` and `cancel`.
        """
        return await background.poll(self._turns, correlation_id, as_user(user))

    def watch(self, correlation_id: str, *, user: Who) -> AsyncGenerator[Event]:
        """A submitted turn's events from its start, in any process. Closing the iterator leaves the turn running."""
        return waiting.events(
            lambda sink: background.follow(self._turns, correlation_id, as_user(user), sink)
        )

    async def cancel(self, correlation_id: str, *, user: Who) -> TurnResult:
        """Stop a running, queued or paused turn, and return how it ended. A write that has begun finishes."""
        return await background.cancel(self._turns, correlation_id, as_user(user))

    async def advance(self, correlation_id: str) -> Status | None:
        """For a durable engine's worker: run a submitted turn until it pauses or ends. Safe to repeat."""
        return await waiting.result(background.advance(self._turns, correlation_id))

    async def audit(self, correlation_id: str, *, viewer: User | str | None = None) -> list[AuditEvent]:
        """A turn's redacted record, in order; empty if there is none that `viewer` may see."""
        return await self.records.events(correlation_id, viewer=viewer)

    async def tools_for(
        self, user: Who = None, *, agent: Agent | str | None = None, deps: Any = None
    ) -> list[Tool]:
        """The tools that this user may call."""
        turn = await review.trial(self._turns, {"user": user, "agent": agent, "deps": deps})
        return list((await turn.toolbox.open()).values()) if turn else []

    async def permission(
        self, tool: str, user: Who = None, *, agent: Agent | str | None = None, deps: Any = None
    ) -> Permission:
        """Whether this user may call the tool, and why. The gate's `check` needs arguments, so is not asked."""
        if (turn := await review.trial(self._turns, {"user": user, "agent": agent, "deps": deps})) is None:
            return Permission(False, review.NO_TURN)
        verdict = await turn.toolbox.permission(tool)
        faults = "".join(f" ({fault.code}: {fault.message})" for fault in turn.journal.faults)
        return verdict._replace(reason=verdict.reason + faults)

    async def review(
        self,
        tool: str,
        args: Mapping[str, Any] | str,
        *,
        user: Who = None,
        history: Iterable[Any],
        deps: Any = None,
        agent: Agent | str | None = None,
    ) -> Verdict:
        """Put one call of your own tool loop to the rule. It runs nothing, stores nothing and needs no model.

        Run the call only on `Allow`, which alone is true, or once a person has approved an `Ask`. Run it with
        `verdict.args`: those were judged, and they hold the bound arguments. Give the model a `Deny`'s `reason`.
        An `Ask` with `by` needs somebody else who has that role; unless its `cause` is `check`, the user first.

        Permissions, the schema, `check`, `confirm`, secrets and the waivers count as in a turn. Screens, rate and
        step limits and the cross-check do not.

        Args:
            tool: The name of a registered tool. Any other is denied.
            args: As the model wrote them, or their JSON.
            history: All that the model had read, in any shape that `run` takes, and from your own storage, never
                from a browser. Nothing may be summarised or left out, since an assistant message is only as
                untrusted as what stands before it. A result counts by its tool's name, and its declared
                `untrusted` fields count as read. Those are found only in JSON, and openai-agents and LangChain write
                some results as Python text, which is untrusted whole.

        Answer a call that you did not run with `f"Not run. {verdict.reason}"`, as text or JSON. Any other words count
        as that tool's output. To know these for its own, `review` judges that call again, so `check` also sees
        earlier calls; it does so for a history's first 20. A write that was not run counts as one that failed.

        In pydantic-ai, a prompt in one request with a tool's result may be that tool's `ToolReturn.content`. It is
        trusted only if those calls were denied, or their tools have `untrusted=[]` or are in `trust`.

        The verdict's `sources` name the untrusted text behind it. Its `cause` names the line of the rule that
        decided, such as `untrusted`, `data_out`, `repeat`, `secret`, `check`, `denied` or `invalid_args`.
        """
        return await review.review(
            self._turns, tool, args, history, {"user": user, "agent": agent, "deps": deps}
        )

    def turn_service(self) -> TurnService:
        """For the testing kit. It is no part of the public API."""
        return self._turns

    async def aclose(self) -> None:
        """End submitted turns, write what is left of the audit, and close servers and connections."""
        await self.engine.aclose()
        await self.registry.aclose()
        await self._turns.config.models.aclose()
        await self._turns.interruptions.aclose()
        await self._turns.storage.aclose()

    def close(self) -> None:
        """`aclose` from sync code. A `with` block calls it."""
        waiting.wait_for(self.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _answer(
    approve: Iterable[str], edit: Edits | None, remember: Iterable[str], answers: Answers | None
) -> Answer:
    if not isinstance(edit, Mapping | None) or not all(
        isinstance(args, Mapping) for args in (edit or {}).values()
    ):
        raise ConfigError('edit takes arguments by step id. Pass edit={"s2": {"to": "..."}}.')
    if not isinstance(answers, Mapping | None) or not all(
        isinstance(values, Mapping | None) for values in (answers or {}).values()
    ):
        raise ConfigError(
            'answers takes values by request id. Pass answers={step.request.id: {"city": "Oslo"}}.'
        )
    return Answer(
        _ids(approve), normalise(edit or {})[0], _ids(remember), answers=normalise(answers or {})[0]
    )


def _ids(approve: Iterable[str]) -> tuple[str, ...]:
    ids = tuple(approve) if isinstance(approve, Iterable) and not isinstance(approve, str) else (approve,)
    if not all(isinstance(each, str) for each in ids):
        raise ConfigError(
            "approve, decline and remember take step ids. Pass approve=[step.id for step in turn.pending]."
        )
    return ids
