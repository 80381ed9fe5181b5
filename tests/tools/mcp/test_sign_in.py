"""Each user signs in to a server for themselves, against the SDK's own authorisation server."""

import asyncio
import json
import logging
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI, Request
from mcp.client.oauth import issuer_hash
from mcp.shared.auth import OAuthClientInformationFull
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.mcp_account_server import CALLBACK, MACHINE, browse, notes_server
from tests.support.mcp_servers import eventually
from tests.support.stores import FlakyStore
from tests.support.turns import KEY, assert_replays, audit_text, codes, pipeline, plan, prompt, scripted
from toolaware import ConfigError, StoreUnavailable
from toolaware.integrations.fastapi import chat_router
from toolaware.integrations.otel import OpenTelemetryTracer
from toolaware.store import MemoryStore
from toolaware.tools import ClientCredentials, MCPServer, OAuth, load_mcp_json

pytestmark = pytest.mark.heavy

SIGN_IN, WHOAMI, SAVE = ("notes.sign_in", {}), ("notes.whoami", {}), ("notes.save", {"text": "hi"})
READS = ["whoami", "payroll", "leak"]


@pytest.fixture
def notes(request):
    with notes_server(getattr(request, "param", "modern")) as notes:
        yield notes


class Planner:
    """Plans `steps`, or to sign in while their tools are not on offer."""

    def __init__(self):
        self.steps = [WHOAMI]

    def __call__(self, request):
        return plan(*self.steps) if self.steps[0][0] in request.text else plan(SIGN_IN)


@asynccontextmanager
async def chat(notes, server=None, **keywords):
    planner = Planner()
    source = MCPServer("notes", url=notes.url, read_only=READS, **{"auth": OAuth(CALLBACK), **(server or {})})
    async with pipeline(llm := scripted(selector=planner), [source], **keywords) as app:
        app.planner, app.model = planner, llm
        yield app


async def ask(app, user, *steps, **options):
    app.planner.steps = steps
    return await app.run("Please", user=user, **options)


def link(turn):
    assert turn.status == "needs_approval", turn.reply
    [url] = {step.request.url for step in turn.pending if step.request.kind == "sign_in"}
    return url


async def sign_in(app, user, account=None):
    callback = await browse(link(await ask(app, user, WHOAMI)), account or user)
    return (await app.finish_sign_in(callback, user=user)).turn


async def account_of(app, user):
    return (await ask(app, user, WHOAMI)).trace.steps[-1].result["account"]


def cookie_user(request: Request):
    return request.cookies.get("who")


async def names(app, user):
    return {tool.name for tool in await app.tools_for(user)}


@pytest.mark.parametrize("notes", ["modern", "legacy", "sse"], indirect=True)
async def test_a_server_that_lists_nothing_before_sign_in_gets_its_write_after_the_callback(notes, caplog):
    async with chat(notes) as app:
        assert await names(app, "ada") == {"notes.sign_in"}
        paused = await ask(app, "ada", SAVE)
        assert f"<{link(paused)}>" in paused.public()["reply"]
        assert "code_challenge_method=S256" in link(paused)
        assert "composer" not in [call.phase for call in app.model.calls]
        done = await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")
        assert (done.state, done.source, done.turn.status) == ("signed_in", "notes", "completed")
        assert (done.turn.correlation_id, notes.done) == (paused.correlation_id, [("ada", "hi")])
        await assert_replays(app, await ask(app, "ada", WHOAMI))
    assert "mcp_server_unavailable" not in caplog.text


