"""`stager doctor` names the step that fails, and its fix."""

import resource
import socket

import pytest

import stager as library
from tests.harness import free_port
from tests.node.data import BLOBS

STEPS = ["DNS", "TLS", "clock", "credential", "list", "read", "FUSE", "cache disk", "open files"]


@pytest.fixture
def photos(sim):
    sim.put_all(BLOBS)
    return sim


@pytest.fixture
def doctor(monkeypatch):
    """Gives the exit code, and each check that is not well. It spares the trial mount."""

    async def no_mount():
        return ""

    def run(*source, **options):
        report = library.doctor(*source, **options)
        found = {c.name: c.detail for c in report.checks if c.state in ("failed", "warning")}
        return report.exit_code, found

    monkeypatch.setattr("stager.diagnostics.doctor._try_mount", no_mount)
    monkeypatch.setattr("stager.diagnostics.doctor._LITTLE_ROOM", 0)
    return run


@pytest.mark.root
def test_all_is_well(stager, photos):
    result = stager("doctor", photos.url(), "--json")
    states = {check["name"]: check["state"] for check in result.json["checks"]}
    assert [states[step] for step in STEPS[:7]] == ["ok"] * 7
    assert set(STEPS) < states.keys()
    assert "127.0.0.1, a private address" in result.stdout
    assert "sig=" not in result.stdout + result.stderr


def test_the_command_prints_the_fix_and_exits_with_the_usual_code(stager, photos):
    lines = stager("doctor", photos.url(permissions="r"), code=3).stdout.splitlines()
    (failed,) = (line for line in lines if line.startswith("failed"))
    assert "list permission (sp=l)" in failed


@pytest.mark.parametrize(
    ("settings", "url", "code", "step", "words"),
    [
        ({}, {"lifetime": -60}, 3, "credential", "expired"),
        ({}, {"sas": False}, 3, "credential", "not public"),
        ({}, {"permissions": "l"}, 3, "read", "sp=r"),
        ({}, {"prefix": "absent"}, 2, "list", "nothing lies under"),
        ({}, {"container": "absent"}, 2, "credential", "container does not exist"),
        ({"firewall": True}, {}, 3, "credential", "firewall"),
        ({"clock_offset": 3600}, {}, 0, "clock", "60 minutes behind"),
    ],
)
def test_trouble_with_storage(doctor, photos, settings, url, code, step, words):
    photos.configure(**settings)
    exit_code, found = doctor(photos.url(**url))
    assert (exit_code, list(found)) == (code, [step])
    assert words in found[step]


def test_a_list_needs_no_listing(doctor, photos):
    code, found = doctor(photos.url(permissions="r"), files=["a"])
    assert (code, list(found)) == (0, ["list"])


def test_a_single_file_is_tried_itself_since_its_sas_may_allow_no_other(doctor, photos):
    photos.put("one.jpg", b"x")
    photos.fail(name=".stager-doctor", status=403, code="AuthenticationFailed")
    assert doctor(photos.url("one.jpg", permissions="r")) == (0, {})
    photos.put("frozen.jpg", b"x", tier="Archive")
    assert "archive tier" in doctor(photos.url("frozen.jpg"))[1]["read"]


@pytest.mark.parametrize("user", ["SECRET", "me:a@SECRET", "me@example.com:SECRET"])
def test_a_proxys_password_is_not_shown(doctor, monkeypatch, user):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("https_proxy", f"http://{user}@{address}")
    monkeypatch.setenv("no_proxy", "")
    said = str(library.doctor(f"https://{address}/account/data"))
    assert f"The proxy {address} " in said
    assert "SECRET" not in said


def test_trouble_on_the_way(doctor, simulate, tls):
    code, found = doctor(f"http://127.0.0.1:{free_port()}/account/data")
    assert (code, "Cannot connect" in found["TLS"]) == (5, True)
    code, found = doctor(simulate(tls=(tls.cert, tls.key)).url())
    assert (code, "SSL_CERT_FILE" in found["TLS"]) == (5, True)


@pytest.mark.parametrize(
    ("addresses", "words"),
    [({}, "DNS has no address"), ({"blob": "20.60.0.1", "dfs": "10.0.0.4"}, "endpoint for blob")],
)
def test_dns(doctor, monkeypatch, addresses, words):
    def look_up(host, *_, **__):
        if not addresses:
            raise socket.gaierror
        return [(0, 0, 0, "", (addresses[host.split(".")[1]], 0))]

    async def no_connection(*_):
        raise library.UnavailableError("not tried")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("stager.diagnostics.doctor._connect", no_connection)
    assert words in doctor("abfss://data@account.dfs.core.windows.net/")[1]["DNS"]


def test_without_a_source_it_checks_the_machine_and_its_identity(
    doctor, sim, monkeypatch, tmp_path
):
    assert doctor() == (0, {})
    (tmp_path / "file").touch()
    code, found = doctor(cache_dir=tmp_path / "file/cache")
    assert (code, "--cache-dir" in found["cache disk"]) == (4, True)
    for variable in (sim.identity_env("imds") | {"PATH": ""}).items():
        monkeypatch.setenv(*variable)
    assert doctor() == (0, {})
    sim.fail(on="token", status=400)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    code, found = doctor()
    assert (code, list(found)) == (3, ["credential", "open files"])
