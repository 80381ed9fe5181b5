"""A throw-away PgBouncer in transaction mode, in front of a throw-away PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import free_port, wait_for_port


class PgBouncer:
    """All clients of a database share `connections` to the server, so one leaves its state to the next."""

    def __init__(self, postgres, connections=2):
        self._postgres, self._connections = postgres, connections

    def __enter__(self):
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        assert program, "pgbouncer is not on PATH. Install Debian's pgbouncer."
        self._port, self._home = free_port(), Path(tempfile.mkdtemp(prefix="toolaware-pgbouncer-"))
        self._home.chmod(0o755)
        (self._home / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self._port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {self._connections}\n"
            "server_idle_timeout = 5\n"
        )
        # It refuses to run as root.
        account = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        self._process = subprocess.Popen([program, "--quiet", self._home / "pgbouncer.ini"], **account)
        wait_for_port(self._port, self._process)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._home)

    def new_database(self):
        """The URL of a new, empty database, by way of the pooler."""
        return self._postgres.new_database().replace(f":{self._postgres.port}/", f":{self._port}/")
