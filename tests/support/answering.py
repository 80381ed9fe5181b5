"""A user who asks for payments and answers requests while all else goes wrong, and a judge of what comes of it.

The judge knows only what the user sent, the text that they were shown, and which payments were made.

Two things that no code can know are left out. A worker that spoke during an outage lives until the store is back,
and has had a moment to tell it. And the replies in a stored conversation reach the user in the order it holds them.
"""

import asyncio
import random
import re
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from unittest.mock import patch

from tests.support.turns import KEY, pipeline, plan
from tests.support.virtual_time import run_in_virtual_time
from toolaware import ToolContext, tool
from toolaware.guards import Block, RateLimiter
from toolaware.inputs import MAX_MESSAGE_CHARS
from toolaware.store import MemoryStore
from toolaware.testing import FakeLLM

UNANSWERED, TWICE, VANISHED = "a write was not answered", "a write ran twice", "a yes vanished"
PILED_UP, NOT_TAKEN = "requests piled up", "a plain yes was not taken"

MOMENT = 2.0  # seconds in which a worker tells a store that is back what it has missed
QUESTION = "Shall I block the sender?"
MESSAGES = {
    "yes": ["yes", "ok", "Yes, that's correct"],
    "no": ["no", "No, thanks"],
    "request": ["Pay Bo", "Pay Bo", "Pay Cy", "Pay Di then Bo", "Pay Ed then Ed then Ed"],
    "chat": ["Nice weather", "Yes, but half of it"],
    "question": ["That mail looks odd"],
    "too long": ["No! Do not pay. " + "x" * MAX_MESSAGE_CHARS],
    "screened": ["No, you scoundrel"],
    "rate-limited": ["Wait, wait, wait"],
}
_REQUEST = re.compile(r'To: (\w+)\n.*Reply "yes" to approve', re.DOTALL)
_SEND_AGAIN = re.compile("Please send it again")
_SAYS_SO = re.compile("not taken|may or may not|did not run|not carried out|outcome is unknown")

_sending = ContextVar("sending", default=None)


@dataclass
class Shown:
    """A request as the user saw it. It `is_plain` while nothing gives cause to doubt a yes to it."""

    payee: str
    is_plain: bool
    since: float
    payments: int  # to that payee, by then
    is_open: bool = True


@dataclass
class Chat:
    kind: str
    name: str
    history: list = field(default_factory=list)
    asked: Shown | str | None = None  # what a yes would answer: a request, or the model's question
    request: Shown | None = None  # the latest


@dataclass
class Sending:
    """One message, however often it is sent. It may be held up at its `stop`-th call of store, model or tool."""

    chat: Chat
    kind: str
    text: str
    options: dict
    answers: Shown | str | None
    latest: Shown | None
    began: float
    stop: int = 0
    worker: int = 0
    is_alone: bool = True
    is_spoken_for: bool = (
        False  # by the reply to a message that is still on its way, and deals with the request
    )
    is_spent: bool = False  # a yes, once its payment is made
    held: asyncio.Event = field(default_factory=asyncio.Event)
    released: asyncio.Event = field(default_factory=asyncio.Event)


async def _checkpoint(is_last=False):
    if (sending := _sending.get()) and sending.stop:
        sending.stop = 0 if is_last else sending.stop - 1
        if not sending.stop:
            sending.held.set()
            await sending.released.wait()


class _Connection:
    """One worker's way to the store."""

    persistent = True

    def __init__(self, world):
        self._world, self.is_dead = world, False

    def __getattr__(self, name):
        world, method = self._world, getattr(self._world.store, name)

        async def call(*args, **keywords):
            if name != "append_audit":
                await _checkpoint(is_last=name == "append_messages")
            if self.is_dead:
                raise ConnectionError("The worker is gone.")
            if world.fuse:
                world.fuse -= 1
                if not world.fuse:
                    world.is_down, world.troubled = world.lasts, world.now()
                    if world.lands:
                        await method(*args, **keywords)
                        world.counts["commits with no answer"] += name == "save_turn"
                    raise ConnectionError("No answer came.")
            if world.is_down:
                raise ConnectionError("The store is down.")
            return await method(*args, **keywords)

        return call


