"""What runs a config's hook on each platform. All quote the config's text, and never run it."""

import base64
import gzip
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stager.errors import UsageError
from stager.formats import Result
from stager.launchers import MASTER_PORT
from stager.node import kubernetes
from stager.node.config import STATUS_FILES, Config, refuse_moving_shards, written_folder
from stager.node.embedding import (
    CONFIG_ON_NODE,
    as_toml,
    as_yaml,
    for_another_machine,
    refuse_secret_in_flag,
    rendezvous_variables,
)
from stager.options import Options

_DEFAULTS = {"name": "stager", "image": "stager:local", "nodes": 1, "workload": "job"}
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
    command=$1; shift; "$@" && exec bash -c "$command"' stager \\
    {command} \\
    {hook}
"""
_ENVIRONMENT = "/etc/stager/environment"
_VENV = "/opt/stager"
_INSTALLER = "/opt/stager-installer"
_CUSTOM_DATA_BYTES = 65_535  # the most that a VM is given at its creation
_FIXED_TEXT_BYTES = 6000
_UNIT = """\
[Unit]
Description=Stage this node's datasets
# Without the default dependencies, the boot goes on while this runs. A unit that needs the data
# says Requires={name}.service and After={name}.service.
DefaultDependencies=no
Wants=network-online.target
After=basic.target network-online.target
Conflicts=shutdown.target
Before=shutdown.target
RequiresMountsFor={folders}

[Service]
Type=notify
User={user}
# For credentials, and for STAGER_SHARD=K/N where the config has shard = "auto".
EnvironmentFile=-{environment}
{prepare}ExecStart={command}
# The config's timeout and retry_for bound the hook.
TimeoutStartSec=infinity
{afterwards}

