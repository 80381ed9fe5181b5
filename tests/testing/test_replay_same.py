"""Every replayable turn has its recorded outcome again: alone, on its own pipeline, and from a file."""

import asyncio
import json
import random
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from tests.support.turns import KEY, NEEDS_TOOLS, Clock, codes, pipeline, plan, scripted
from tests.support.wire import Answer, Wire
from toolaware import Agent, Tool, ToolError, User, tool
from toolaware.dto import Document
from toolaware.errors import ModelError
from toolaware.guards import Block, Flag, KeywordScreen, RateLimiter, Redactor, StepLimiter
from toolaware.llm import FallbackLLM
from toolaware.llm.port import LLMReply, ToolCall
from toolaware.phases import LLMRouter, LLMSummarizer
from toolaware.store import MemoryStore
from toolaware.testing import Recording, replay

SECRET = "sk-" + "proj-" + "Zx81Qm4Lw7Rt2Yv9Kp3Hd6Fs0Nc5Ba8J"
BOB, EVE = "bob@example.com", "eve@example.org"
PAGE = f"https://crm.example.com/people?mail={BOB}"
LONG_HISTORY = [{"role": r, "content": f"{r} wrote to {EVE}. " * 12} for r in ("user", "assistant") * 3]
ran = []


def not_eve(address):
    if address == EVE or "@" not in address:
        raise ValueError("not to this address")
    return address


@tool(name="people.find", read_only=True, masks={"salary": ["hr"]}, display="card", citations=["The CRM"])
def find(name: str = "Bob") -> dict:
    """Find a person."""
    ran.append("find")
    return {"id": 7, "mail": BOB, "phone": 4155552671, "salary": 9, "page": PAGE, "api_key": SECRET}


@tool(name="mail.send")
def send(to: Annotated[str, Field(json_schema_extra={"format": "email"}), AfterValidator(not_eve)]) -> str:
    """Send a mail."""
    ran.append("send")
    return f"Sent to {to}"


@tool(name="phone.call")
def call(phone: int, times: Annotated[int, Field(le=3)] = 1) -> str:
    """Ring a number."""
    ran.append("call")
    return "Rang"


@tool(name="notes.read", read_only=True, verbatim=True, cache_for=60)
def notes(id: int = 1) -> dict:
    """Read a note."""
    ran.append("notes")
    return {"text": f"Ask {EVE}", "n": id}


@tool(name="broken.read", read_only=True)
def broken(politely: bool = False) -> None:
    """Fail."""
    ran.append("broken")
    raise ToolError(f"No mailbox {BOB}", retry_after=30) if politely else RuntimeError(SECRET)


async def hang(*_):
    await asyncio.Event().wait()


TOOLS = [
    *(find, send, call, notes, broken),
    Tool("slow.write", handler=lambda: hang(), timeout=0.01),
    Tool("web.get", parameters={"properties": {"q": {}}}, handler=lambda q=0: ran.append("web") or "Page",
         read_only=True, open_world=True, origin="http://10.0.0.5"),
]  # fmt: skip
FIND, TO_BOB, TO_FOUND = ("people.find", {}), ("mail.send", {"to": BOB}), ("mail.send", {"to": "{{s1.mail}}"})


@pytest.fixture(params=["full", "fast"])
def mode(request):
    return request.param


async def replays(chat, turn, *, prompts_too=True):
    """Fails unless both kinds of replay are the same as the turn, and ran nothing."""
    events, before = await chat.audit(turn.correlation_id), list(ran)
    through_json = json.loads(Recording.from_audit(events).to_json())["events"]
    for own in (None, chat):
        replayed = await replay([type(events[0])(**event) for event in through_json], pipeline=own)
        assert replayed.same, str(replayed)
        assert not (prompts_too and replayed.prompt_changes), str(replayed)
        assert (replayed.result.status, codes(replayed.result)) == (turn.status, codes(turn))
        assert [step.display for step in replayed.result.trace.steps] == [s.display for s in turn.trace.steps]
    assert ran == before
    return replayed


def case(expected, *steps, message=f"Write to {BOB}", run=None, scripts=None, **keywords):
    return expected, steps, message, run or {}, scripts or {}, keywords


def card_screen(message, context):
    return Block("Ring +1 415 555 0100 instead.", "card") if "4111" in message else Flag("seen", len(message))


def crash(*_):
    raise OSError("down")


