"""examples/data_protection in real Django, on a scripted model unless a test is heavy."""

import asyncio
import re
import threading
import time
import uuid
from types import SimpleNamespace

import django
import httpx2
import pytest
from django.core.asgi import get_asgi_application
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.db.backends.signals import connection_created
from django.test import Client

from tests.support.example_commands import command, documented, example, has_results, site
from tests.support.turns import KEY, codes, scripted
from tests.support.wire import Answer, Wire

ADD, LIST = ("notes.add", {"text": "buy milk"}), ("notes.list", {})
TEXT = "Write to ada@example.com today."
CSRF = "a" * 32
handlers = pytest.mark.parametrize("handler", ["wsgi", "asgi"])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DJANGO_SETTINGS_MODULE", "examples.data_protection.settings")
        patch.setenv("CHAT_DB", str(tmp_path_factory.mktemp("django") / "chat.db"))
        patch.setenv("TOOL_AWARE_MODEL", "openai:never-called")
        django.setup(set_prefix=False)
        from django.contrib.auth.models import User

        from examples.data_protection import views
    call_command("migrate", run_syncdb=True, verbosity=0)
    yield SimpleNamespace(users=User.objects, views=views)
    connection.close()


@pytest.fixture
def ada(project):
    user = project.users.create(username=uuid.uuid4().hex)
    user.grant_set.create(tools="notes.*")
    return user


@pytest.fixture
def script(project, monkeypatch):
    """Gives the site's pipeline a scripted model that plans these steps."""

    def use(*steps):
        llm = scripted(*steps)
        monkeypatch.setattr(project.views, "pipeline", project.views.build(llm, llm, KEY))
        return project.views.pipeline

    return use


def finished(response, get):
    """The turn in this response, or the one that it started."""
    turn = response.json()
    while turn.get("status", "pending") == "pending":
        time.sleep(0.05)
        turn = get(f"/poll/{turn['correlation_id']}/").json()
    return turn


def post(handler, path, user):
    """The turn, through Django's handler in this process; or the status of a refusal."""
    browser = Client()
    if user:
        browser.force_login(user)
    cookie = f"sessionid={browser.session.session_key}; csrftoken={CSRF}"
    options = {"base_url": "http://localhost", "headers": {"Cookie": cookie, "X-CSRFToken": CSRF}}

    async def by_asgi(*request, **body):
        transport = httpx2.ASGITransport(get_asgi_application())
        async with httpx2.AsyncClient(transport=transport, **options) as client:
            return await client.request(*request, **body)

    def send(*request, **body):
        if handler == "asgi":
            return asyncio.run(by_asgi(*request, **body))
        with httpx2.Client(transport=httpx2.WSGITransport(get_wsgi_application()), **options) as client:
            return client.request(*request, **body)

    response = send("POST", path, data={"message": "Please", "agent": "vault"})
    return finished(response, lambda url: send("GET", url)) if response.is_success else response.status_code


def notes(user):
    return [note.text for note in user.note_set.all()]


@handlers
@pytest.mark.parametrize("path", ["/chat/", "/atomic-chat/"])
def test_tools_and_grants_use_the_orm_and_leave_no_connection_open(project, ada, script, handler, path):
    project.users.create(username=uuid.uuid4().hex).note_set.create(text="somebody else's")
    script(ADD, LIST)
    in_workers = []

    def opened(connection, **_):
        if threading.current_thread().name == "toolaware-worker":
            in_workers.append(connection)

    connection_created.connect(opened)
    turn = post(handler, path, ada)
    connection_created.disconnect(opened)
    assert (turn["status"], turn["tool_results"][1]["result"]) == ("completed", ["buy milk"])
    assert notes(ada) == ["buy milk"]
    assert [each.connection for each in in_workers] == [None] * (3 if path == "/chat/" else 0)


