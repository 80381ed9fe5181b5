"""Serve the example on loopback, and print a request that is signed in as a demonstration user.

python -m examples.django_chat [--asgi] [--port 8000]
"""

import argparse
import os
import secrets

import django
from django.core.management import call_command

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--asgi", action="store_true", help="serve with uvicorn, not Django's WSGI server")
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()

os.environ["DJANGO_SETTINGS_MODULE"] = "examples.django_chat.settings"
django.setup()
call_command("migrate", run_syncdb=True, verbosity=0)


def sign_in() -> str:
    from django.contrib.auth.models import User
    from django.test import Client

    user, _ = User.objects.get_or_create(username="ada")
    user.grant_set.get_or_create(tools="notes.*")
    browser = Client()
    browser.force_login(user)
    return browser.session.session_key


csrf = secrets.token_hex(16)
print(
    f"curl http://127.0.0.1:{options.port}/chat/ -b 'sessionid={sign_in()}; csrftoken={csrf}' "
    f"-H 'X-CSRFToken: {csrf}' -d 'message=Add a note: buy milk'",
    flush=True,
)
if options.asgi:
    import uvicorn
    from django.core.asgi import get_asgi_application

    uvicorn.run(get_asgi_application(), port=options.port, lifespan="off")
else:
    call_command("runserver", f"127.0.0.1:{options.port}", use_reloader=False)
