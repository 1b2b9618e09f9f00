import time
from http.client import IncompleteRead

import pytest

from stager.simulator import Fault, Request

DATA = bytes(range(100))


@pytest.fixture
def url(sim):
    sim.put("a.jpg", DATA)
    return sim.url("a.jpg")


def strikes(fault, names, start=0):
    """Put one request a second to a rule; an x marks each that it strikes."""
    blank = {"method": "GET", "kind": "get", "path": "", "query": {}, "headers": {}}
    requests = (Request(time=n, name=x, range=(start, None), **blank) for n, x in enumerate(names))
    return "".join("x" if fault.strikes(request) else "." for request in requests)


def test_rules_choose_their_requests():
    assert strikes(Fault("[ab]"), "abca") == "xx.x"
    assert strikes(Fault("a[1]"), ["a[1]"]) == "x"
    assert strikes(Fault(skip=1, times=2), "aaaa") == ".xx."
    assert strikes(Fault(times=1, per_name=True), "abab") == "xx.."
    assert strikes(Fault("a", seconds=2), "baaa") == ".xx."
    assert strikes(Fault(on="list"), "a") == "."
    assert strikes(Fault(offset=5), "a", start=5) + strikes(Fault(offset=5), "a") == "x."
    drawn = strikes(Fault(probability=0.3, seed=1), "a" * 1000)
    assert drawn == strikes(Fault(probability=0.3, seed=1), "a" * 1000)
    assert 250 < drawn.count("x") < 350


def test_status_then_recovery(sim, url, fetch):
    fault = sim.fail("*.jpg", status=500, code="OperationTimedOut", times=1)
    assert b"<Code>OperationTimedOut</Code>" in fetch(url).read()
    assert fetch(url).read() == DATA
    assert [request.status for request in sim.log] == [500, 200]
    assert fault.hits == sim.stats.faults == 1


def test_reset_comes_after_the_write_took_effect(sim, fetch):
    sim.fail(on="put", reset=True)
    with pytest.raises(ConnectionResetError):
        fetch(sim.url("b", permissions="w"), {"x-ms-blob-type": "BlockBlob"}, "PUT", b"kept")
    assert sim.content("b") == b"kept"


@pytest.mark.parametrize("chunked", [False, True])
def test_cut(sim, url, fetch, chunked):
    sim.fail(cut=True, at=30, chunked=chunked)
    with pytest.raises(IncompleteRead) as caught:
        fetch(url).read()
    assert caught.value.partial == DATA[:30]


def test_corrupt_changes_one_byte(sim, url, fetch):
    sim.fail(corrupt=True)
    assert fetch(url).read() == DATA[:50] + bytes([50 ^ 0xFF]) + DATA[51:]


def test_stall_holds_the_connection_open(sim, url, fetch):
    sim.fail(stall=True)
    reply = fetch(url)
    assert reply.read(50) == DATA[:50]
    time.sleep(0.1)
    assert (sim.stats.in_flight, sim.stats.bytes_sent) == (1, 50)
    sim.stop_listening()
    with pytest.raises((IncompleteRead, ConnectionResetError)):
        reply.read()


@pytest.mark.parametrize("rule", [{"trickle": 500}, {"delay": 0.2}])
def test_slow_replies_are_whole(sim, url, fetch, rule):
    sim.fail(**rule)
    began = time.monotonic()
    assert fetch(url).read() == DATA
    assert time.monotonic() - began > 0.18


@pytest.mark.parametrize(
    ("rule", "status", "header", "value", "body"),
    [
        ({"chunked": True}, 200, "Transfer-Encoding", "chunked", DATA),
        ({"close": True}, 200, "Connection", "close", DATA),
        ({"redirect": "/elsewhere"}, 307, "Location", "/elsewhere", b""),
        ({"body": b"<html>", "headers": {"ETag": "odd"}}, 200, "ETag", "odd", b"<html>"),
    ],
)
def test_unusual_replies(sim, url, fetch, rule, status, header, value, body):
    sim.fail(**rule)
    reply = fetch(url)
    assert (reply.status, reply.getheader(header), reply.read()) == (status, value, body)


def test_a_callback_replaces_a_blob_between_ranges(sim, url, fetch):
    sim.fail(offset=50, callback=lambda request: sim.put(request.name, b"new"))
    etag = fetch(url, {"Range": "bytes=0-49"}).getheader("ETag")
    assert fetch(url, {"Range": "bytes=50-", "If-Match": etag}).status == 412


def test_storage_goes_and_comes_back(sim, url, fetch):
    sim.stop_listening()
    with pytest.raises(ConnectionRefusedError):
        fetch(url)
    sim.listen()
    assert fetch(url).read() == DATA


def test_a_callback_can_take_storage_away(sim, url, fetch):
    sim.fail(callback=lambda request: sim.stop_listening(), delay=60)
    with pytest.raises(ConnectionError):
        fetch(url)
