"""Keeps the developer's credentials, proxies, launcher and caches out of the tests."""

import re

_AMBIENT = re.compile(
    r"""
    (AZURE|AZUREML|AZ_BATCH|AZCOPY|AZURITE|STAGER|FSSPEC|IDENTITY|IMDS|MSI|OBO|DEFAULT_IDENTITY|AWS|XDG)_.*
    | (HTTP|HTTPS|ALL|NO)_PROXY
    | (SLURM|OMPI|PMI|PMIX|TORCHELASTIC|PET|KUBERNETES|RAY)_.*
    | ((LOCAL|GROUP|NODE|ROLE)_)?(RANK|WORLD_SIZE)
    | MASTER_(ADDR|PORT) | NNODES | NODE_COUNT | JOB_COMPLETION_INDEX | NOTIFY_SOCKET
    | FORCE_COLOR | PY_COLORS | GITHUB_ACTIONS
    """,
    re.IGNORECASE | re.VERBOSE,
)


def ambient(environ):
    """The variables that would make a test behave differently on someone else's machine."""
    return [name for name in environ if _AMBIENT.fullmatch(name)]


def move_home(monkeypatch, home):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / ".cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
