import http.client
from urllib.parse import urlsplit

import pytest
from azure.storage.blob import ContainerClient

from stager.simulator import Simulator


@pytest.fixture
def sim():
    with Simulator() as simulator:
        yield simulator


@pytest.fixture
def sdk(sim):
    """Microsoft's client, with sizes so small that a few kilobytes travel in blocks and ranges."""
    sizes = ("max_single_put_size", "max_block_size", "max_single_get_size", "max_chunk_get_size")
    with ContainerClient.from_connection_string(
        sim.connection_string, sim.container, retry_total=0, **dict.fromkeys(sizes, 1024)
    ) as client:
        yield client


@pytest.fixture
def fetch():
    """Send one request on a new connection, and give the reply with its body unread."""
    opened = []

    def fetch(url, headers=None, method="GET", body=None, timeout=30):
        parts = urlsplit(url)
        connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
        opened.append(connection)
        connection.request(method, f"{parts.path}?{parts.query}", body, headers or {})
        opened.append(connection.getresponse())
        return opened[-1]

    yield fetch
    for item in opened:
        item.close()