CASES = {
    "no tool": case("completed"),
    "direct": case("completed", enabled=False),
    "a chain": case("completed", FIND, ("notes.read", {"id": "{{s1.id}}"})),
    "a trusted chain": case("completed", FIND, TO_FOUND, gate={"trust": ["people.*"]}),
    "a still paused chain": case("needs_approval", FIND, TO_FOUND),
    "a pause over a secret": case("needs_approval", FIND, ("web.get", {"q": "{{s1.api_key}}"})),
    "a redacted number": case("completed", ("phone.call", {"phone": 4155552671})),
    "a redacted number, referred to": case("needs_approval", FIND, ("phone.call", {"phone": "{{s1.phone}}"})),
    "a redacted number, renamed": case(
        "completed",
        FIND,
        ("notes.read", {"id": "{{s1.phone}}"}),
        scripts={"summarizer": {"short_summary": ""}},
    ),
    "an address that a validator refused": case("degraded", ("mail.send", {"to": EVE})),
    "one bad argument beside a redacted one": case(
        "degraded", ("phone.call", {"phone": 4155552671, "times": 9})
    ),
    "an address that check allowed": case("completed", TO_BOB, gate={"check": lambda *a: a[3]["to"] == BOB}),
    "an address that check refused": case("degraded", TO_BOB, gate={"check": lambda *a: a[3]["to"] != BOB}),
    "a replan": case("completed", scripts={"selector": [plan(FIND, replan=True), plan(("notes.read", {}))]}),
    "a repeated write": case(
        "needs_approval", scripts={"selector": plan(TO_BOB, replan=True)}, gate={"trust": ["*"]}
    ),
    "the round limit": case("degraded", scripts={"selector": plan(FIND, replan=True)}, max_rounds=2),
    "a repair": case("completed", scripts={"selector": [plan(("mail.send", {"to": "x"})), plan(TO_BOB)]}),
    "no repair": case("degraded", FIND, scripts={"selector": "{broken"}, retry_parse=False),
    "native calls": case(
        "completed", scripts={"selector": LLMReply("", (ToolCall("phone_call", {"phone": 4155552671}),))}
    ),
    "a retried model": case("completed", scripts={"router": [ConnectionError(), {"needs_tools": False}]}),
    "a failed router": case("degraded", scripts={"router": ValueError("no")}),
    "a failed selector": case("degraded", scripts={"selector": ModelError("no", code="model_auth")}),
    "a failed composer": case("failed", FIND, scripts={"composer": ModelError("no", retry_after=7)}),
    "a cut reply": case("degraded", scripts={"composer": LLMReply("It was", finish="length")}),
    "a refusal": case("failed", FIND, scripts={"composer": LLMReply("", finish="refusal")}),
    "a model out of time": case("failed", scripts={"composer": hang}, timeout=0.3),
    "the cost cap": case("degraded", FIND, scripts={"price": (1000, 1000)}, max_cost_usd=0.55),
    "failed steps": case("degraded", ("broken.read", {}), ("broken.read", {"politely": True}), TO_BOB),
    "denied steps": case("degraded", TO_BOB, ("made.up", {}), FIND, gate={"deny": ["mail.*"]}),
    "no tool fits": case("degraded", scripts={"selector": plan()}),
    "the step limit": case("degraded", FIND, FIND, step_limiter=StepLimiter(1)),
    "a limited step": case("degraded", TO_BOB, TO_BOB, rate_limiter=lambda: RateLimiter({"*": "1/hour"})),
    "a write out of time": case("degraded", ("slow.write", {}), TO_BOB),
    "a missing value": case("needs_input", FIND, ("mail.send", {})),
    "an empty message": case("blocked", message=" "),
    "an inactive agent": case("blocked", run={"agent": Agent("a", active=False)}),
    "a screen": case("blocked", message="I have chest pain", screens=[KeywordScreen(["pain"], "Ring 112.")]),
    "a screen for cards": case("blocked", message="Pay by 4111 1111 1111 1111", screens=[card_screen]),
    "a flag": case(
        "completed", screens=[card_screen, KeywordScreen(["email"], "No."), KeywordScreen("write")]
    ),
    "a broken screen": case("blocked", screens=[crash]),
    "deps": case(
        "completed",
        FIND,
        run={"deps": {"may": ["people.*"]}},
        gate={"allow": [], "grants": lambda user, agent, deps: deps["may"]},
        screens=[lambda message, context: None if context.deps["may"] else Block("No.")],
    ),
    "a deps_factory": case(
        "completed", deps_factory=lambda user: [user], screens=[lambda _, context: context.deps.append(1)]
    ),
    "no steps allowed": case("degraded", FIND, step_limiter=StepLimiter(0)),
    "failed grants and deps": case("degraded", FIND, gate={"grants": crash}, deps_factory=crash),
    "documents": case(
        "completed", run={"documents": [Document(f"Ask {EVE}", "Guide", "https://a.example/g")]}
    ),
    "a retriever": case("completed", run={"documents": lambda *_: [f"Ask {EVE}"]}),
    "a failed retriever": case("degraded", run={"documents": crash}),
    "long history": case("completed", FIND, run={"history": LONG_HISTORY}),
    "a failed broker": case("any", FIND, run={"history": LONG_HISTORY}, scripts={"broker": ValueError()}),
    "a user and an agent": case(
        "completed",
        FIND,
        run={"user": User(EVE, ["hr"], "pro", "Asia/Tokyo"), "agent": "a"},
        agents=[Agent("a", "Sign as help@example.net", prefs={"tone": "dry"}, tools=["people.*"])],
    ),
    "masks for the model": case(
        "completed",
        FIND,
        ("mail.send", {"to": "[EMAIL_1]"}),
        scripts={"composer": "Sent to [EMAIL_1]."},
        redactor=Redactor(mask_for_model=True),
    ),
    "a pattern": case("completed", FIND, redactor=Redactor(patterns={"KEY": r"sk-\S{30,}?J"})),
    "no redaction": case("completed", FIND, TO_BOB, redact=False),
    "links": case(
        "completed",
        FIND,
        scripts={
            "composer": f"[Bob](mailto:{BOB}) is <{BOB}>; see [this]({PAGE}), {PAGE} and\n\n{BOB}: "
            f"https://evil.example/?q={EVE} [x](https://ok.example/a) http://10.1.2.3/x {BOB}(work)"
        },
        link_hosts=["ok.example"],
    ),
    "footers": case("completed", FIND, tools_footer=True, trace_url="http://10.0.0.9/t"),
    "built-in phases of the host's": case("completed", FIND, router=LLMRouter(), summarizer=LLMSummarizer()),
}