@handlers
@pytest.mark.parametrize("path", ["/chat/", "/atomic-chat/"])
def test_a_user_needs_a_session_and_a_grant(ada, script, handler, path):
    script(ADD)
    assert post(handler, path, None) == 302
    ada.grant_set.update(tools="notes.list")
    assert post(handler, path, ada)["status"] == "degraded"
    assert notes(ada) == []


@handlers
def test_only_the_atomic_view_undoes_a_write_when_a_later_step_fails(ada, script, handler):
    script(ADD, ("notes.missing", {}))
    assert "Nothing was changed" in post(handler, "/atomic-chat/", ada)["reply"]
    assert notes(ada) == []
    assert post(handler, "/chat/", ada)["status"] == "degraded"
    assert notes(ada) == ["buy milk"]


def test_inline_tools_and_grants_see_uncommitted_rows_and_roll_back(ada, script):
    ada.grant_set.all().delete()
    with transaction.atomic():
        ada.grant_set.create(tools="notes.*")
        ada.note_set.create(text="uncommitted")
        turn = script(ADD, LIST).run_sync("Please", user=ada.pk, agent="vault", inline_tools=True)
        assert turn.trace.steps[1].result == notes(ada) == ["uncommitted", "buy milk"]
        transaction.set_rollback(True)
    assert notes(ada) == []


def test_a_tool_that_is_not_inline_is_outside_the_transaction(ada, script):
    with transaction.atomic():
        ada.note_set.create(text="uncommitted")
        assert script(LIST).run_sync("Please", user=ada.pk, agent="vault").trace.steps[0].result == []


def test_a_tools_database_error_leaves_the_transaction_usable(ada, script):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("CREATE UNIQUE INDEX once ON data_protection_note (owner_id, text)")
        ada.note_set.create(text="buy milk")
        assert codes(script(ADD).run_sync("Please", user=ada.pk, agent="vault", inline_tools=True)) == [
            "tool_error"
        ]
        assert notes(ada) == ["buy milk"]
        transaction.set_rollback(True)


def start(client, agent, message, chat="c1"):
    fields = {"agent": agent, "message": message, "chat": chat}
    return client.post("/chat/", data=fields, headers={"X-CSRFToken": client.cookies["csrftoken"]})


@pytest.fixture(scope="module")
def server():
    """The command, with a scripted model for each agent. `ask` signs in, and has the model plan `steps`."""
    state = SimpleNamespace(steps=[], may_answer=threading.Event())

    def answer(request):
        state.may_answer.wait(60)
        if "Plan the tool calls that the user's last message still needs" in request.text:  # the cross-check
            return Answer(calls=[ADD]) if "buy milk" in request.text else "No tool is of use."
        return Answer(calls=state.steps) if request.tools and not has_results(request) else "Done."

    def ask(user, agent, *steps, message="Please", chat=None):
        state.steps = steps
        state.wire.requests.clear()
        state.client.get(f"/demo-sign-in/{user}/")
        return finished(start(state.client, agent, message, chat or uuid.uuid4().hex), state.client.get)

    state.ask = ask
    state.may_answer.set()
    with Wire(answer) as state.wire:
        models = {"TOOL_AWARE_MODEL": "compatible:first", "VAULT_MODEL": "compatible:second"}
        url = f"{state.wire.url}/v1"
        with site(command, "data_protection", TOOL_AWARE_BASE_URL=url, **models) as state.client:
            yield state


@pytest.mark.heavy
def test_each_agent_has_its_own_model_tools_and_conversation(server):
    server.ask("olga", "vault", LIST, message="About Project Falcon", chat="same")
    vault = server.wire.requests[0]
    server.ask("olga", "reviewer", ("data.classify", {"text": TEXT}), chat="same")
    reviewer = server.wire.requests[0]
    offered = [{name for name in each.tools if "toolaware" not in name} for each in (reviewer, vault)]
    assert offered == [
        {"data_classify", "data_redact"},
        {"data_protect", "data_unprotect", "notes_add", "notes_list"},
    ]
    assert (reviewer.body["model"], vault.body["model"]) == ("first", "second")
    assert ("Falcon" in reviewer.text, "Falcon" in vault.text) == (False, True)
    assert server.ask("olga", "nobody")["status"] == "blocked"


