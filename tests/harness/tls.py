"""A throwaway certificate authority, and a certificate from it for 127.0.0.1 and localhost."""

import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

_NEW_CERTIFICATE = "openssl req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 30"
_AUTHORITY = """
    -subj /CN=stager-test-authority -keyout ca.key -out ca.pem
    -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
    -addext subjectKeyIdentifier=hash
"""
_SERVER = """
    -subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key
    -addext subjectAltName=IP:127.0.0.1,DNS:localhost -addext extendedKeyUsage=serverAuth
    -addext authorityKeyIdentifier=keyid
"""


@dataclass(frozen=True)
class Tls:
    ca: Path
    cert: Path
    key: Path

    @property
    def env(self):
        """Variables that make a child process trust the authority."""
        return {"SSL_CERT_FILE": str(self.ca), "REQUESTS_CA_BUNDLE": str(self.ca)}

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert, self.key)
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.ca)


def issue_certificate(folder):
    for options in (_AUTHORITY, _SERVER):
        argv = f"{_NEW_CERTIFICATE} {options}".split()
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    return Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