@pytest.mark.parametrize("name", CASES)
async def test_a_turn_replays_as_it_was(name, mode):
    expected, steps, message, options, scripts, keywords = CASES[name]
    if "rate_limiter" in keywords:
        keywords = {"rate_limiter": keywords["rate_limiter"]()}
    chat = pipeline(scripted(*steps, **scripts), TOOLS, mode=mode, **keywords)
    turn = await chat.run(message, **{"user": "ada", **options})
    assert expected in (turn.status, "any") or mode == "fast"
    await replays(chat, turn)


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return None if request.param == "memory" else f"sqlite:///{tmp_path}/turns.db"


@pytest.mark.parametrize("approve", [["s2", "s3"], ["s2"], []])
async def test_approvals_and_refusals_are_given_again(approve, mode, store):
    llm = scripted(FIND, TO_FOUND, ("phone.call", {"phone": 12}))
    async with pipeline(llm, TOOLS, {"confirm": ["phone.*"]}, mode=mode, store=store, secret_key=KEY) as chat:
        paused = await chat.run("Mail and ring Bob", user="ada")
        await replays(chat, paused)
        turn = await chat.resume(paused.correlation_id, user="ada", approve=approve)
        assert codes(turn).count("declined") == 2 - len(approve)
        await chat.records.rate(turn.correlation_id, 1, user="ada")
        await replays(chat, turn)


@pytest.mark.parametrize(
    ("step", "edit"),
    [
        (("phone.call", {"phone": "{{s1.phone}}"}), {"times": 3}),
        (("phone.call", {"phone": "{{s1.id}}", "times": 2}), {"phone": 2125550147}),
        (TO_FOUND, {"to": "cy@example.com"}),
        (TO_BOB, {"to": "cy@example.com"}),
    ],
    ids=["beside a redacted value", "to a redacted value", "of a reference", "of a plain value"],
)
async def test_an_edit_is_made_again(step, edit, mode):
    chat = pipeline(scripted(FIND, step), TOOLS, {"confirm": [step[0]]}, mode=mode)
    paused = await chat.run("Reach Bob", user="ada")
    turn = await chat.resume(paused.correlation_id, user="ada", approve=["s2"], edit={"s2": edit})
    assert turn.status == "completed" and edit.items() <= turn.trace.steps[1].args.items()
    await replays(chat, turn)


