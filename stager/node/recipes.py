"""What runs a config's hook on each platform. The config's text stays text in all of them."""

import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass

from stager.errors import UsageError
from stager.formats import Result
from stager.launchers import MASTER_PORT, rendezvous_variables
from stager.node import kubernetes, systemd
from stager.node.config import Config, refuse_moving_shards
from stager.node.embedding import (
    as_toml,
    as_yaml,
    for_another_machine,
    refuse_secret_in_flag,
    requirement,
)
from stager.options import Options

_IMAGE = "stager:local"
_NAME = "stager"
_LABEL = r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?"  # with room for the suffixes that Kubernetes adds
_INSTALL = "pip install uv && UV_TOOL_BIN_DIR=/usr/local/bin uv tool install --python '>=3.11'"
_IMAGE_NOTE = """\
# The image must have stager. This installs it with a Python of its own, beside Python 3.10 too:
#   {install}
"""
_SBATCH = """\
#!/bin/sh
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
{gpus}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST_NODE="${{first_node:-$(hostname)}}"

# One step, so that the hook and the command number the nodes alike, and a mount outlasts the hook.
# The config, its lists and stager must be at these paths on every node.
exec srun --ntasks-per-node=1 --kill-on-bad-exit=1 sh -c '
{exports}
    command=$1; shift; "$@" && exec sh -c "$command"' stager \\
    {command} \\
    {hook}
"""


@dataclass(frozen=True)
class Recipe(Result):
    kind: str
    text: str

    def __str__(self) -> str:
        return self.text


def make_recipe(kind: str, config: Config, choices: Options) -> Recipe:
    if kind not in _KINDS:
        raise UsageError(f"There is no recipe {kind!r}. There are {', '.join(_KINDS)}.")
    render, takes = _KINDS[kind]
    for name, value in vars(choices).items():
        flag = "--" + name.replace("_", "-")
        if value is None:
            continue
        if name not in ("name", *takes):
            raise UsageError(f"The {kind} recipe takes no {flag}.")
        if name not in ("nodes", "gpus"):
            if not isinstance(value, str) or not value.strip():
                raise UsageError(f"{flag} takes text that is not empty.")
            refuse_secret_in_flag(flag, value)
    if not re.fullmatch(_LABEL, choices.name or _NAME):
        raise UsageError(
            "--name takes up to 52 lower-case letters, digits and hyphens, starting with a letter."
        )
    if "nodes" not in takes or (choices.nodes or 1) > 1:
        for table in config.datasets:
            refuse_moving_shards(config, table)
    return Recipe(kind, render(config, choices.replace(name=choices.name or _NAME)))


def _this_stager() -> list[str]:
    script = os.path.join(sysconfig.get_path("scripts"), "stager")
    return [script] if os.access(script, os.X_OK) else [sys.executable, "-P", "-m", "stager"]


def _check_all(config: Config, stager: list[str]) -> str:
    """The command of a recipe that was given none."""
    waits = ([*stager, "wait", table["dest"], "--timeout", "0"] for table in config.datasets)
    return " && ".join(map(shlex.join, waits))


def _package_url(package: str | None) -> str | None:
    if package and not re.fullmatch(r"(?:[a-z+]+://|/)\S+", package):
        raise UsageError(
            "--package takes the URL or the path on the node of a wheel or a git repository, "
            "such as git+https://HOST/stager.git."
        )
    return f"file://{package}" if package and package.startswith("/") else package


def _install(config: Config, package: str) -> str:
    wanted = f"{requirement(config)} @ {package}"
    return f"{_INSTALL} {shlex.quote(wanted)}"


def _image_note(config: Config) -> str:
    return _IMAGE_NOTE.format(install=_install(config, "git+REPOSITORY_URL"))


def _systemd(config: Config, choices: Options) -> str:
    return systemd.unit(config, _this_stager(), config.path, choices.name, choices.user)


def _cloud_init(config: Config, choices: Options) -> str:
    return systemd.cloud_init(config, _package_url(choices.package), choices.name, choices.user)


def _kubernetes(config: Config, choices: Options) -> str:
    kind, account = choices.workload or "job", choices.service_account
    if kind != "job" and choices.nodes is not None:
        raise UsageError("--nodes is for --workload job.")
    if kind == "daemonset" and (choices.command or choices.gpus):
        raise UsageError("A DaemonSet only stages, and takes no --command or --gpus.")
    if account and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", account):
        raise UsageError("--service-account takes lower-case letters, digits, hyphens and dots.")
    workload = kubernetes.Workload(
        kind=kind,
        name=choices.name,
        image=choices.image or _IMAGE,
        nodes=choices.nodes or 1,
        command=choices.command or _check_all(config, ["stager"]),
        gpus=choices.gpus,
        service_account=account,
    )
    return _image_note(config) + kubernetes.render(config, workload)


def _slurm(config: Config, choices: Options) -> str:
    stager, gpus = _this_stager(), choices.gpus
    variables = rendezvous_variables(
        address="$FIRST_NODE",
        rank="$SLURM_NODEID",
        nodes="$SLURM_STEP_NUM_NODES",
        gpus=gpus,
        port=f"${{MASTER_PORT:-{MASTER_PORT}}}",
    )
    return _SBATCH.format(
        name=choices.name,
        nodes=choices.nodes or 1,
        gpus=f"#SBATCH --gpus-per-node={gpus}\n" if gpus else "",
        exports="\n".join(f'    export {name}="{value}"' for name, value in variables.items()),
        command=shlex.quote(choices.command or _check_all(config, stager)),
        hook=shlex.join([*stager, "hook", config.path]),
    )


def _azureml(config: Config, choices: Options) -> str:
    nodes, package = choices.nodes or 1, _package_url(choices.package)
    command = choices.command or _check_all(config, ["stager"])
    if "${{" in command + (package or ""):
        raise UsageError("AzureML would read ${{ in the command as an input, and the job has none.")
    config, _ = for_another_machine(config, room=0)  # a job's command carries no files
    lines = shlex.join(filter(None, as_toml(config).split("\n")))
    steps = [f"printf '%s\\n' {lines} | stager hook /dev/stdin", f"sh -c {shlex.quote(command)}"]
    if package:
        install = shlex.quote(_install(config, package))
        steps.insert(0, f"flock /tmp/stager-install sh -c {install}")  # ranks take turns
    return ("" if package else _image_note(config)) + as_yaml(
        {
            "$schema": "https://azuremlschemas.azureedge.net/latest/commandJob.schema.json",
            "type": "command",
            "display_name": choices.name,
            "command": " && ".join(steps),
            "environment": {"image": choices.image or _IMAGE},
            "environment_variables": {"STAGER_NODE_COUNT": str(nodes)},
            "identity": {"type": "managed"},
            "resources": {"instance_count": nodes},
            "distribution": {"type": "pytorch", "process_count_per_instance": choices.gpus or 1},
        }
    )


_KINDS: dict[str, tuple[Callable[[Config, Options], str], tuple[str, ...]]] = {
    "systemd": (_systemd, ("user",)),
    "cloud-init": (_cloud_init, ("package", "user")),
    "kubernetes": (
        _kubernetes,
        ("command", "nodes", "gpus", "image", "workload", "service_account"),
    ),
    "slurm": (_slurm, ("command", "nodes", "gpus")),
    "azureml": (_azureml, ("command", "nodes", "gpus", "image", "package")),
}
