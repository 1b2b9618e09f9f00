"""Which node this is, and of how many, from what its launcher left in the environment.

RANK, WORLD_SIZE and OMPI_COMM_WORLD_NODE_RANK never give either: they count processes.
"""

import contextlib
import os
import re
import resource
import time
from collections.abc import Mapping
from typing import NamedTuple

from stager.errors import UsageError
from stager.linux import process_age
from stager.selection.shards import Shard

MASTER_PORT = 29500  # torch.distributed's usual one
JOB_VARIABLE = "STAGER_JOB_ID"  # changes whenever nodes may have been numbered anew
_ADVICE = "Pass --shard K/N, or set STAGER_SHARD=K/N: K is this node's index, from 0, of N nodes."
_REPLICATE_ADVICE = (
    "It needs a launcher such as torchrun, or else NODE_RANK (this node's index, from 0), "
    "STAGER_NODE_COUNT and MASTER_ADDR (the address of node 0)."
)
_PORT_STEP = 118  # jobs that share a host usually take ports that are 1, 10 or 100 apart
_JOB_NAMES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


class _Launcher(NamedTuple):
    name: str
    rank: str  # the variable with this node's index
    counts: tuple[str, ...]  # those with the number of nodes, of which the first that is set counts


_TORCHRUN = _Launcher("torchrun", "GROUP_RANK", ("GROUP_WORLD_SIZE",))
_SLURM = _Launcher("Slurm", "SLURM_NODEID", ("SLURM_STEP_NUM_NODES",))
_SCHEDULERS = (
    _SLURM,
    _Launcher("AzureML", "NODE_RANK", ("STAGER_NODE_COUNT", "AZUREML_NODE_COUNT")),
    _Launcher("Kubernetes", "JOB_COMPLETION_INDEX", ("STAGER_NODE_COUNT",)),
)
# No launcher sets these together with the index, so one may be left over from another job.
_STATED_COUNTS = ("STAGER_NODE_COUNT", "AZUREML_NODE_COUNT", "NNODES", "PET_NNODES")
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
_LAUNCH_NAMES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "AZUREML_RUN_ID",
    "PMIX_NAMESPACE",
)


_command_began_at: float | None = None


class Rendezvous(NamedTuple):
    """Where the nodes of a job meet: a key-value store of torch.distributed."""

    node: int
    nodes: int
    host: str
    port: int
    is_served: bool  # by torchrun; if not, node 0 serves it
    job: str  # keeps two jobs apart if they meet at the same store


def detect_shard(environ: Mapping[str, str]) -> Shard:
    """The shard that `--shard auto` means here. It never guesses."""
    try:
        return _node_of(environ)
    except _UnknownNode as reason:
        raise UsageError(f"--shard auto {reason} {_ADVICE}") from None


def detect_rendezvous(environ: Mapping[str, str]) -> Rendezvous | None:
    """What `--replicate` needs of the launcher, or None in a job of one node."""
    try:
        node, nodes = _node_of(environ)
    except _UnknownNode as reason:
        raise UsageError(f"--replicate {reason} {_REPLICATE_ADVICE}") from None
    if nodes == 1:
        return None
    host = environ.get("MASTER_ADDR") or _first_host(environ.get("SLURM_STEP_NODELIST", ""))
    if not host:
        raise UsageError(f"--replicate found no MASTER_ADDR. {_REPLICATE_ADVICE}")
    port = _port(environ, "MASTER_PORT") or MASTER_PORT
    is_served = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not is_served:
        # The job's own group may be made at any time, and must find its port free.
        beside = port + _PORT_STEP if port + _PORT_STEP < 1 << 16 else port - _PORT_STEP
        port = _port(environ, "STAGER_REPLICATE_PORT") or beside
    job = ":".join(environ.get(name, "") for name in _JOB_NAMES)
    return Rendezvous(node, nodes, host, port, is_served, job)


def _port(environ: Mapping[str, str], name: str) -> int | None:
    if not (text := environ.get(name, "").strip()):
        return None
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 1 << 16:
        raise UsageError(f"--replicate cannot use {name}={text[:40]!r}. Give a port, 1 to 65535.")
    return int(text)