@pytest.mark.parametrize("notes", ["legacy"], indirect=True)
async def test_users_share_no_token_session_tool_or_cached_result(notes):
    async with chat(notes, {"cache_for": 600}) as app:
        await sign_in(app, "ada")
        assert await names(app, "bob") == {"notes.sign_in"}
        await sign_in(app, "bob")
        turns = await asyncio.gather(*(ask(app, user, WHOAMI) for user in ["ada", "bob"] * 3))
        seen = [turn.trace.steps[0].result for turn in turns]
        assert [each["account"] for each in seen] == ["ada", "bob"] * 3
        assert len({each["session"] for each in seen}) == 2
        assert await names(app, "ada") - await names(app, "bob") == {"notes.payroll"}
        await ask(app, "bob", WHOAMI)
        assert "Salaries" not in prompt(app.model, "selector")
        app.registry.disable("notes.payroll")
        assert "notes.payroll" not in await names(app, "ada")

        await app.sign_out("notes", user="ada")
        assert {token.subject for token in notes.accounts.access.values()} == {"bob"}
        assert (await sign_in(app, "ada", "work")).trace.steps[-1].result["account"] == "work"
        assert await names(app, None) == set()


async def test_a_users_own_tools_are_found_by_search_where_not_all_fit(notes):
    async with chat(notes, max_tools=2) as app:
        await app.finish_sign_in(await browse(link(await ask(app, "ada", WHOAMI)), "ada"), user="ada")
        app.planner.steps = [("notes.payroll", {})]
        assert (await app.run("What are the salaries?", user="ada")).trace.steps[0].result == "salaries"


async def test_a_callback_counts_once_and_only_for_the_user_who_began_it(notes):
    async with chat(notes) as app:
        callback = await browse(link(paused := await ask(app, "ada", SAVE)), "ada")
        for url, user in [
            (callback, "bob"),
            (callback, None),
            (CALLBACK + "/x?state=1&code=2", "ada"),
            ("", "ada"),
        ]:
            assert (await app.finish_sign_in(url, user=user)).state == "unknown"
        assert (notes.accounts.grants, await names(app, "bob")) == ([], {"notes.sign_in"})
        assert (await app.poll(paused.correlation_id, user="ada")).status == "needs_approval"
        ends = await asyncio.gather(*(app.finish_sign_in(callback, user="ada") for _ in range(2)))
        ends.append(await app.finish_sign_in(callback, user="ada"))
        assert {(end.state, end.turn.status) for end in ends} == {("signed_in", "completed")}
        assert (notes.accounts.grants, notes.done) == (["code"], [("ada", "hi")])


@pytest.mark.parametrize("forwarded", [False, True], ids=["by the browser", "by the host's page"])
async def test_the_routers_callback(notes, forwarded):
    async with chat(notes) as app:
        site = FastAPI()
        site.include_router(chat_router(app, user=cookie_user))
        app.planner.steps = [SAVE]

        async def send(user, url, /, **body):
            async with httpx.AsyncClient(
                transport=httpx.ASGITransport(site), cookies={"who": user}
            ) as browser:
                return await (browser.post(url, json=body) if body else browser.get(url))

        paused = (await send("ada", "http://localhost/api/chat/", message="Save")).json()
        callback = await browse(paused["pending"][0]["request"]["url"], "ada")
        assert [(await send(user, callback)).status_code for user in ("", "bob")] == [401, 400]
        for _ in range(2):
            if forwarded:
                done = (await send("ada", f"{CALLBACK}/", url=callback)).json()
                assert (done["state"], done["turn"]["reply"]) == ("signed_in", "Done.")
            else:
                assert (await send("ada", callback)).text.startswith("You are signed in.")
        polled = await send("ada", f"http://localhost/api/chat/poll/{paused['conversation_id']}/")
    assert (polled.json()["reply"], notes.done) == ("Done.", [("ada", "hi")])


