import base64
import contextlib
import select
import socket
import socketserver
import threading

import pytest

from tests.harness import tree

FILES = {"a b": b"a", "large": bytes(9 << 20)}


class Tunnel(socketserver.StreamRequestHandler):
    """Answers CONNECT, and always joins the client to the simulator."""

    def handle(self):
        self.server.seen.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        near = self.connection
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as far:
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(1 << 18)):
                        return
                    (far if source is near else near).sendall(data)


@pytest.fixture
def sim(simulate, tls):
    sim = simulate(tls=(tls.cert, tls.key))
    sim.put_all(FILES)
    return sim


@pytest.fixture
def proxy(sim):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.seen, server.target, server.daemon_threads = [], ("127.0.0.1", sim.port), True
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "ALL_PROXY"])
def test_everything_goes_through_the_proxy(stager, sim, proxy, tls, tmp_path, variable):
    env = tls.env | {variable: f"http://me:p%40ss@{proxy.address}"}
    stager("download", sim.url(), tmp_path, "--processes", 2, env=env)
    assert tree(tmp_path) == FILES
    assert len(proxy.seen) >= sim.stats.connections > 0
    for request in proxy.seen:
        assert request.startswith(f"CONNECT 127.0.0.1:{sim.port} ")
        assert base64.b64encode(b"me:p@ss").decode() in request


def test_no_proxy_exempts_a_host(stager, sim, proxy, tls, tmp_path):
    env = tls.env | {"https_proxy": proxy.address, "NO_PROXY": ".example.test, 127.0.0.1"}
    stager("download", sim.url(), tmp_path, env=env)
    assert tree(tmp_path) == FILES
    assert proxy.seen == []


def test_an_emulator_is_reached_directly(stager, simulate, proxy, tmp_path):
    plain = simulate()
    plain.put("a", b"a")
    stager("download", plain.url(), tmp_path, env={"HTTP_PROXY": proxy.address})
    assert proxy.seen == []


@pytest.mark.parametrize("proxied", [False, True])
def test_an_untrusted_certificate_ends_the_run(stager, sim, proxy, tmp_path, proxied):
    env = {"HTTPS_PROXY": proxy.address if proxied else None}
    result = stager("download", sim.url(), tmp_path, "--files", "-", input="large", env=env, code=5)
    assert "SSL_CERT_FILE" in result.stderr
    assert sim.stats.requests == 0


def test_a_socks_proxy_is_refused_by_name(stager, sim, proxy, tmp_path):
    env = {"HTTPS_PROXY": f"socks5://me:SECRET@{proxy.address}"}
    message = stager("download", sim.url(), tmp_path, env=env, code=2).stderr
    assert "socks5 proxy" in message
    assert "SECRET" not in message
