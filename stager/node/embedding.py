"""What recipes have in common: a config and its lists written out again, never with a secret."""

import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import yaml

from stager.errors import UsageError
from stager.files import is_within
from stager.launchers import MASTER_PORT
from stager.node.config import VERSION, Config
from stager.options import ListFiles
from stager.progress import log
from stager.redaction import hide_signatures, redact
from stager.selection.globs import local_matches
from stager.selection.manifest_format import looks_like_manifest
from stager.units import KIB

CONFIG_ON_NODE = "/etc/stager/node.toml"
_LISTS_ON_NODE = "/etc/stager/lists"
_MOST_EMBEDDED = 128 * KIB  # `kubectl apply` repeats a ConfigMap in an annotation of 256 KiB
_BY_URL = "Upload it and name it by URL, or write its path in full if every node has it."

_PUBLIC_STORAGE_OPTIONS = (
    "account_name",
    "endpoint",
    "anon",
    "auth_mode",
    "tenant_id",
    "client_id",
    "sas_file",
)
_ADVICE = "A recipe holds no secret: use a managed identity, sas_file or AZURE_STORAGE_SAS_TOKEN."
# A program's own flag, and the organisation that Azure DevOps puts in a clone URL.
_NO_SECRET = re.compile(r"--sig=\S{0,39}(?!\S)|(?<=https://)([\w-]+)@(?=dev\.azure\.com/\1/)")
# A command may name a variable, as in HF_TOKEN=$HF_TOKEN, but may not spell out its value.
_SPELLED_SECRET = re.compile(
    r"""(?x) \b(gh[pousr]_|github_pat_|glpat-|hf_)[A-Za-z0-9_-]{30,}
    | (?i:(token|secret|(api|access|account|storage|wandb)[_-]?key|bearer|login)["']?[=:\s]+["']?)
        (?=[\w+~.-]*[0-9])[A-Za-z0-9][\w+~.-]{15,}
    | \blogin\b[^;&|\n]*[ ]-p[\s=]+["']?[\w~]
    | \bcurl\b[^;&|\n]*[ ](-u|--user)[\s=]*["']?[^\s:]*:\w
    | (?i:password)(=|\s+)["']?\w
    | \b[A-Z_]*(_TOKEN|_SECRET|(_API|_ACCESS|_ACCOUNT|_STORAGE|WANDB)_KEY)=["']?[A-Za-z0-9]
    | \A[^/\s:]+:[^/\s]+@(?!sha[0-9]+:)""",
)


def _refuse_secret(what: str, text: str) -> None:
    if redact(text) != text:
        raise UsageError(f"{what} seems to hold a SAS, a token or a password. {_ADVICE}")


def refuse_secret_in_flag(flag: str, text: str) -> None:
    _refuse_secret(flag, _NO_SECRET.sub("", text))
    if _SPELLED_SECRET.search(text):
        raise UsageError(
            f"{flag} seems to hold a token or a password. A recipe holds no secret: give it to "
            "the node in a variable or a file, and name that instead."
        )


def for_another_machine(
    config: Config, room: int = _MOST_EMBEDDED, encode: Callable[[bytes], bytes] = bytes
) -> tuple[Config, dict[str, bytes]]:
    """The config with its local lists and manifests moved, and their content by new path.

    `room` is for all of them together, once encoded. A path that cannot be moved stays, for the
    node's image or a shared disk to provide.
    """
    embedded: dict[str, bytes] = {}

    def moved(key: str, place: Any) -> Any:
        if isinstance(place, ListFiles):
            return ListFiles(*(moved(key, each) for each in place))
        if not str(place).startswith("/"):  # a URL, or the name of a dataset
            return place
        where = f"{config.path}: {key} names {redact(place)}"
        try:
            content = encode(_content(key, place))
            if len(content) >= room - sum(map(len, embedded.values())):
                raise _CannotEmbed("this recipe has no room for it")
        except _CannotEmbed as reason:
            fix = "Give its path on the node." if key == "sas_file" else _BY_URL
            if _is_only_here(config, place):
                raise UsageError(
                    f"{where}, which the node will not have: {reason}. {fix}"
                ) from None
            log.warning("%s, which every node must have: %s.", where, reason)
            return place
        if config.is_absolute(place):
            log.warning(
                "%s, which is copied as it is now. For the node's, write file://PATH.", where
            )
        name = re.sub(r"[^\w.-]", "_", os.path.basename(place), flags=re.ASCII)[-100:]
        new = f"{_LISTS_ON_NODE}/{len(embedded) + 1}/{name}"
        embedded[new] = content
        return new

    def with_moved(table: dict[str, Any], *keys: str) -> dict[str, Any]:
        return table | {key: moved(key, table[key]) for key in keys if key in table}

    settings = with_moved(config.settings, "registry", "sas_file")
    if "storage_options" in settings:
        settings["storage_options"] = with_moved(settings["storage_options"], "sas_file")
    datasets = [with_moved(table, "source", "files", "order") for table in config.datasets]
    return replace(config, settings=settings, datasets=datasets), embedded


