"""How versions are named (docs/registry.md), and a registry's layout (docs/formats.md)."""

import json
import os
import re
import time
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from stager.errors import UsageError
from stager.formats import refuse_newer

FORMAT = "stager-registry"
LAYOUT = 2  # the newest; only a version with packs is written in it
VERSIONS = "versions/"
MAX_RECORD_BYTES = 1 << 20

_SHA256 = "[0-9a-f]{64}"
REGISTRY_VARIABLE = "STAGER_REGISTRY"
NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,98}[A-Za-z0-9_-])?"  # storage would drop a final dot
ALIAS = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
ALIASES = "aliases/"
_OBJECT = rf"(?P<start>[0-9a-f]{{2}})/(?=(?P=start)){_SHA256}"  # git-lfs has other digits there
OBJECT_PATH = rf"objects/{NAME}/(?:{_OBJECT}|packs/{_SHA256}\.tar)"
NUMBER = r"[1-9][0-9]{0,8}"
_ALIAS_FORMAT = "stager-alias"
_LABELS = "/labels"


class Reference(NamedTuple):
    """As the user wrote it. The registry judges it, since it can say what exists instead."""

    name: str
    version: str
    labels: bool = False

    @classmethod
    def parse(cls, text: str) -> "Reference":
        name, colon, version = str(text).partition(":")
        if not colon:
            return cls(name, "latest")
        return cls(name, version.removesuffix(_LABELS), version.endswith(_LABELS))


def is_reference(text: str, registry: object = None) -> bool:
    """Tell a version from a path. `registry` is the option; `./photos:3` is always a path.

    `azureml:NAME@latest` is an AzureML data asset.
    """
    if not re.fullmatch(rf"[^/:]+:[^/:]*({_LABELS})?", text) or re.match("azureml:.*@", text):
        return False
    well_formed = re.fullmatch(rf"{NAME}:({NUMBER}|latest)({_LABELS})?", text)
    has_registry = registry or os.environ.get(REGISTRY_VARIABLE)
    if well_formed and has_registry:
        return True
    return bool(well_formed or has_registry) and not os.path.exists(text)


def is_alias(alias: object) -> bool:
    return isinstance(alias, str) and alias != "latest" and re.fullmatch(ALIAS, alias) is not None


def record_path(name: str, number: int) -> str:
    return f"{VERSIONS}{name}/{number}.json"


def alias_path(name: str, alias: str) -> str:
    return f"{ALIASES}{name}/{alias}.json"


def manifest_path(name: str, sha256: str) -> str:
    return f"manifests/{name}/{sha256}.stager"


def objects_folder(name: str) -> str:
    return f"objects/{name}/"


def labels_path(name: str, labels: "LabelsFile") -> str:
    return objects_folder(name) + object_name(labels.sha256)


def object_name(sha256: str) -> str:
    return f"{sha256[:2]}/{sha256}"


def pack_name(sha256: str) -> str:
    """Under the objects folder, like `object_name`."""
    return f"packs/{sha256}.tar"


def pack_index_name(pack: str) -> str:
    return pack.removesuffix(".tar") + ".json"


def is_pack_name(name: str) -> bool:
    return re.fullmatch(pack_name(_SHA256), name) is not None


def is_objects_folder(path: str) -> bool:
    return re.fullmatch(objects_folder(NAME), path) is not None


@dataclass(frozen=True)
class LabelsFile:
    """The list that chose a version's files. Its bytes are among the dataset's objects."""

    name: str
    size: int
    sha256: str
    md5: str
    # The list flags that it was read with. Older records have none.
    flags: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that a version is, but for its name and number, which are in the record's path."""

    created: str
    description: str
    tags: dict[str, str]
    source: str  # an objects folder of this registry, or a full address
    manifest: str  # the SHA-256 of the file
    digest: str
    files: int
    bytes: int
    labels: LabelsFile | None
    packed: bool = False  # its manifest has packed entries. Stored as the layout, which is then 2
    deleted: bool = False  # it only keeps its number from being used again

    @property
    def keeps_bytes(self) -> bool:
        return is_objects_folder(self.source)

    def has_content_of(self, other: "Record") -> bool:
        return (self.digest, self.source, self.labels) == (other.digest, other.source, other.labels)


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def encode(record: Record) -> bytes:
    values = asdict(record)
    layout = 2 if values.pop("packed") else 1
    if not record.deleted:
        del values["deleted"]
    return json.dumps({"format": FORMAT, "layout": layout} | values, indent=2).encode()


def encode_deleted(name: str) -> bytes:
    """The record of a version with no files, which keeps its number from being used again."""
    nothing = "0" * 64
    record = Record(
        created=now(),
        description="",
        tags={},
        source=objects_folder(name),
        manifest=nothing,
        digest=nothing,
        files=0,
        bytes=0,
        labels=None,
        deleted=True,
    )
    return encode(record)


def encode_alias(number: int) -> bytes:
    return json.dumps({"format": _ALIAS_FORMAT, "layout": 1, "version": number}).encode()


def decode_alias(data: bytes, label: str) -> int:
    try:
        values = json.loads(data)
        refuse_newer(label, values["layout"], 1, "alias layout")
        if values["format"] == _ALIAS_FORMAT and re.fullmatch(NUMBER, repr(values["version"])):
            return int(values["version"])
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise UsageError(f"The alias {label} is damaged. Delete that file, and set the alias again.")


def decode(data: bytes, label: str) -> Record:
    """Nothing in a record is trusted. `label` names it in errors."""
    try:
        values = json.loads(data)
        if values["format"] != FORMAT or values["layout"] < 1:
            raise ValueError
        refuse_newer(label, values["layout"], LAYOUT, "registry layout")
        if values["labels"] is not None:
            values["labels"] = LabelsFile(**_known(LabelsFile, {"flags": {}} | values["labels"]))
        values |= {"packed": values["layout"] >= 2, "deleted": values.get("deleted") is True}
        record = Record(**_known(Record, values))
        if not _is_sound(record):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"The version record {label} is damaged. Restore it, or delete it to give up that "
            "version."
        ) from None
    return record


def _known(kind: type, values: Any) -> dict[str, Any]:
    return {item.name: values[item.name] for item in fields(kind)}


def _is_sound(record: Record) -> bool:
    texts = [record.created, record.description, record.source, *record.tags.values()]
    counts, hashes = [record.files, record.bytes], [record.manifest, record.digest]
    if labels := record.labels:
        texts += [labels.name, labels.md5]
        counts.append(labels.size)
        hashes.append(labels.sha256)
    return (
        all(type(text) is str for text in texts)
        and all(type(count) is int and 0 <= count < 1 << 63 for count in counts)
        and all(re.fullmatch(_SHA256, value) for value in hashes)
        and (record.keeps_bytes or record.source.startswith("/") or "://" in record.source)
    )