@pytest.mark.parametrize("approve", [["s2"], []])
async def test_a_write_that_is_made_again_is_asked_about_or_refused_again(approve, mode):
    selector = [plan(TO_BOB, replan=True), plan(TO_BOB, replan=True), plan(TO_BOB)]
    chat = pipeline(scripted(selector=selector), TOOLS, {"trust": ["*"]}, mode=mode)
    paused = await chat.run("Mail Bob", user="ada")
    turn = await chat.resume(paused.correlation_id, user="ada", approve=approve)
    assert codes(turn) == ([None, None, "awaiting_approval"] if approve else [None, "declined", "declined"])
    await replays(chat, turn)


async def test_a_permission_that_was_lost_during_the_pause_is_lost_again():
    gate = {"allow": ["people.*"], "roles": {"sender": ["mail.*"]}}
    chat = pipeline(scripted(FIND, TO_FOUND), TOOLS, gate)
    paused = await chat.run("Mail Bob", user=User("ada", ["sender"]))
    turn = await chat.resume(paused.correlation_id, user="ada", approve=["s2"])
    assert codes(turn) == [None, "denied"]
    await replays(chat, turn)


async def test_each_turn_of_a_stored_conversation_replays(mode, store):
    mail = plan(("mail.send", {"to": "{{prev.s1.mail}}"}))
    plans = [
        plan(FIND),
        mail,
        plan(("phone.call", {"times": 2})),
        plan(("phone.call", {"phone": 12, "times": 2})),
    ]
    llm = scripted(selector=plans, composer=f"I did as you asked, for {BOB}. " * 9)
    async with pipeline(llm, TOOLS, mode=mode, store=store, secret_key=KEY) as chat:
        said = ["Find Bob", "Mail him", "No, ring twice", "12", "yes"]
        ids = [(await chat.run(message, user="ada", conversation_id="c")).correlation_id for message in said]
        turns = [await chat.poll(each, user="ada") for each in dict.fromkeys(ids)]
        assert [turn.status for turn in turns] == ["completed", "degraded", "needs_input", "completed"]
        for turn in turns:
            await replays(chat, turn)
        assert len(await chat.conversations.messages("c", user="ada")) == 11


async def test_a_cached_read_and_a_cached_summary_replay(mode):
    chat = pipeline(scripted(("notes.read", {})), TOOLS, mode=mode)
    _, second = [await chat.run("Read it", user="ada", history=LONG_HISTORY) for _ in range(2)]
    assert second.trace.steps[0].attempts == 0
    await replays(chat, second)


async def test_a_turn_that_was_over_its_limit_is_blocked_again():
    chat = pipeline(scripted(), rate_limiter=RateLimiter(turns="1/hour"))
    first, second = [await chat.run("Hi", user="ada") for _ in range(2)]
    assert second.error.code == "rate_limited"
    await replays(chat, first)
    await replays(chat, second)


async def test_a_submitted_turn_replays(mode, store):
    async with pipeline(scripted(FIND, TO_BOB), TOOLS, mode=mode, store=store, secret_key=KEY) as chat:
        correlation_id = await chat.submit(f"Mail {BOB}", user="ada", documents=["A guide"])
        turn = [event async for event in chat.watch(correlation_id, user="ada")][-1].result
        assert turn.status == "completed"
        await replays(chat, turn)


async def test_a_store_that_failed_fails_again():
    class Down(MemoryStore):
        get_conversation = add_conversation = save_turn = crash

    chat = pipeline(scripted(TO_BOB), TOOLS, store=Down())
    turn = await chat.run("Mail Bob", user="ada", conversation_id="c")
    assert codes(turn) == ["store_unavailable"] and "could not be saved" in turn.reply
    await replays(chat, turn)


async def test_a_planned_tool_that_was_never_offered_is_known(mode):
    others = [Tool(f"other.{n}", "Do as asked.", handler=print) for n in range(12)]
    chat = pipeline(
        scripted(("notes.read", {}), ("mail.send", {})), [*others, *TOOLS], mode=mode, max_tools=8
    )
    turn = await chat.run("Do as asked")
    assert "tools_described" in [event.kind for event in await chat.audit(turn.correlation_id)]
    await replays(chat, turn)