@pytest.mark.parametrize("redact", [True, False])
async def test_a_live_state_stands_in_no_audit_or_span_of_this_turn_or_a_later_one(notes, redact):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with chat(notes, redact=redact, tracer=OpenTelemetryTracer(provider, content=True)) as app:
        paused = await ask(app, "ada", SAVE, conversation_id="c")
        own = await ask(app, "ada", SAVE, history=paused.messages)
        later = await ask(app, "ada", SAVE, conversation_id="c")
        audits = [await audit_text(app, turn) for turn in (paused, own, later)]
        spans = [span.to_json() for span in exporter.get_finished_spans()]
        state = link(paused).rpartition("state=")[2]
        assert state in paused.reply and not [text for text in audits + spans if state in text]
        assert "state=hidden" in audits[0] and "state=hidden" in "".join(spans)
        assert (await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")).state == "signed_in"


@pytest.mark.parametrize("keywords", [{}, {"mode": "full"}, {"redact": False}], ids=str)
async def test_no_model_is_shown_a_live_state(notes, keywords):
    async with chat(notes, **keywords) as app:
        paused = await ask(app, "ada", SAVE, conversation_id="c")
        bare = [{"role": message.role, "content": message.content} for message in paused.messages]
        for past in ({"history": paused.messages}, {"history": bare}, {"conversation_id": "c"}):
            await ask(app, "ada", SAVE, **past)
        state = link(paused).rpartition("state=")[2]
        assert not [call.phase for call in app.model.calls if state in repr(call) + call.text]


def record_ids(store):
    return [name for name, record in store._turns.items() if record.user_id == "ada"]


@pytest.mark.parametrize("step", ["exchange_authorization_code", "exchange_refresh_token", "register_client"])
async def test_a_sign_in_that_is_under_way_when_its_user_is_erased_stores_nothing(notes, step):
    async with chat(notes, store=(store := MemoryStore())) as app:
        if step == "exchange_refresh_token":
            await sign_in(app, "ada")
            notes.accounts.expire()
        original = getattr(notes.accounts, step)

        async def after_an_erasure(*args):
            setattr(notes.accounts, step, original)
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(app.conversations.erase("ada"), loop))
            return await original(*args)

        loop = asyncio.get_running_loop()
        setattr(notes.accounts, step, after_an_erasure)
        turn = await ask(app, "ada", WHOAMI)
        if step == "exchange_authorization_code":
            done = await app.finish_sign_in(await browse(link(turn), "ada"), user="ada")
            assert (done.state, done.turn) == ("failed", None)
        assert (record_ids(store), await names(app, "ada")) == ([], {"notes.sign_in"})
        assert (await sign_in(app, "ada", "new")).trace.steps[-1].result["account"] == "new"


async def test_nothing_but_the_callback_signs_in(notes):
    async with chat(notes) as app:
        paused = await ask(app, "ada", SAVE, conversation_id="c")
        assert (await app.run("yes", user="ada", conversation_id="c")).error.code == "invalid_answer"
        again = await app.resume(
            paused.correlation_id, user="ada", answers={paused.pending[0].request.id: {}}
        )
        assert link(again) != link(paused)
        spoiled = await app.finish_sign_in(
            (await browse(link(again), "ada")).replace("code=", "code=0"), user="ada"
        )
        assert spoiled.state == "failed"
        refused = await app.finish_sign_in(await browse(link(spoiled.turn), None), user="ada")
        assert (refused.state, codes(refused.turn), notes.done) == ("declined", ["declined"], [])