[Install]
WantedBy=multi-user.target
"""
_SUPERVISED = """\
# The hook stays, and mounts again what dies. If it cannot, it is itself started again.
Restart=on-failure
RestartSec=10
RestartPreventExitStatus=2
SuccessExitStatus=143"""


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
    if choices.name and not re.fullmatch(_LABEL, choices.name):
        raise UsageError(
            "--name takes up to 52 lower-case letters, digits and hyphens, starting with a letter."
        )
    if "nodes" not in takes or (choices.nodes or 1) > 1:
        for table in config.datasets:
            refuse_moving_shards(config, table)
    if kind == "kubernetes":
        kubernetes.refuse_unfit(config, choices)
    defaults = {name: value for name, value in _DEFAULTS.items() if vars(choices)[name] is None}
    return Recipe(
        kind, render(config, choices.replace(**defaults, package=_package_url(choices.package)))
    )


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


def _requirement(config: Config, package: str) -> str:
    """stager with the extras that a config needs, as pip takes it."""
    extras = "[torch]" if any(table.get("replicate") for table in config.datasets) else ""
    return f"stager{extras} @ {package}"


def _install(config: Config, package: str) -> str:
    return f"{_INSTALL} {shlex.quote(_requirement(config, package))}"


def _image_note(config: Config) -> str:
    return _IMAGE_NOTE.format(install=_install(config, "git+REPOSITORY_URL"))


def _unit_word(text: str) -> str:
    if not text.isprintable():
        raise UsageError(f"A systemd unit cannot hold the path {text!r}. Rename it.")
    text = text.replace("%", "%%")
    if re.fullmatch(r"[\w/.%-]+", text):
        return text
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", text) + '"'


def _unit_command(program: list[str], *arguments: str) -> str:
    return " ".join(map(_unit_word, [*program, *(text.replace("$", "$$") for text in arguments)]))


def _systemd(config: Config, choices: Options) -> str:
    return _unit(config, choices, _this_stager(), config.path)


def _unit(config: Config, choices: Options, stager: list[str], path: str) -> str:
    """`path` is where the config lies on the node."""
    user = choices.user
    if user is not None and not re.fullmatch(r"[A-Za-z_][\w.-]{0,31}|\d{1,9}", user, re.ASCII):
        raise UsageError("--user takes the name of a user on the node, such as azureuser.")
    mounts = [table for table in config.datasets if table["mode"] == "mount"]
    dests = [table["dest"] for table in config.datasets if not table.get("switch")]
    caches = [table["cache_dir"] for table in config.datasets if "cache_dir" in table]
    # Not a mount's own folder, or systemd would take stager's mount for something to wait for.
    disks = [written_folder(table) for table in config.datasets if table not in mounts]
    disks += [os.path.dirname(table["dest"]) for table in mounts if "cache_dir" not in table]
    prepare = ""
    if user not in (None, "root"):
        # As root, since a new disk belongs to root. It may fail on the remains of a mount.
        mode = 0o777 & ~int(config.settings.get("umask", "022"), 8)
        install = ["/usr/bin/install", "-d", "-m", f"{mode:o}", "-o", str(user)]
        commands = [_unit_command(install, *dests, *caches)] if dests or caches else []
        files = list(map(config.settings.get, STATUS_FILES))
        links = [table["dest"] for table in config.datasets if table.get("switch")]
        for folder in map(os.path.dirname, filter(None, files + links)):
            script = 'test -e "$0" || exec "$@" "$0"'  # one that exists, as /run, keeps its owner
            commands.append(_unit_command(["/bin/sh"], "-c", script, folder, *install))
        prepare = "".join(f"ExecStartPre=-+{command}\n" for command in commands)
    return _UNIT.format(
        name=choices.name,
        user=user or "root",
        folders=" ".join(map(_unit_word, dict.fromkeys([path, *disks, *caches]))),
        environment=_ENVIRONMENT,
        prepare=prepare,
        command=_unit_command(stager, "hook", path, *(["--supervise"] if mounts else [])),
        afterwards=_SUPERVISED if mounts else "RemainAfterExit=yes",
    )


def _cloud_init(config: Config, choices: Options) -> str:
    package, name = choices.package, choices.name
    document: dict[str, Any] = {}
    steps: list[list[str]] = []
    stager = "/usr/local/bin/stager"
    if package:
        needs, stager = ["python3-venv"], f"{_VENV}/bin/stager"
        if package.startswith("git+"):
            needs.append("git")
        if any(table["mode"] == "mount" for table in config.datasets):
            needs.append("fuse3")
        document = {"package_update": True, "packages": needs}
        # uv fetches a Python where the image's is too old, to a folder that all users can read.
        uv = f"UV_PYTHON_INSTALL_DIR={_INSTALLER}/python {_INSTALLER}/bin/uv"
        make_venv = f"{uv} venv --seed --python '>=3.11' {_VENV}"
        steps = [
            ["python3", "-m", "venv", _INSTALLER],
            ["sh", "-c", f"{_INSTALLER}/bin/pip install uv && {make_venv}"],
            [f"{_VENV}/bin/pip", "install", _requirement(config, package)],
            ["ln", "-sf", stager, "/usr/local/bin/stager"],
        ]
    # The config's paths stand up to three times in the rest of the text.
    room = _CUSTOM_DATA_BYTES - _FIXED_TEXT_BYTES - 3 * len(as_toml(config).encode())
    config, lists = for_another_machine(config, room, _gz_b64)
    service = _unit(config, choices, [stager], CONFIG_ON_NODE)
    texts = {CONFIG_ON_NODE: as_toml(config), f"/etc/systemd/system/{name}.service": service}
    files = [{"path": path, "permissions": "0644", "content": text} for path, text in texts.items()]
    for path, content in lists.items():
        packed = content.decode()
        files.append({"path": path, "permissions": "0644", "encoding": "gz+b64", "content": packed})
    document["write_files"] = files
    document["runcmd"] = [
        *steps,
        ["systemctl", "daemon-reload"],
        ["systemctl", "enable", "--now", "--no-block", f"{name}.service"],
    ]
    note = "" if package else f"# The image must have {stager}. Or give --package.\n"
    return f"#cloud-config\n{note}{as_yaml(document)}"


def _gz_b64(content: bytes) -> bytes:
    return base64.b64encode(gzip.compress(content, mtime=0))


def _kubernetes(config: Config, choices: Options) -> str:
    command = choices.command or _check_all(config, ["stager"])
    return _image_note(config) + kubernetes.manifests(config, choices.replace(command=command))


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
        nodes=choices.nodes,
        gpus=f"#SBATCH --gpus-per-node={gpus}\n" if gpus else "",
        exports="\n".join(f'    export {name}="{value}"' for name, value in variables.items()),
        command=shlex.quote(choices.command or _check_all(config, stager)),
        hook=shlex.join([*stager, "hook", config.path]),
    )


def _azureml(config: Config, choices: Options) -> str:
    nodes, package = choices.nodes, choices.package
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
            "environment": {"image": choices.image},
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