def _first_host(hosts: str) -> str:
    """Of a Slurm list such as `gpu[03-06,09],big1`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", hosts).partition(",")[0]


class _UnknownNode(Exception):
    """Its text continues a sentence that starts with the flag, such as "--shard auto"."""


def _node_of(environ: Mapping[str, str]) -> Shard:
    launched = None
    if given := environ.get("STAGER_SHARD"):
        place = Shard.parse(given)
        with contextlib.suppress(_UnknownNode):
            launched = _launched(environ)
    else:
        place = _launched(environ)
    if place.count == 1 or (launched and launched.count == 1):  # jobs of one node may split work
        return place
    if launched not in (None, place):
        raise _UnknownNode(
            f"cannot choose between STAGER_SHARD={place} and the launcher's {launched}. "
            "Unset STAGER_SHARD if it is left over."
        )
    processes = environ.get("WORLD_SIZE", "").strip()
    if re.fullmatch("[0-9]{1,9}", processes) and int(processes) < place.count:
        raise _UnknownNode(
            f"found {place.count} nodes, but WORLD_SIZE={processes} says there are fewer "
            "processes. Unset the variable that is left over."
        )
    return place


def own_shard(*, under_torchrun: bool = True) -> str | None:
    """This node's, where the environment tells, or the one that it had before torchrun started."""
    try:
        hidden = {} if under_torchrun else {_TORCHRUN.rank: "", "WORLD_SIZE": ""}
        return str(_node_of(os.environ | hidden))
    except (_UnknownNode, UsageError):
        return None


def other_shard(held: str, *, is_automatic: bool, of_this_boot: bool) -> str | None:
    """This node's shard, if the one that a folder or mount holds will not do in its place."""
    own, count = own_shard(), held.partition("/")[2]
    if own is None or held in (own, own_shard(under_torchrun=False)):
        return None
    if own.endswith(f"/{count}"):
        # This machine may have staged it under the number that it had before torchrun started.
        return None if _is_renumbered(os.environ) and of_this_boot else own
    # Jobs of one node may split work, and so may ranks.
    is_own_split = not is_automatic and (own == "0/1" or count in map(os.environ.get, _RANK_COUNTS))
    return None if is_own_split or count in ("", "1") else own


def _is_renumbered(environ: Mapping[str, str]) -> bool:
    """torchrun runs inside the other launchers, and numbers the nodes anew."""
    return bool(environ.get(_TORCHRUN.rank))


def _launched(environ: Mapping[str, str]) -> Shard:
    if _is_renumbered(environ):
        return _read(_TORCHRUN, environ)
    present = [launcher for launcher in _SCHEDULERS if environ.get(launcher.rank)]
    if not present:
        raise _UnknownNode("found no sign of torchrun, Slurm, AzureML or a Kubernetes indexed Job.")
    counted = [launcher for launcher in present if any(map(environ.get, launcher.counts))]
    shards = {launcher.name: _read(launcher, environ) for launcher in counted or present}
    if len(set(shards.values())) > 1:
        claims = ", and ".join(f"{name} says {shard}" for name, shard in shards.items())
        raise _UnknownNode(f"cannot choose: {claims}.")
    return shards.popitem()[1]


def _read(launcher: _Launcher, environ: Mapping[str, str]) -> Shard:
    count = next(filter(environ.get, launcher.counts), None)
    if count is None and launcher is _SLURM:
        if environ.get("SLURM_JOB_NUM_NODES") == "1":
            return Shard(0, 1)
        # A batch script runs on the first node alone, and would stage one shard of many.
        raise _UnknownNode("is in a Slurm job but not in a step: start it with srun.")
    if count is None:
        raise _UnknownNode(
            f"found {launcher.rank}, but not how many nodes there are. Set {launcher.counts[0]}."
        )
    stated = {name: environ.get(name, "").strip() for name in _STATED_COUNTS}
    claims = {name: value.lstrip("0") for name, value in stated.items() if value.isdecimal()}
    if count in stated and len(set(claims.values())) > 1:
        told = " and ".join(f"{name}={value[:40]}" for name, value in claims.items())
        raise _UnknownNode(f"cannot choose between {told}. Unset the one that is wrong.")
    try:
        return Shard.parse(f"{environ[launcher.rank]}/{environ[count]}")
    except UsageError:
        raise _UnknownNode(
            f"cannot use {launcher.rank}={environ[launcher.rank][:40]!r} with "
            f"{count}={environ[count][:40]!r}."
        ) from None


def launch_of(environ: Mapping[str, str]) -> tuple[str | None, str]:
    """A name for the launch that this process is a rank of, if any, and its rank on the node."""
    rank = next(filter(None, map(environ.get, _LOCAL_RANKS)), None)
    # torchrun's run id is often "none", but each attempt has a new folder of one folder a rank.
    attempt = os.path.dirname(os.path.dirname(environ.get("TORCHELASTIC_ERROR_FILE", "")))
    names = [attempt, *(environ.get(name, "") for name in _LAUNCH_NAMES)]
    return (":".join(names), rank) if rank and any(names) else (None, "")


def note_command_start() -> None:
    """Make `asked_at` the start of this process, since ranks load Python at different speeds."""
    global _command_began_at
    # A process that has had children may be a shell that ran other commands, then became this one.
    if not any(resource.getrusage(resource.RUSAGE_CHILDREN)):
        with contextlib.suppress(OSError):
            _command_began_at = time.monotonic() - process_age("self")


def asked_at() -> float:
    """When this rank asked for its data, on the monotonic clock."""
    return _command_began_at or time.monotonic()