async def test_another_process_takes_the_callback_and_the_store_holds_no_token(notes, tmp_path):
    stored = {"store": f"sqlite:///{tmp_path}/turns.db", "secret_key": KEY}
    async with chat(notes, **stored) as app:
        callback = await browse(link(paused := await ask(app, "ada", SAVE)), "ada")
        program = f"""
from tests.support.turns import pipeline, scripted
from toolaware.tools import MCPServer, OAuth
source = MCPServer("notes", url={notes.url!r}, auth=OAuth({CALLBACK!r}))
with pipeline(scripted({SAVE!r}), [source], **{stored!r}) as app:
    assert app.sync.finish_sign_in({callback!r}, user="ada").turn.status == "completed"
"""
        other = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, cwd=Path(__file__).parents[3]
        )
        assert (await other.wait(), notes.done) == (0, [("ada", "hi")])
        assert (await app.poll(paused.correlation_id, user="ada")).status == "completed"
        assert await account_of(app, "ada") == "ada"
        on_disk = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert not [token for token in notes.accounts.issued if token.encode() in on_disk]

        await sign_in(app, "bob")
        await app.conversations.erase("ada")
        assert (await names(app, "ada"), await account_of(app, "bob")) == ({"notes.sign_in"}, "bob")
    async with chat(notes, **stored | {"secret_key": KEY[::-1], "old_secret_keys": [KEY]}) as app:
        assert await account_of(app, "bob") == "bob"
    async with chat(notes, **stored | {"secret_key": KEY[::-1]}) as app:
        assert (await sign_in(app, "bob")).status == "completed"
    async with chat(notes, store=stored["store"], plaintext_checkpoints=True) as app:
        with pytest.raises(ConfigError, match="only encrypted"):
            await ask(app, "bob", WHOAMI)


@pytest.mark.parametrize("redact", [True, False])
async def test_an_echoed_token_reaches_no_model_log_audit_or_event(notes, caplog, redact):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.CRITICAL, "mcp.server")  # the test's server runs in this process
    caplog.set_level(logging.DEBUG, "toolaware")
    async with chat(notes, redact=redact) as app:
        first = await sign_in(app, "ada")
        notes.accounts.expire()
        app.planner.steps = [("notes.leak", {"fail": False}), ("notes.leak", {"fail": True})]
        events = [event async for event in app.stream("Please", user="ada")]
        turn = events[-1].result
        everything = [
            events,
            app.model.calls,
            caplog.text,
            await audit_text(app, first),
            await audit_text(app, turn),
        ]
    assert (turn.trace.steps[0].result, notes.accounts.grants) == ("you sent [hidden]", ["code", "refresh"])
    assert not [token for token in notes.accounts.issued if token in repr(everything)]


@pytest.mark.parametrize("known", [True, False], ids=["by its time", "unannounced"])
async def test_an_expired_token_is_refreshed_once_by_two_workers_and_the_writes_run_once(notes, known):
    store = MemoryStore()
    async with chat(notes, store=store) as one, chat(notes, store=store) as two:
        notes.accounts.lifetime = 4 if known else 3600
        await sign_in(one, "ada")
        await account_of(two, "ada")
        await asyncio.sleep(4 if known else 0)
        notes.accounts.lifetime, before = 3600, len(notes.accounts.grants)
        notes.accounts.expire()
        turns = await asyncio.gather(*(ask(app, "ada", SAVE) for app in (one, two) * 2))
    assert {turn.status for turn in turns} == {"completed"}
    assert (notes.accounts.grants[before:], len(notes.done)) == (["refresh"], 4)


@pytest.mark.parametrize("notes", ["modern", "legacy", "sse"], indirect=True)
async def test_a_revoked_token_asks_for_one_new_sign_in_and_an_approved_write_then_runs_once(notes):
    async with chat(notes, gate={"confirm": ["notes.save"]}) as app:
        await sign_in(app, "ada")
        await sign_in(app, "bob")
        turn = await ask(app, "ada", SAVE)
        notes.accounts.revoke("ada")
        paused = await app.resume(turn.correlation_id, user="ada", approve=["s1"])
        reads = await ask(app, "ada", WHOAMI, ("notes.payroll", {}))
        assert (len(reads.pending), reads.reply.count("<http"), notes.done) == (2, 1, [])
        assert await account_of(app, "bob") == "bob"
        done = await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")
        assert (done.turn.status, notes.done) == ("completed", [("ada", "hi")])
        done = await app.finish_sign_in(await browse(link(reads), "ada"), user="ada")
        assert codes(done.turn) == [None, None]