def test_the_reviewer_redacts_and_classifies_and_the_footer_says_so(server):
    turn = server.ask("ada", "reviewer", ("data.redact", {"text": TEXT}), ("data.classify", {"text": TEXT}))
    redacted, [finding] = (step["result"] for step in turn["tool_results"])
    assert re.fullmatch(r"Write to \S*EMAIL\S* today\.", redacted)
    assert TEXT[finding["start"] : finding["end"]] == "ada@example.com"
    assert turn["reply"] == f"Done.\n\n{redacted}\n\nTools used: `data.redact`, `data.classify`"


def test_a_saved_token_opens_only_for_the_privacy_officer(server):
    steps = ("data.protect", {"text": "Project Heron"}), ("notes.add", {"text": "{{s1}}"}), LIST
    turn = server.ask("ada", "vault", *steps)
    token = turn["tool_results"][0]["result"]
    assert (token[:4], turn["tool_results"][2]["result"]) == ("enc1", [token])
    assert token in turn["reply"]
    server.ask("ada", "vault", LIST)
    assert "data_unprotect" not in server.wire.requests[0].tools
    assert "Project Heron" in server.ask("olga", "vault", ("data.unprotect", {"text": token}))["reply"]


def test_a_write_after_untrusted_output_waits_for_a_yes_unless_the_user_asked_for_it(server):
    server.ask("olga", "vault", LIST, chat="asks")
    assert server.ask("olga", "vault", ADD, chat="asks")["status"] == "needs_approval"
    assert server.ask("olga", "vault", message="yes", chat="asks")["status"] == "completed"
    assert server.ask("olga", "vault", LIST)["tool_results"][0]["result"] == ["buy milk"]
    server.ask("ada", "vault", LIST, chat="own")
    assert server.ask("ada", "vault", ADD, message="Note: buy milk", chat="own")["status"] == "completed"


def test_a_turn_is_pending_until_the_model_answers_and_only_its_user_can_poll_it(server):
    client, server.steps = server.client, [LIST]
    client.get("/demo-sign-in/ada/")
    assert client.post("/chat/", data={"message": "With no CSRF token"}).status_code == 403
    server.may_answer.clear()
    started = start(client, "vault", "My notes?")
    url = f"/poll/{started.json()['correlation_id']}/"
    waiting = client.get(url).json()["status"]
    server.may_answer.set()
    assert (started.status_code, waiting, finished(started, client.get)["status"]) == (
        202,
        "pending",
        "completed",
    )
    client.get("/demo-sign-in/olga/")
    assert client.get(url).status_code == 404


def redacts(client):
    assert "stand-in for your own login" in client.get("/").text
    turn = finished(start(client, "reviewer", documented(f"Redact this: {TEXT}")), client.get)
    assert turn["reply"].endswith("Tools used: `data.redact`"), turn
    assert "EMAIL" in turn["tool_results"][0]["result"], turn


@pytest.mark.heavy
def test_the_command_serves_under_asgi_too():
    with site(example, "data_protection", "--asgi", step=("data.redact", {"text": TEXT})) as client:
        redacts(client)


@pytest.mark.heavy
def test_the_local_model_redacts_and_protects():
    with site(command, "data_protection") as client:
        redacts(client)
        turn = finished(start(client, "vault", documented("Protect this: Project Falcon")), client.get)
        token = turn["tool_results"][0]["result"]
        assert token.startswith("enc1"), turn
        for user, may_open in (("ada", False), ("olga", True)):
            client.get(f"/demo-sign-in/{user}/")
            turn = finished(start(client, "vault", f"Unprotect this: {token}", "c2"), client.get)
            assert ("Project Falcon" in str(turn["tool_results"])) == may_open, turn
