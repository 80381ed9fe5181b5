import asyncio
import re
import threading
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

from tests.support.example_commands import example
from tests.support.servers import free_port, wait_for_port
from tests.support.turns import codes, scripted
from toolaware import ToolAwarePipeline
from toolaware.guards import PermissionGate

ADD, LIST = ("notes.add", {"text": "buy milk"}), ("notes.list", {})
CSRF = "a" * 32
handlers = pytest.mark.parametrize("handler", ["wsgi", "asgi"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DJANGO_SETTINGS_MODULE", "examples.django_chat.settings")
        patch.setenv("CHAT_DB", str(tmp_path_factory.mktemp("django") / "chat.db"))
        patch.setenv("TOOL_AWARE_MODEL", "openai:never-called")
        django.setup(set_prefix=False)
        from django.contrib.auth.models import User

        from examples.django_chat import atomic, tools, views
    call_command("migrate", run_syncdb=True, verbosity=0)
    yield SimpleNamespace(users=User.objects, tools=tools, views=views, atomic=atomic)
    connection.close()


@pytest.fixture
def ada(site):
    user = site.users.create(username=uuid.uuid4().hex)
    user.grant_set.create(tools="notes.*")
    return user


@pytest.fixture
def script(site, monkeypatch):
    """Gives the site's pipeline a scripted model that plans these steps."""

    def use(*steps):
        gate = PermissionGate(grants=site.tools.grants)
        tools, cleanup = site.views.pipeline.registry, site.views.close_old_connections
        app = ToolAwarePipeline(llm=scripted(*steps), tools=tools, permissions=gate, thread_cleanup=cleanup)
        monkeypatch.setattr(site.views, "pipeline", app)
        monkeypatch.setattr(site.atomic, "pipeline", app)
        return app

    return use


def post(handler, path, user):
    browser = Client()
    if user:
        browser.force_login(user)
    cookie = f"sessionid={browser.session.session_key}; csrftoken={CSRF}"
    options = {"base_url": "http://localhost", "headers": {"Cookie": cookie, "X-CSRFToken": CSRF}}
    if handler == "wsgi":
        with httpx2.Client(transport=httpx2.WSGITransport(get_wsgi_application()), **options) as client:
            return client.post(path, data={"message": "Please"})

    async def send():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(get_asgi_application()), **options
        ) as client:
            return await client.post(path, data={"message": "Please"})

    return asyncio.run(send())


def notes(user):
    return [note.text for note in user.note_set.all()]


@handlers
@pytest.mark.parametrize("path", ["/chat/", "/atomic-chat/"])
def test_tools_and_grants_use_the_orm_and_leave_no_connection_open(site, ada, script, handler, path):
    site.users.create(username=uuid.uuid4().hex).note_set.create(text="somebody else's")
    script(ADD, LIST)
    in_workers = []

    def opened(connection, **_):
        if threading.current_thread().name == "toolaware-worker":
            in_workers.append(connection)

    connection_created.connect(opened)
    turn = post(handler, path, ada).json()
    connection_created.disconnect(opened)
    assert (turn["status"], turn["tool_results"][1]["result"]) == ("completed", ["buy milk"])
    assert notes(ada) == ["buy milk"]
    assert [each.connection for each in in_workers] == [None] * (3 if path == "/chat/" else 0)


@handlers
@pytest.mark.parametrize("path", ["/chat/", "/atomic-chat/"])
def test_a_user_needs_a_session_and_a_grant(ada, script, handler, path):
    script(ADD)
    assert post(handler, path, None).status_code == 302
    ada.grant_set.update(tools="notes.list")
    assert post(handler, path, ada).json()["status"] == "degraded"
    assert notes(ada) == []


@handlers
def test_only_the_atomic_view_undoes_a_write_when_a_later_step_fails(ada, script, handler):
    script(ADD, ("notes.missing", {}))
    assert "Nothing was changed" in post(handler, "/atomic-chat/", ada).json()["reply"]
    assert notes(ada) == []
    assert post(handler, "/chat/", ada).json()["status"] == "degraded"
    assert notes(ada) == ["buy milk"]


def test_inline_tools_and_grants_see_uncommitted_rows_and_roll_back(ada, script):
    ada.grant_set.all().delete()
    with transaction.atomic():
        ada.grant_set.create(tools="notes.*")
        ada.note_set.create(text="uncommitted")
        turn = script(ADD, LIST).run_sync("Please", user=ada.pk, inline_tools=True)
        assert turn.trace.steps[1].result == notes(ada) == ["uncommitted", "buy milk"]
        transaction.set_rollback(True)
    assert notes(ada) == []


def test_a_tool_that_is_not_inline_is_outside_the_transaction(ada, script):
    with transaction.atomic():
        ada.note_set.create(text="uncommitted")
        assert script(LIST).run_sync("Please", user=ada.pk).trace.steps[0].result == []


def test_a_tools_database_error_leaves_the_transaction_usable(ada, script):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("CREATE UNIQUE INDEX once ON django_chat_note (owner_id, text)")
        ada.note_set.create(text="buy milk")
        assert codes(script(ADD).run_sync("Please", user=ada.pk, inline_tools=True)) == ["tool_error"]
        assert notes(ada) == ["buy milk"]
        transaction.set_rollback(True)


@pytest.mark.parametrize("server", [[], ["--asgi"]], ids=["wsgi", "asgi"])
def test_the_command_serves_the_request_that_it_prints(tmp_path, server):
    port = free_port()
    with example(
        "django_chat", f"--port={port}", *server, step=ADD, CHAT_DB=str(tmp_path / "chat.db")
    ) as process:
        printed = re.match(
            r"curl (\S+) -b '(.*)' -H 'X-CSRFToken: (.*)' -d 'message=(.*)'", process.stdout.readline()
        )
        url, cookie, csrf, message = printed.groups()
        wait_for_port(port, process)
        with httpx2.Client(headers={"Cookie": cookie, "X-CSRFToken": csrf}, timeout=60) as client:
            for each in (url, url.replace("chat", "atomic-chat")):
                turn = client.post(each, data={"message": message}).json()
                assert (turn["status"], turn["tool_results"][0]["result"]) == (
                    "completed",
                    "The note is saved.",
                )