async def test_a_submitted_turn_in_fast_mode_goes_on_too(notes):
    source = MCPServer("notes", url=notes.url, auth=OAuth(CALLBACK))
    async with pipeline(scripted(selector=[plan(SIGN_IN), plan(SAVE), plan()]), [source], mode="fast") as app:
        paused = [event async for event in app.watch(await app.submit("Save", user="ada"), user="ada")][
            -1
        ].result
        await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")
        assert (await app.poll(paused.correlation_id, user="ada")).status == "completed"
    assert notes.done == [("ada", "hi")]


async def test_an_authorisation_server_that_is_down_costs_the_step_and_not_the_sign_in(notes):
    async with chat(notes) as app:
        await sign_in(app, "ada")
        notes.accounts.expire()
        notes.is_down = True
        turn = await ask(app, "ada", SAVE)
        assert (turn.status, codes(turn)[0], notes.done) == ("degraded", "tool_error", [])
        notes.is_down = False

        async def works():
            return (await ask(app, "ada", SAVE)).status == "completed"

        await eventually(works)
    assert (notes.accounts.grants, len(notes.done)) == (["code", "refresh"], 1)


async def test_a_callback_that_met_a_failing_store_can_be_repeated(notes):
    async with chat(notes, store=(store := FlakyStore())) as app:
        callback = await browse(link(await ask(app, "ada", SAVE)), "ada")
        store.down = True
        with pytest.raises(StoreUnavailable):
            await app.finish_sign_in(callback, user="ada")
        assert await names(app, "ada") == set()
        store.down = False
        assert (await app.finish_sign_in(callback, user="ada")).turn.status == "completed"


async def test_a_sign_in_stands_when_its_turn_has_been_left(notes):
    async with chat(notes) as app:
        paused = await ask(app, "ada", SAVE)
        await app.cancel(paused.correlation_id, user="ada")
        done = await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")
        assert (done.turn.status, notes.done, await account_of(app, "ada")) == ("cancelled", [], "ada")


async def test_postgres_keeps_refreshes_and_erases_tokens(notes, postgres):
    async with chat(notes, store=postgres.new_database(), secret_key=KEY) as app:
        await sign_in(app, "ada")
        notes.accounts.expire()
        assert await asyncio.gather(*(account_of(app, "ada") for _ in range(3))) == ["ada"] * 3
        await app.conversations.erase("ada")
        assert (await names(app, "ada"), notes.accounts.grants) == ({"notes.sign_in"}, ["code", "refresh"])


async def test_a_call_that_needs_more_scope_asks_for_it(notes):
    async with chat(notes) as app:
        await sign_in(app, "ada")
        paused = await ask(app, "ada", ("notes.share", {}))
        assert "scope=notes+share" in link(paused)
        await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")
    assert notes.done == [("ada", "shared")]


async def test_tools_that_a_service_account_lists_ask_for_the_sign_in_themselves(notes):
    token = notes.accounts.issue("given", "reports", ["notes"], "reports").access_token
    async with chat(notes, {"list_headers": {"Authorization": f"Bearer {token}"}}) as app:
        assert {"notes.sign_in", "notes.save"} <= await names(app, "ada")
        paused = await ask(app, "ada", SAVE)
        await app.finish_sign_in(await browse(link(paused), "ada"), user="ada")
        assert "a turn that has a user" in (await ask(app, None, SAVE)).trace.steps[0].error
    assert notes.done == [("ada", "hi")]


async def test_a_server_that_wants_no_sign_in_offers_none():
    with notes_server(protected=False) as notes:
        async with chat(notes) as app:
            assert "notes.sign_in" not in await names(app, "ada")
            assert (await ask(app, "ada", SAVE)).status == "completed"


