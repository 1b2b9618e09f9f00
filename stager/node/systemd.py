"""The systemd unit that runs a config's hook, and the cloud-init document that installs it."""

import base64
import gzip
import os
import re
from typing import Any

from stager.errors import UsageError
from stager.node.config import Config, written_folder
from stager.node.embedding import CONFIG_ON_NODE, as_toml, as_yaml, for_another_machine, requirement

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


def _word(text: str) -> str:
    if not text.isprintable():
        raise UsageError(f"A systemd unit cannot hold the path {text!r}. Rename it.")
    text = text.replace("%", "%%")
    if re.fullmatch(r"[\w/.%-]+", text):
        return text
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", text) + '"'


def _command(program: list[str], *arguments: str) -> str:
    return " ".join(map(_word, [*program, *(text.replace("$", "$$") for text in arguments)]))


def unit(config: Config, stager: list[str], path: str, name: str, user: str | None) -> str:
    """`path` is where the config lies on the node."""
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
        commands = [_command(install, *dests, *caches)] if dests or caches else []
        files = [config.settings.get(key) for key in ("status_file", "prometheus_file")]
        links = [table["dest"] for table in config.datasets if table.get("switch")]
        for folder in map(os.path.dirname, filter(None, files + links)):
            script = 'test -e "$0" || exec "$@" "$0"'  # one that exists, as /run, keeps its owner
            commands.append(_command(["/bin/sh"], "-c", script, folder, *install))
        prepare = "".join(f"ExecStartPre=-+{command}\n" for command in commands)
    return _UNIT.format(
        name=name,
        user=user or "root",
        folders=" ".join(map(_word, dict.fromkeys([path, *disks, *caches]))),
        environment=_ENVIRONMENT,
        prepare=prepare,
        command=_command(stager, "hook", path, *(["--supervise"] if mounts else [])),
        afterwards=_SUPERVISED if mounts else "RemainAfterExit=yes",
    )


def cloud_init(config: Config, package: str | None, name: str, user: str | None) -> str:
    """`package` is a URL for pip. Without one, the image must have stager."""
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
            [f"{_VENV}/bin/pip", "install", f"{requirement(config)} @ {package}"],
            ["ln", "-sf", stager, "/usr/local/bin/stager"],
        ]
    # The config's paths stand up to three times in the rest of the text.
    room = _CUSTOM_DATA_BYTES - _FIXED_TEXT_BYTES - 3 * len(as_toml(config).encode())
    config, lists = for_another_machine(config, room, _gz_b64)
    service = unit(config, [stager], CONFIG_ON_NODE, name, user)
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