def _is_only_here(config: Config, place: str) -> bool:
    """Nodes may have a path that is written in full, or one beside a config on a shared disk."""
    if config.is_absolute(place):
        return False
    exists = os.path.exists(place) or local_matches(place)
    return not exists or is_within(place, tempfile.gettempdir())


class _CannotEmbed(Exception):
    pass


def _content(key: str, path: str) -> bytes:
    if key == "sas_file":
        raise _CannotEmbed("a recipe holds no secret")
    if not os.path.isfile(path):
        raise _CannotEmbed("it is not a file on this machine")
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_EMBEDDED + 1)
    except OSError as error:
        raise _CannotEmbed(f"it cannot be read ({error.strerror})") from None
    if len(content) > _MOST_EMBEDDED:
        raise _CannotEmbed("a recipe holds 128 KiB of files at most")
    if key == "source" and not looks_like_manifest(content[:512]):  # its name is what gets staged
        raise _CannotEmbed("a recipe holds lists and manifests, not data")
    if key != "source" and b"\0" in content:  # nobody could tell whether it holds a secret
        raise _CannotEmbed("a recipe holds only lists in plain text")
    text = content.decode(errors="replace")
    if hide_signatures(text) != text:
        raise _CannotEmbed("it seems to hold a SAS or a key, and a recipe holds no secret")
    return content


def as_toml(config: Config) -> str:
    settings: dict[str, Any] = {"version": VERSION} | config.settings
    storage = settings.pop("storage_options", {})
    if hidden := storage.keys() - set(_PUBLIC_STORAGE_OPTIONS):
        raise UsageError(f"{config.path}: storage_options has {redact(min(hidden))}. {_ADVICE}")
    tables = [("", settings)]
    if storage:
        tables.append(("[storage_options]\n", storage))
    tables += [("[[dataset]]\n", table) for table in config.datasets]
    return "\n".join(
        heading + "".join(_line(config, key, value) for key, value in table.items())
        for heading, table in tables
    )


def _line(config: Config, key: str, value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)  # TOML's values are JSON's
    _refuse_secret(f"{config.path}: {key}", text)
    # Escaped too: what YAML takes for a line's end, and what AzureML takes for an input.
    text = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
    text = text.replace("${{", "$\\u007b{")
    return f"{key} = {text}\n"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else None
        # Kubernetes reads more as a boolean or a number than this library does, as y or 1e3.
        if re.fullmatch(r"[yYnN]|[-+.\d][\w.+-]*", text):
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(*documents: dict[str, Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1e9)


def rendezvous_variables(
    address: str, rank: object, nodes: str, gpus: int | None, port: str = str(MASTER_PORT)
) -> dict[str, object]:
    """What a recipe sets for torch.distributed, and for torchrun so that it needs no flags."""
    variables = {"MASTER_ADDR": address, "MASTER_PORT": port, "NODE_RANK": rank, "NNODES": nodes}
    variables |= {f"PET_{name}": value for name, value in variables.items()}
    if gpus:
        variables["PET_NPROC_PER_NODE"] = str(gpus)
    return variables | {"STAGER_NODE_COUNT": nodes}