async def test_where_clients_cannot_register_the_log_names_the_remedy_and_a_registered_one_works(caplog):
    with notes_server(registers=False) as notes:
        issuer = notes.accounts.address
        async with chat(notes) as app:
            assert codes(await ask(app, "ada", SAVE))[0] == "tool_error"
        redirect = f"{CALLBACK}/{issuer_hash(issuer)}"
        assert redirect in caplog.text
        notes.accounts.clients["reports"] = OAuthClientInformationFull(
            **MACHINE,
            redirect_uris=[redirect],
            scope="notes",
            token_endpoint_auth_method="client_secret_post",
        )
        async with chat(notes, {"auth": OAuth(CALLBACK, issuer=issuer, **MACHINE)}) as app:
            assert (await sign_in(app, "ada")).status == "completed"


async def test_client_credentials_serve_everyone_and_are_renewed(notes):
    auth = ClientCredentials(issuer=notes.accounts.address, scopes=["notes"], **MACHINE)
    async with chat(notes, {"auth": auth}) as app:
        assert [await account_of(app, user) for user in ("ada", None)] == ["reports"] * 2
        notes.accounts.expire()
        assert (await ask(app, "bob", SAVE)).status == "completed"
    assert (notes.accounts.grants, notes.done) == (["machine"] * 2, [("reports", "hi")])
    wrong = ClientCredentials(issuer=auth.issuer, client_id="reports", client_secret="not that one")
    async with MCPServer("notes", url=notes.url, auth=wrong) as server:
        assert await server.list_tools() == ()
        assert "invalid_client" in server.error
    assert MACHINE["client_secret"] not in repr(auth)


async def test_mcp_json(notes, tmp_path, caplog):
    machine = {"grantType": "client_credentials", "issuer": notes.accounts.address, "clientId": "reports"}
    entries = {
        "plain": {},
        "scoped": {"oauth": {"scopes": "notes", "callbackPort": 8080}},
        "off": {"oauth": False},
        "keyed": {"headers": {"authorization": "Bearer a key of its own"}},
        "machine": {"oauth": {**machine, "clientSecret": "${input:secret}", "scopes": ["notes"]}},
        "cursor": {"auth": {"CLIENT_ID": "reports"}},
    }
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {k: {"url": notes.url, **v} for k, v in entries.items()}}))
    inputs = {"secret": MACHINE["client_secret"]}
    servers = load_mcp_json(file, inputs=inputs, auth=OAuth(CALLBACK), include_tools=["whoami"])
    assert '"auth" needs "issuer"' in caplog.text.replace("\\", "")
    async with pipeline(scripted(selector=[plan(("scoped.sign_in", {})), plan()]), servers) as app:
        assert await names(app, "ada") == {"plain.sign_in", "scoped.sign_in", "machine.whoami"}
        callback = await browse(link(await app.run("Go", user="ada")), "ada")
        assert (await app.finish_sign_in(callback, user="ada")).source == "scoped"
        assert await names(app, "ada") == {"plain.sign_in", "scoped.whoami", "machine.whoami"}
    assert len(load_mcp_json(file, inputs=inputs)) == len(entries)
    assert "mcp_oauth_unused" in caplog.text


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: OAuth("http://app.example/sign-in"), "https://"),
        (lambda: OAuth("https://app.example/sign-in?x=1"), "no query"),
        (lambda: OAuth(CALLBACK, scopes="notes"), "list of single words"),
        (lambda: OAuth(CALLBACK, client_id="a"), "Pass issuer="),
        (
            lambda: ClientCredentials(issuer="https://a.example", client_id="a", client_secret=""),
            "not be empty",
        ),
        (lambda: MCPServer("a", command=["a"], auth=OAuth(CALLBACK)), "auth goes with url="),
        (lambda: MCPServer("a", url="http://a.example", auth=OAuth(CALLBACK)), "https://"),
        (lambda: MCPServer("a", url="https://a.example", auth="token"), "headers="),
        (
            lambda: MCPServer("a", url=CALLBACK, auth=OAuth(CALLBACK), headers={"Authorization": "a"}),
            "Remove",
        ),
    ],
)
def test_a_wrong_setup_names_its_remedy(make, remedy):
    with pytest.raises(ConfigError, match=remedy):
        make()