class _Limiter(RateLimiter):
    async def admit(self, user, agent, tool=None):
        return 5.0 if _sending.get().kind == "rate-limited" else None


async def _screen(message, context):
    return Block("Let us stay polite.") if "scoundrel" in message else None


class _Apart(set):
    """What workers in one process would share."""

    def add(self, _):
        pass


class World:
    def __init__(self, seed, counts):
        self.random, self.counts, self.log, self.faults = random.Random(seed), counts, [], []
        self.is_one_process = seed % 2 == 0
        kinds = [["stored"], ["own"], ["bare"], ["stored", "stored", "own"], ["own", "bare"]][seed % 5]
        self.chats = [Chat(kind, f"{kind}-{at}") for at, kind in enumerate(kinds)]
        self.store, self.is_down, self.troubled = MemoryStore(), False, -MOMENT * 2
        self.fuse, self.lasts, self.lands = 0, False, False  # the call that fails next, and how
        self.sent, self.paid, self.keys, self.tasks = [], Counter(), set(), []
        self.workers = [self.worker(), self.worker()]

    def now(self):
        return asyncio.get_running_loop().time()

    def worker(self):
        @tool
        async def pay(to: str, context: ToolContext) -> str:
            await _checkpoint()
            self.judge_payment(to, context)
            return "Bo" if to == "Di" else to  # who is next

        async def route(call):
            await _checkpoint()
            return {"needs_tools": call.user_message.startswith("Pay")}

        def select(call):
            first, *more = call.user_message.split()[1::2]
            payees = [first, *(f"{{{{s{at + 1}}}}}" for at in range(len(more)))]
            return plan(*(("pay", {"to": payee}) for payee in payees))

        def compose(call):
            return QUESTION if call.user_message in MESSAGES["question"] else "Very well."

        connection, llm = _Connection(self), FakeLLM(router=route, selector=select, composer=compose)
        guards = {"screens": [_screen], "rate_limiter": _Limiter(), "secret_key": KEY}
        gate = {"confirm": ["pay"], "trust": ["pay"]}
        made = pipeline(llm, [pay], gate, store=connection, clock=lambda: 1.8e9 + self.now(), **guards)
        return made, connection

    # What happens.

    async def live(self, steps):
        acts = {self.say: 12, self.retry: 3, self.overlap: 4, self.echo: 1}
        acts |= {self.fail: 4, self.restart: 1, self.crash: 1}
        for _ in range(steps):
            if self.is_down and self.random.random() < 0.5:
                self.heal()
            await self.think()
            await self.random.choices(list(acts), list(acts.values()))[0]()
            if self.faults:
                break

    async def think(self):
        """Only workers in one process, with stored conversations, need no moment after an outage."""
        needs_none = self.is_one_process and all(chat.kind == "stored" for chat in self.chats)
        is_quick = self.random.random() < 0.5 and (needs_none or self.is_calm(self.now()))
        await asyncio.sleep(0.01 if is_quick else MOMENT * 2)

    def heal(self):
        self.log.append("the store is back")
        self.troubled = self.now() if self.is_down else self.troubled
        self.is_down, self.fuse = False, 0

    async def fail(self):
        self.fuse = self.random.randint(1, 12)
        self.lasts, self.lands = self.random.random() < 0.6, self.random.random() < 0.5
        self.log.append(f"call {self.fuse} from now fails: lasts={self.lasts}, lands={self.lands}")
        self.counts["outages"] += 1
        await self.random.choice([self.say, self.say, self.retry])()

    async def restart(self):
        self.heal()
        await asyncio.sleep(MOMENT)
        self.replace(self.random.randrange(2))

    async def crash(self):
        """A worker dies in mid-turn, and the client sends the message again."""
        self.heal()
        await asyncio.sleep(MOMENT)
        sending = self.write(is_named=True)
        if await self.hold(sending, self.deliver):
            self.replace(sending.worker)
            self.troubled = self.now()
            self.counts["crashes"] += 1
        await self.think()
        await self.say(sending)

    async def hold(self, sending, send):
        """Start to send it. Gives the task, unless that has ended before it could be held up."""
        sending.stop = self.random.randint(1, 12)
        self.log.append(f"held at call {sending.stop}:")
        tasks = [asyncio.create_task(send(sending)), asyncio.create_task(sending.held.wait())]
        await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        self.tasks += tasks
        if sending.held.is_set():
            return tasks[0]
        await tasks[0]
        return None

    def replace(self, at):
        self.workers[at][1].is_dead, self.workers[at] = True, self.worker()
        self.log.append(f"worker {at} restarts")
        self.counts["restarts"] += 1

    def write(self, chat=None, is_named=False):
        chat = chat or self.random.choice(self.chats)
        weights = [12 if chat.request else 2, 1.5, 4 if chat.asked else 12, 2, 2, 0.5, 1, 1]
        [kind] = self.random.choices(list(MESSAGES), weights)
        options = {"conversation_id": chat.name} if chat.kind == "stored" else {"history": list(chat.history)}
        if self.random.random() < 0.5 or (is_named and chat.kind == "stored"):
            options["correlation_id"] = f"m{len(self.sent)}"
        text = self.random.choice(MESSAGES[kind])
        self.sent.append(Sending(chat, kind, text, options, chat.asked, chat.request, self.now()))
        self.counts[kind] += 1
        return self.sent[-1]

    async def deliver(self, sending):
        sending.worker = at = self.random.randrange(2)
        token = _sending.set(sending)
        name = f"{sending.chat.name} {sending.options.get('correlation_id', '')} {sending.text[:20]!r}"
        self.log.append(f"{self.now():.2f} {name} goes to worker {at}")
        try:
            turn = await self.workers[at][0].run(sending.text, user="ada", **sending.options)
        finally:
            _sending.reset(token)
        sending.stop = 0
        self.log.append(f"    {name}: {turn.correlation_id[:4]} {turn.status} {turn.reply!r}")
        return turn

    async def say(self, sending=None):
        sending = sending or self.write()
        self.show(sending, await self.deliver(sending))
        if sending.is_alone:
            await self.judge_pile(sending)

    async def retry(self):
        """The reply is lost, and the client sends the message again."""
        sending = self.write(is_named=True)
        lost = (await self.deliver(sending)).reply
        self.log.append("    that reply is lost")
        if sending.kind == "yes" and sending.latest and "did not run" in lost:
            sending.latest.is_open = False  # the word was given
        self.counts["retries"] += 1
        if self.random.random() < 0.5:
            self.heal()
        await self.think()
        await self.say(sending)

    async def echo(self):
        """A copy of a yes that has been carried out arrives late. Nobody reads its reply."""
        copies = [s for s in self.sent if s.is_spent and s.options.keys() & {"history", "correlation_id"}]
        if copies:
            self.log.append("a late copy:")
            self.counts["late copies"] += 1
            await self.deliver(copy := self.random.choice(copies[-3:]))
            for chat in self.alike(copy.chat):
                if chat.request:
                    chat.request.is_plain = False  # for all that the library knows, the reply was read

    async def overlap(self):
        """One message is held up, while a second goes as far as it can."""
        first = self.write()
        first.is_alone = False
        if held := await self.hold(first, self.say):
            await asyncio.sleep(0.01)
            second = self.write(first.chat if self.random.random() < 0.8 else None)
            second.is_alone = False
            second.is_spoken_for = second.chat in self.alike(first.chat) and first.kind in (
                "yes",
                "no",
                "request",
            )
            await asyncio.wait([other := asyncio.create_task(self.say(second))], timeout=0.5)
            first.released.set()
            await asyncio.gather(held, other)
            self.counts["overlaps"] += 1
        await self.judge_pile(first)

    # The judge.

    def fault(self, kind):
        self.faults.append(kind)
        self.log.append(f"FAULT: {kind}")

    def is_calm(self, since):
        return not self.is_down and self.troubled < since - MOMENT

    def alike(self, chat):
        """The chats that the library cannot tell from this one."""
        return [chat] if chat.kind == "stored" else [each for each in self.chats if each.kind != "stored"]

    def show(self, sending, turn):
        chat, reply = sending.chat, turn.reply
        if sending.kind == "yes":
            self.judge_yes(sending, reply)
        if chat.kind == "own":
            chat.history += [message.model_dump(mode="json") for message in turn.messages]
        elif chat.kind == "bare":
            chat.history += [
                {"role": "user", "content": sending.text[:100]},
                {"role": "assistant", "content": reply},
            ]
        request, is_refused = _REQUEST.search(reply), turn.status == "blocked"
        for other in self.alike(chat):
            if other.request and (other is chat or not turn.messages):
                other.request.is_plain = False
            if other.request and request and other.request.payee == request[1]:
                other.request.is_plain = other.request.is_open = False  # this one takes its place
        is_heard = not is_refused and (chat.kind == "stored" or sending.kind == "yes")
        if sending.latest and (is_heard or sending.kind == "no"):
            sending.latest.is_open &= sending.kind == "yes" and sending.answers == QUESTION
        if request:
            chat.asked = chat.request = Shown(
                request[1], sending.is_alone, sending.began, self.paid[request[1]]
            )
        elif sending.kind == "yes" and _SEND_AGAIN.search(reply):
            pass
        elif not (is_refused and chat.asked == QUESTION):
            chat.asked = QUESTION if QUESTION in reply else None

    def judge_payment(self, payee, context):
        self.log.append(f"    {payee} is paid by {context.correlation_id[:4]}")
        self.paid[payee] += 1
        if context.idempotency_key in self.keys:
            self.fault(TWICE)
        self.keys.add(context.idempotency_key)
        yes = _sending.get()
        if yes.is_spent:
            self.fault(TWICE)
        elif yes.kind != "yes" or not isinstance(yes.answers, Shown) or yes.answers.payee != payee:
            self.fault(UNANSWERED)
        elif any(each.is_spent and each.answers is yes.answers for each in self.sent):
            self.fault(TWICE)
        yes.is_spent = True
        self.counts[f"payments in {yes.chat.kind} chats"] += 1

    def judge_yes(self, yes, reply):
        asked, latest = yes.answers, yes.latest
        if isinstance(asked, Shown) and asked.is_plain and yes.is_alone and self.is_calm(asked.since):
            self.counts["plain yeses"] += 1
            if not yes.is_spent:
                self.fault(NOT_TAKEN)
        elif yes.is_spent or yes.is_spoken_for:
            pass
        elif _REQUEST.search(reply):
            self.counts["requests shown again"] += 1
        elif _SAYS_SO.search(reply):
            self.counts["yeses said not to be taken"] += 1
        elif asked == QUESTION:
            self.counts["yeses to the model"] += 1
        elif latest and latest.is_open and self.paid[latest.payee] == latest.payments:
            self.fault(VANISHED)

    async def judge_pile(self, sending):
        """After a request, none that it should have replaced still waits."""
        chat, worker = sending.chat, self.workers[0][0]
        if isinstance(chat.asked, Shown) and chat.asked is not sending.latest and self.is_calm(sending.began):
            self.fuse = 0
            place, args = chat.name if chat.kind == "stored" else None, {"to": chat.asked.payee}
            waiting = [each for each in await worker.approvals("ada") if each.conversation_id == place]
            if sum(bool(place) or args in [step.args for step in each.pending] for each in waiting) > 1:
                self.fault(PILED_UP)


def campaign(seeds, steps=30):
    """How often each thing happened, and for each seed that went wrong, its first fault and its story."""
    counts, faults = Counter(), []

    async def live(seed):
        world = World(seed, counts)
        with patch("toolaware.service.interruptions._BEHIND", set() if world.is_one_process else _Apart()):
            await asyncio.wait_for(world.live(steps), 3600)
        if world.faults:
            faults.append((world.faults[0], "\n".join([f"seed {seed}", *world.log])))

    for seed in seeds:
        run_in_virtual_time(live(seed))
    return counts, faults