async def test_results_that_redaction_shortens_are_still_summarised_in_fast_mode():
    many = Tool(
        "many", handler=lambda: [f"somebody.else.{n}@example.com" for n in range(300)], read_only=True
    )
    chat = pipeline(scripted(("many", {})), [many], mode="fast", summarizer=LLMSummarizer(skip_under=8000))
    turn = await chat.run("List them")
    assert turn.summary.short_summary == "It worked."
    await replays(chat, turn, prompts_too=False)


@pytest.mark.parametrize("row", ["row {}", "row{}@example.com"], ids=["plain", "redacted"])
@pytest.mark.heavy
async def test_reads_of_a_cut_result_replay_with_the_same_prompts(row, mode, store):
    def read(step):
        return plan(("toolaware.read_result", {"step": step, "find": "1999"}))

    rows = Tool("rows", handler=lambda: [row.format(n) for n in range(2000)], read_only=True)
    llm = scripted(selector=[plan(("rows", {}), replan=True), read("s1"), plan(), read("t1.s1"), plan()])
    async with pipeline(llm, [rows], mode=mode, store=store, secret_key=KEY, context_tokens=4000) as chat:
        for message in ("List them", "And the last?"):
            turn = await chat.run(message, user="ada", conversation_id="c")
            assert any(item.text.startswith("Matches: 1.") for item in llm.calls[-1].transcript[-2:])
            await replays(chat, turn)


async def test_the_recorded_clock_is_used():
    clock = Clock()
    chat = pipeline(scripted(FIND), TOOLS, clock=clock)
    turn = await chat.run("Who is in next week?")
    clock.advance(days=40)
    assert (await replays(chat, turn)).result.context.now == Clock()()


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_a_turn_through_a_real_sdk_replays_without_it(provider, mode):
    calls = Answer("Looking.", calls=[("people.find", {"name": BOB})])
    broken_off = Answer(f"It is {BOB} and", fault="cut")
    script = (
        [NEEDS_TOOLS, calls, {"short_summary": "Found."}, broken_off] if mode == "full" else [calls, "Hi"]
    )
    with Wire(script) as wire:
        async with pipeline(FallbackLLM(scripted(router=OSError(), selector=OSError(), summarizer=OSError(),
                            composer=OSError()), wire.llm(provider)), TOOLS, mode=mode) as chat:  # fmt: skip
            turn = [event async for event in chat.stream("Find Bob")][-1].result
            assert (turn.status, codes(turn)) == ("failed" if mode == "full" else "completed", [None])
            await replays(chat, turn)
        assert len(wire.requests) == len(script)


@pytest.mark.parametrize("seed", [*range(12), 85, 119, 212, 332])
async def test_a_random_turn_replays_as_it_was(seed):
    chance = random.Random(seed)
    paths = ["{{s1.mail}}", "{{s1.phone}}", "{{s2.text}}", "{{s1.api_key}}", "{{s1.id}}"]
    values = [BOB, EVE, "x", 3, 4155552671, SECRET, *paths]
    names = {
        "people.find": "name",
        "mail.send": "to",
        "phone.call": "phone",
        "notes.read": "id",
        "web.get": "q",
    }

    def any_plan(_):
        chosen = chance.choices([*names, "broken.read", "made.up"], k=chance.randint(0, 3))
        steps = [
            (n, {names[n]: chance.choice(values)} if n in names and chance.random() < 0.9 else {})
            for n in chosen
        ]
        return plan(*[FIND] * (chance.random() < 0.7), *steps, replan=chance.random() < 0.3)

    def some():
        return chance.sample([*names], chance.randint(0, 2))

    chat = pipeline(
        scripted(selector=any_plan, composer=f"Done for {chance.choice(values)}."),
        TOOLS,
        {
            "confirm": some(),
            "trust": some(),
            "deny": some()[:1],
            "check": lambda *a: EVE not in a[3].values(),
        },
        mode=chance.choice(["full", "fast"]),
        redactor=Redactor(mask_for_model=chance.random() < 0.3),
        max_steps=chance.choice([3, 10]),
    )
    turn = await chat.run(f"Do it for {chance.choice(values)}", user="ada")
    while turn.pending and chance.random() < 0.8:
        approve = [step.id for step in turn.pending if chance.random() < 0.7]
        turn = await chat.resume(turn.correlation_id, user="ada", approve=approve)
    await replays(chat, turn)
