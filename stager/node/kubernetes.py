"""Kubernetes manifests that stage a config's datasets on each node's own disk."""

import base64
import copy
import hashlib
import os
import re
from dataclasses import replace
from typing import Any

from stager.errors import UsageError
from stager.launchers import JOB_VARIABLE, MASTER_PORT
from stager.node.config import STATUS_FILES, Config, written_folder
from stager.node.embedding import (
    CONFIG_ON_NODE,
    as_toml,
    as_yaml,
    for_another_machine,
    rendezvous_variables,
)
from stager.options import Options

_WORKLOADS = ("job", "pod", "daemonset")
_HOOK = ["stager", "hook", CONFIG_ON_NODE]
_SAS_FOLDER = "/etc/stager/secrets"
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_JOB = "metadata.labels['batch.kubernetes.io/controller-uid']"
_OF_THE_IMAGE = ("/", "/etc", "/home", "/opt", "/root", "/usr", "/usr/local", "/var", "/var/lib")
# The taints that AKS's guide and NVIDIA's device plugin put on GPU nodes.
_TOLERATIONS = [
    {"key": "sku", "operator": "Equal", "value": "gpu", "effect": "NoSchedule"},
    {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"},
]


def manifests(config: Config, choices: Options) -> str:
    """`choices.command` runs once the data is ready. In a DaemonSet it is the readiness probe."""
    settings = copy.deepcopy(config.settings)
    tables = settings, settings.get("storage_options", {})
    sas_files = [table.pop("sas_file") for table in tables if _needs_secret(config, table)]
    config, lists = for_another_machine(replace(config, settings=settings))
    if sas_files:
        config = replace(config, settings=config.settings | {"sas_file": f"{_SAS_FOLDER}/sas"})
    config_map, file_mounts = _config_map(choices.name, as_toml(config), lists)
    pod = _pod(config, choices, config_map["metadata"]["name"], file_mounts)
    notes = ""
    if sas_files:  # a whole folder, since a single mounted file would not follow its Secret
        secret = f"{choices.name}-sas"
        pod["volumes"].append({"name": "sas", "secret": {"secretName": secret}})
        pod["initContainers"][-1]["volumeMounts"].append({"name": "sas", "mountPath": _SAS_FOLDER})
        notes += f"# First: kubectl create secret generic {secret} --from-file=sas=SAS_FILE\n"
    if choices.service_account:
        notes += "# The service account needs the annotation azure.workload.identity/client-id.\n"
    return notes + as_yaml(config_map, *_resources(choices, pod))


def _needs_secret(config: Config, table: dict[str, Any]) -> bool:
    """A SAS file that is named in full, and is not on this machine, must be in the pod already."""
    if not (path := table.get("sas_file")):
        return False
    return os.path.exists(path) or not config.is_absolute(path)


def _config_map(
    name: str, toml: str, lists: dict[str, bytes]
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The ConfigMap, and where each of its files is mounted."""
    keys = {path: f"list-{number}" for number, path in enumerate(lists, 1)}
    content: dict[str, dict[str, str]] = {"data": {"node.toml": toml}}
    for path, key in keys.items():
        text = lists[path].decode(errors="surrogateescape")
        if text.replace("\n", "").isprintable():
            content["data"][key] = text
        else:  # YAML would change some characters that can end a line
            content.setdefault("binaryData", {})[key] = base64.b64encode(lists[path]).decode()
    # Named by content, so that a changed config rolls a DaemonSet's pods.
    digest = hashlib.sha256(b"".join([toml.encode(), *lists.values()])).hexdigest()
    mounts = [
        {"name": "config", "mountPath": path, "subPath": key}
        for path, key in ({CONFIG_ON_NODE: "node.toml"} | keys).items()
    ]
    return _resource("v1", "ConfigMap", f"{name}-{digest[:10]}", **content), mounts


def _pod(
    config: Config, choices: Options, config_map: str, file_mounts: list[dict[str, str]]
) -> dict[str, Any]:
    folders = list(map(written_folder, config.datasets))
    folders += [table["cache_dir"] for table in config.datasets if "cache_dir" in table]
    folders += map(os.path.dirname, filter(None, map(config.settings.get, STATUS_FILES)))
    if hidden := next((path for path in folders if path in _OF_THE_IMAGE), None):
        raise UsageError(
            f"The pod would mount the node's {hidden} over the image's own. Use a folder further "
            "down. With `switch`, the folder above `dest` is mounted, so write /data/current."
        )
    disks = {f"data-{number}": path for number, path in enumerate(dict.fromkeys(folders))}
    mounts = [{"name": name, "mountPath": path} for name, path in disks.items()]
    shared: dict[str, Any] = {"image": choices.image}
    if choices.workload == "job":
        shared["env"] = _job_environment(choices)
    hook = {
        "name": "stager",
        **shared,
        "command": _HOOK,
        "envFrom": [{"secretRef": {"name": "stager", "optional": True}}],
        "volumeMounts": [*file_mounts, *mounts],
    }
    shell = ["sh", "-c", choices.command.replace("$", "$$")]  # Kubernetes would expand $(NAME)
    main: dict[str, Any] = {"name": "main", **shared, "command": shell, "volumeMounts": mounts}
    pod: dict[str, Any] = {
        "tolerations": _TOLERATIONS,
        "initContainers": [*_chown_containers(choices.image, mounts), hook],
        "containers": [main],
        "volumes": [
            {"name": "config", "configMap": {"name": config_map}},
            *(
                {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
                for name, path in disks.items()
            ),
            {"name": "owner", "emptyDir": {}},
        ],
    }
    if choices.service_account:
        pod["serviceAccountName"] = choices.service_account
    if choices.gpus:
        main["resources"] = {"limits": {"nvidia.com/gpu": choices.gpus}}
        # DataLoader workers and NCCL need more than a container's 64 MiB of shared memory.
        mounts.append({"name": "shared-memory", "mountPath": "/dev/shm"})
        pod["volumes"].append({"name": "shared-memory", "emptyDir": {"medium": "Memory"}})
    if choices.workload == "daemonset":
        main["command"] = ["sleep", "infinity"]
        main["readinessProbe"] = {
            "exec": {"command": shell},
            "periodSeconds": 30,
            "timeoutSeconds": 20,
        }
        pod["terminationGracePeriodSeconds"] = 2
    return pod


def _chown_containers(image: str, mounts: list[dict[str, str]]) -> list[dict[str, Any]]:
    """Containers that give new host folders to the image's user, since they belong to root.

    fsGroup does not apply to a hostPath, and only a container of the image knows its user.
    """
    note = {"name": "owner", "mountPath": "/etc/stager/owner"}
    folders = [mount | {"mountPath": f"/host/{mount['name']}"} for mount in mounts]
    ask = "(id -u; id -g) | paste -sd: > /etc/stager/owner/id"
    # One that holds anything, such as /run, keeps its owner.
    give = (
        "read owner < /etc/stager/owner/id; find /host/* -maxdepth 0 -empty -user 0 "
        '-exec chown "$owner" {} +'
    )
    return [
        {"name": "find-user", "image": image, "command": ["sh", "-c", ask], "volumeMounts": [note]},
        {
            "name": "own-folders",
            "image": image,
            "command": ["sh", "-c", give],
            "securityContext": {"runAsUser": 0, "runAsNonRoot": False},
            "volumeMounts": [note, *folders],
        },
    ]


def _job_environment(choices: Options) -> list[dict[str, Any]]:
    values = rendezvous_variables(
        address=f"{choices.name}-0.{choices.name}",  # the first pod, through the Service
        rank={"fieldRef": {"fieldPath": _INDEX}},
        nodes=str(choices.nodes),
        gpus=choices.gpus,
    ) | {JOB_VARIABLE: {"fieldRef": {"fieldPath": _JOB}}}
    return [
        {"name": name, "value" if isinstance(value, str) else "valueFrom": value}
        for name, value in values.items()
    ]


def refuse_unfit(config: Config, choices: Options) -> None:
    """`choices` are as the user gave them, without defaults."""
    workload, account = choices.workload or "job", choices.service_account
    if workload not in _WORKLOADS:
        raise UsageError(f"--workload takes {', '.join(_WORKLOADS)}, not {workload!r}.")
    if workload != "job" and choices.nodes is not None:
        raise UsageError("--nodes is for --workload job.")
    if workload == "daemonset" and (choices.command or choices.gpus):
        raise UsageError("A DaemonSet only stages, and takes no --command or --gpus.")
    if account and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", account):
        raise UsageError("--service-account takes lower-case letters, digits, hyphens and dots.")
    for table in config.datasets:
        if table["mode"] == "mount":
            raise UsageError('A mount would end with its init container. Use mode = "download".')
        if table.get("require_mount"):
            raise UsageError(
                "In a container every volume looks mounted, so require_mount would guard nothing. "
                "Remove it, and schedule the pods on nodes that have the disk."
            )
        if table.get("shard") == "auto" and workload != "job":
            raise UsageError('Only a Job numbers its pods, so shard = "auto" needs --workload job.')
        if table.get("replicate") and workload != "job":
            raise UsageError("Only a Job numbers its pods, so replicate needs --workload job.")


def _resource(api: str, kind: str, name: str, **body: object) -> dict[str, Any]:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **body}


def _resources(choices: Options, pod: dict[str, Any]) -> list[dict[str, Any]]:
    name, own = choices.name, {"app": f"{choices.name}-{choices.workload}"}
    labels = own | ({"azure.workload.identity/use": "true"} if choices.service_account else {})
    if choices.workload == "pod":
        single = _resource("v1", "Pod", name, spec={"restartPolicy": "OnFailure", **pod})
        single["metadata"]["labels"] = labels
        return [single]
    template = {"metadata": {"labels": labels}, "spec": pod}
    selector = {"matchLabels": own}
    if choices.workload == "daemonset":
        daemon_set = {"selector": selector, "template": template}
        return [_resource("apps/v1", "DaemonSet", name, spec=daemon_set)]
    apart = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    pod |= {
        "restartPolicy": "Never",  # as backoffLimitPerIndex requires
        "subdomain": name,
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
    }
    nodes = choices.nodes
    evictions = {
        "action": "Ignore",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimitPerIndex": 6,  # by default all pods share six retries
        "maxFailedIndexes": 0,  # the others would wait for the failed one for ever
        "podFailurePolicy": {"rules": [evictions]},
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # the init containers meet before any pod is ready
        "selector": own,
        "ports": [{"name": "rendezvous", "port": MASTER_PORT}],
    }
    return [
        _resource("batch/v1", "Job", name, spec=job | {"template": template}),
        _resource("v1", "Service", name, spec=service),
    ]
