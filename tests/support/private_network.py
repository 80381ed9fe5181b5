"""A company's network on loopback: its own certificate authority, and a proxy that asks for a password."""

import base64
import os
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

LOGIN = "ada:open-sesame"


def certificates(folder):
    """The files of a new authority, and of its certificate for 127.0.0.1 with the key."""
    root_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())

    def issue(name, public, *extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            x509.Name.from_rfc4514_string("CN=root"),
            x509.Name.from_rfc4514_string(f"CN={name}"),
            public,
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + timedelta(days=1),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(root_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
    root = issue("root", root_key.public_key(), x509.BasicConstraints(True, None), signs_certificates)
    own = issue(
        "server", key.public_key(), x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    )
    (folder / "root.pem").write_bytes(root)
    (folder / "server.pem").write_bytes(
        own + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return folder / "root.pem", folder / "server.pem"


def server_tls(certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    return tls


def forget_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def name_hosts(monkeypatch):
    """Resolve `shop.test` to two addresses on loopback, and `gone.test` to none."""
    real = socket.getaddrinfo

    def look_up(host, port, *args, **keywords):
        if host in ("shop.test", b"shop.test"):
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (f"127.0.0.{n}", port)) for n in (2, 1)]
        if host in ("gone.test", b"gone.test"):
            raise socket.gaierror("no such name")
        return real(host, port, *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


class Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        allowed = self.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        self.server.seen.append(f"https://{self.path}")
        self.send_response(200 if allowed else 407)
        self.end_headers()
        if not allowed:
            return
        with (
            socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far,
            suppress(OSError),
        ):
            other = {far: self.connection, self.connection: far}
            while True:
                for end in select.select(list(other), [], [])[0]:
                    if not (data := end.recv(65536)):
                        return
                    other[end].sendall(data)

    def log_message(self, *_):
        pass


@contextmanager
def proxy():
    """`seen` lists where each tunnel was to lead. All of them lead to loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as server:
        server.seen, server.url = [], f"http://{LOGIN}@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
