"""Serve the data-protection assistant on loopback. Its database lasts as long as the process."""

import argparse
import os
import tempfile

import django
from django.core.management import call_command

parser = argparse.ArgumentParser(prog="python -m examples.data_protection", description=__doc__)
parser.add_argument("--asgi", action="store_true", help="serve with uvicorn, not Django's WSGI server")
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    os.environ["CHAT_DB"] = os.path.join(folder, "chat.db")
    os.environ["DJANGO_SETTINGS_MODULE"] = "examples.data_protection.settings"
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)
    print(f"Open http://127.0.0.1:{options.port}/", flush=True)
    if options.asgi:
        import uvicorn
        from django.core.asgi import get_asgi_application

        uvicorn.run(get_asgi_application(), port=options.port, lifespan="off")
    else:
        call_command("runserver", f"127.0.0.1:{options.port}", use_reloader=False)
