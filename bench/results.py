"""The record of a download race: its JSON file, and its tables."""

import json
import statistics
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.contenders import CONTENDERS
from bench.tables import markdown, number, ratio
from bench.timing import Figures, medians
from bench.workloads import MIB, Workload

VERSION = 1


@dataclass(frozen=True)
class Heat:
    """Every contender's runs on one workload."""

    workload: Workload
    runs: dict[str, list[Figures]]

    @property
    def unit(self) -> str:
        return "MiB/s" if self.workload.size > 8 * MIB else "files/s"

    def rates(self, who: str) -> list[float]:
        per_file = self.workload.size / MIB if self.unit == "MiB/s" else 1
        return [run["files"] * per_file / run["seconds"] for run in self.runs[who]]

    def rate(self, who: str) -> float:
        return statistics.median(self.rates(who))

    def mark(self, who: str) -> str:
        return "*" if self.runs[who][0]["files"] < self.workload.files else ""


@dataclass(frozen=True)
class Results:
    settings: dict[str, Any]
    machine: dict[str, Any]
    versions: dict[str, str]
    heats: list[Heat] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": VERSION} | asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        record = json.loads(path.read_text())
        if (version := record.pop("version")) != VERSION:
            sys.exit(f"{path} holds results in format {version}; this code reads format {VERSION}")
        heats = [Heat(Workload(**heat["workload"]), heat["runs"]) for heat in record.pop("heats")]
        return cls(**record, heats=heats)

    @property
    def has_shorter_lists(self) -> bool:
        return any(heat.mark(who) for heat in self.heats for who in heat.runs)

    def __str__(self) -> str:
        return "\n\n".join([_speeds(self.heats), self._method(), _costs(self.heats)])

    def _method(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        rounds, dest = self.settings["rounds"], self.settings["dest"]
        stored = "with stored MD5s" if self.settings["md5"] else "no stored MD5s"
        notes = [
            f"Whole process, median of {rounds}, TLS on loopback, written to {dest}, {stored}.",
            f"Cores for each contender: {self.settings['cores']}.",
            "{cpu}, {cores} cores, Python {python}; ".format(**self.machine) + f"{software}.",
        ]
        if self.has_shorter_lists:
            notes.append("Starred figures come from a shorter list, given under Files.")
        return "\n".join(notes)


def _speeds(heats: list[Heat]) -> str:
    entrants = list(heats[0].runs)
    references = {
        "fastest peer": [who for who in entrants if CONTENDERS[who].is_peer],
        "bare loop": [who for who in entrants if who == "bare"],
    }
    comparisons = {
        f"{CONTENDERS[who].label} / {title}": (who, others)
        for who in entrants
        for title, others in references.items()
        if others and CONTENDERS[who].software == "stager"
    }
    rows = [
        [
            str(heat.workload),
            heat.unit,
            *(number(heat.rate(who)) + heat.mark(who) for who in entrants),
            *(
                ratio(heat.rate(who), max(map(heat.rate, others)))
                for who, others in comparisons.values()
            ),
        ]
        for heat in heats
    ]
    labels = [CONTENDERS[who].label for who in entrants]
    return markdown(["Workload", "Unit", *labels, *comparisons], rows, labels=2)


def _costs(heats: list[Heat]) -> str:
    rows = []
    for heat in heats:
        for who, runs in heat.runs.items():
            median = medians(runs)
            seconds = [run["seconds"] for run in runs]
            rows.append(
                [
                    heat.workload.name,
                    CONTENDERS[who].label,
                    f"{median['files']:,.0f}",
                    f"{median['requests']:,.0f}",
                    f"{median['seconds']:.2f}",
                    f"{min(seconds):.2f} to {max(seconds):.2f}",
                    f"{median['cpu_seconds']:.2f}",
                    f"{median['peak_mib']:.0f}",
                ]
            )
    header = ["Workload", "Contender", "Files", "Requests", "Seconds", "Spread", "CPU seconds"]
    return markdown([*header, "Peak MiB, largest process"], rows, labels=2)
