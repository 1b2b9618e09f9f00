"""Microsoft's Blob emulator, filled through Microsoft's SDK."""

import contextlib
import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from azure.storage.blob import ContainerClient, generate_container_sas

from tests.harness import ROOT, wait_until

EXECUTABLE = ROOT / ".tools/azurite/node_modules/.bin/azurite-blob"
# The emulator's built-in account. Its key is published, and the same everywhere.
ACCOUNT = "devstoreaccount1"
KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


@dataclass(frozen=True)
class Azurite:
    url: str
    """The account's endpoint: http://127.0.0.1:PORT/devstoreaccount1."""
    account: str = ACCOUNT
    key: str = KEY

    @property
    def connection_string(self):
        return (
            f"DefaultEndpointsProtocol={self.url.partition(':')[0]};AccountName={self.account};"
            f"AccountKey={self.key};BlobEndpoint={self.url}"
        )


@contextlib.contextmanager
def running_azurite(folder, *flags):
    assert EXECUTABLE.exists(), "Azurite is not installed; `make test` installs it"
    argv = [EXECUTABLE, "--blobHost", "127.0.0.1", "--blobPort", "0", "--silent", *flags]
    argv += ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
    log = folder / "azurite.log"
    with log.open("wb") as out:
        server = subprocess.Popen(
            argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=out
        )

    def address():
        assert server.poll() is None, f"Azurite did not start:\n{log.read_text()}"
        return re.search(r"listens on (\S+)\n", log.read_text())

    try:
        yield Azurite(f"{wait_until(address, timeout=120)[1]}/{ACCOUNT}")
    finally:
        server.kill()
        server.wait()


class Container:
    """A new, empty container. `url` carries no credential."""

    def __init__(self, azurite, **client_options):
        self.name = f"c{uuid.uuid4().hex[:16]}"
        self.account = azurite.account
        self.key = azurite.key
        self.connection_string = azurite.connection_string
        self.url = f"{azurite.url}/{self.name}"
        self.client = ContainerClient.from_connection_string(
            self.connection_string, self.name, **client_options
        )
        self.client.create_container()

    def upload(self, blobs, **options):
        """Store {name: bytes}, overwriting, and return it. Options go to the SDK's upload_blob."""

        def upload_one(name):
            self.client.upload_blob(name, blobs[name], **{"overwrite": True} | options)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(upload_one, blobs))
        return blobs

    def sas(self, permission="rl", **options):
        """A SAS token, without the `?`. Options go to the SDK's generate_container_sas."""
        options.setdefault("expiry", datetime.now(UTC) + timedelta(hours=1))
        return generate_container_sas(
            self.account, self.name, account_key=self.key, permission=permission, **options
        )

    def sas_url(self, permission="rl", *, prefix="", **options):
        return f"{self.url}{'/' if prefix else ''}{prefix}?{self.sas(permission, **options)}"

    def close(self):
        with self.client:
            if self.client.exists():
                self.client.delete_container()
