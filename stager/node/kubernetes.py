"""Kubernetes manifests that stage a config's datasets on each node's own disk."""

import hashlib
import os
from typing import Any

from stager.errors import UsageError
from stager.node.config import Config
from stager.node.embedding import CONFIG_ON_NODE, as_toml, as_yaml

_WORKLOADS = ("job", "pod", "daemonset")
_HOOK = ["stager", "hook", CONFIG_ON_NODE]


def render(config: Config, workload: str, image: str, nodes: int, command: str) -> str:
    """`command` runs once the data is ready; in a DaemonSet it is the readiness probe."""
    _refuse_unfit(config, workload)
    text = as_toml(config)
    # Named by content, so that a changed config rolls a DaemonSet's pods.
    config_map = f"stager-{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    folders = [table["dest"] for table in config.datasets]
    folders += [
        os.path.dirname(config.settings[key])
        for key in ("status_file", "prometheus_file")
        if key in config.settings
    ]
    disks = {f"data-{number}": path for number, path in enumerate(dict.fromkeys(folders))}
    mounts = [{"name": name, "mountPath": path} for name, path in disks.items()]
    config_mount = {"name": "config", "mountPath": CONFIG_ON_NODE, "subPath": "node.toml"}
    environment = [{"name": "STAGER_NODE_COUNT", "value": str(nodes)}]
    shared = {"image": image, **({"env": environment} if workload == "job" else {})}
    hook = {
        "name": "stager",
        **shared,
        "command": _HOOK,
        "envFrom": [{"secretRef": {"name": "stager", "optional": True}}],
        "volumeMounts": [config_mount, *mounts],
    }
    shell = ["sh", "-c", command.replace("$", "$$")]  # Kubernetes would expand $(NAME)
    main: dict[str, Any] = {"name": "main", **shared, "command": shell, "volumeMounts": mounts}
    pod: dict[str, Any] = {
        "initContainers": [hook],
        "containers": [main],
        "volumes": [
            {"name": "config", "configMap": {"name": config_map}},
            *(
                {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
                for name, path in disks.items()
            ),
        ],
    }
    if workload == "daemonset":
        main["command"] = ["sleep", "infinity"]
        main["readinessProbe"] = {
            "exec": {"command": ["sh", "-c", command]},
            "periodSeconds": 30,
            "timeoutSeconds": 20,
        }
        pod["terminationGracePeriodSeconds"] = 2
    return as_yaml(
        _resource("v1", "ConfigMap", config_map, data={"node.toml": text}),
        _workload(workload, pod, nodes),
    )


def _refuse_unfit(config: Config, workload: str) -> None:
    if workload not in _WORKLOADS:
        raise UsageError(f"--workload takes {', '.join(_WORKLOADS)}, not {workload!r}.")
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


def _resource(api: str, kind: str, name: str, **body: object) -> dict[str, Any]:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **body}


def _workload(workload: str, pod: dict[str, Any], nodes: int) -> dict[str, Any]:
    if workload == "pod":
        return _resource("v1", "Pod", "stager", spec={"restartPolicy": "OnFailure", **pod})
    labels = {"app": f"stager-{workload}"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    selector = {"matchLabels": labels}
    if workload == "daemonset":
        return _resource(
            "apps/v1", "DaemonSet", "stager", spec={"selector": selector, "template": template}
        )
    pod["restartPolicy"] = "OnFailure"
    apart = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    pod["affinity"] = {
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
    }
    job = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    return _resource("batch/v1", "Job", "stager", spec=job | {"template": template})
