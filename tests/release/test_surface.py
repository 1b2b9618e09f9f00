"""Every released command, flag, name and keyword is still there. New ones may join them."""

import importlib
import json
import signal
from pathlib import Path

import pytest

import stager as library
from tests.harness import tree, wait_until
from tests.release import surface
from tests.release.surface import REQUIRED, UNSTATED

RELEASE = Path(__file__).with_name("release-1")
COMMANDS = json.loads((RELEASE / "commands.json").read_text())
LIBRARY = json.loads((RELEASE / "library.json").read_text())
# The changelog has the upgrade step for `publish(folder=...)`.
for call in (LIBRARY[module]["publish"]["call"] for module in ("stager", "stager.aio")):
    call["positional"][0], call["defaults"]["source"] = "source", call["defaults"].pop("folder")
# Their defaults show in behaviour, below and in the golden samples, so help need not state them.
SEEN_IN_BEHAVIOUR = {"--checksum", "--no-checksum", "--seed"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_what_it_took(stager, command):
    released, today = COMMANDS[command], surface.parse_help(surface.help_of(stager, command))
    assert set(released["commands"]) <= set(today["commands"])
    assert len(today["arguments"]) >= len(released["arguments"])
    assert today["arguments"].count(REQUIRED) <= released["arguments"].count(REQUIRED)
    assert released["flags"].keys() <= today["flags"].keys()
    for flag, was in released["flags"].items():
        assert today["flags"][flag]["value"] == was["value"], flag
        if was["default"] and flag not in SEEN_IN_BEHAVIOUR:
            assert today["flags"][flag]["default"] == was["default"], flag


def broken_calls(released, today):
    """How a call that worked could fail, or mean something else."""
    for place, name in enumerate(released["positional"]):
        if today["positional"][place : place + 1] != [name]:
            yield f"{name} is no longer argument {place + 1}"
    for name, default in released["defaults"].items():
        if name not in today["defaults"]:
            yield f"{name} is gone"
        elif default in (REQUIRED, UNSTATED):
            continue
        elif today["defaults"][name] not in (default, UNSTATED):
            yield f"{name} defaults to {today['defaults'][name]}, not {default}"
    for name, default in today["defaults"].items():
        if default == REQUIRED and released["defaults"].get(name) != REQUIRED:
            yield f"{name} has become required"
    for stars in set(released["open"]) - set(today["open"]):
        yield f"{stars}arguments are gone"


def breaks(released, today):
    for fact in ("async", "exit_code"):
        if released.get(fact) != today.get(fact):
            yield f"{fact} has changed"
    for base in set(released.get("bases", [])) - set(today.get("bases", [])):
        yield f"it is no longer a {base}"
    if "call" in released:
        yield from broken_calls(released["call"], today["call"])
    for name, call in released.get("members", {}).items():
        if name not in today["members"]:
            yield f"{name} is gone"
        elif call:
            yield from (f"{name}: {how}" for how in broken_calls(call, today["members"][name]))


@pytest.mark.parametrize("module_name", LIBRARY)
def test_a_module_offers_what_it_offered(module_name):
    module = importlib.import_module(module_name)
    assert LIBRARY[module_name].keys() <= set(getattr(module, "__all__", dir(module)))
    assert not [
        f"{name}: {how}"
        for name, released in LIBRARY[module_name].items()
        for how in breaks(
            released, surface.describe(getattr(module, name), released.get("members", ()))
        )
    ]


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda source, dest=None, extra=0, *, prune=False, new=1: 0, None),
        (lambda dest=None, source=None, *, prune=False: 0, "source is no longer argument 1"),
        (lambda source, dest=None: 0, "prune is gone"),
        (lambda source, dest=None, **options: 0, "prune is gone"),
        (lambda source, dest=None, *, prune=True: 0, "prune defaults to True, not False"),
        (lambda source, dest=None, *, prune=False, new: 0, "new has become required"),
    ],
)
def test_the_guard_tells_a_break_from_an_addition(changed, complaint):
    released = surface.parameters(lambda source, dest=None, *, prune=False: 0)
    assert next(broken_calls(released, surface.parameters(changed)), None) == complaint


def test_by_default_checksums_are_compared_and_nothing_is_pruned(stager, sim, tmp_path):
    sim.put_all({"old": b"1", "new": b"2"})
    sim.put("bad", b"3", md5="wrong")
    for dest in ("command", "library"):
        library.download(sim.url(), tmp_path / dest, files=["old"], progress=False)
    stager("download", sim.url(), tmp_path / "command", "--exclude", "old", code=1)
    report = library.download(sim.url(), tmp_path / "library", exclude="old")
    assert [(failure.path, failure.cause) for failure in report.failures] == [("bad", "checksum")]
    assert tree(tmp_path / "command") == tree(tmp_path / "library") == {"new": b"2", "old": b"1"}


def test_a_signal_gives_128_and_its_number(stager, sim, tmp_path):
    sim.put("slow", b"1")
    sim.fail(delay=60)
    running = stager.start("download", sim.url(), tmp_path)
    wait_until(lambda: sim.stats.get)
    running.terminate()
    running.finish(code=128 + signal.SIGTERM)
