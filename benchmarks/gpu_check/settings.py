"""The settings that each stage of the check receives, and the file in which it records results."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Settings:
    """The size of the check and the folders that it uses."""

    rehearsal: bool
    gigabytes: float
    output: Path
    """The folder for the report, the logs and the environment."""
    wheels: Path | None
    memory: Path
    disk: Path
    """`memory` and `disk` are emptied after each stage."""

    @property
    def environment(self) -> Path:
        return self.output / "venv"

    @property
    def results_file(self) -> Path:
        return self.output / "results.jsonl"

    def record(self, name: str, value: object) -> None:
        """Stores one result immediately, so that it is reported even if its stage fails later."""
        with open(self.results_file, "a") as results:
            print(json.dumps({name: value}), file=results)

    def results(self) -> dict[str, Any]:
        lines = self.results_file.read_text().splitlines()
        return {name: value for line in lines for name, value in json.loads(line).items()}

    def policy(self, run: str, snapshot: str, *, drains: bool) -> dict[str, Any]:
        capacity = f"{2.5 * self.gigabytes + 0.1:.2f}GB"
        memory = {"name": "host", "driver": "memory", "path": str(self.memory), "capacity": capacity}
        disk = {"name": "disk", "driver": "local", "path": str(self.disk), "keep": {"last": 1}}
        return {"run": run, "save": {"snapshot": snapshot}, "tiers": [memory, disk] if drains else [memory]}
