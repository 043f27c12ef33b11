"""The file that keeps each stage's findings, so that a run which was cut short can be resumed."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shoal.engine.checks.findings import Finding


class Results:
    """The findings so far, by stage. Each change is written at once, and whole."""

    def __init__(self, path: Path, settings: dict[str, Any], *, must_match: bool) -> None:
        self._path, self._settings = path, settings
        self._stages: dict[str, list[Finding]] = {}
        if not path.exists():
            return
        match json.loads(path.read_bytes()):
            case {"settings": earlier, "stages": dict(stages)} if earlier == settings:
                self._stages = {name: [Finding(**r) for r in rows] for name, rows in stages.items()}
            case {"settings": earlier, "stages": dict()}:
                if must_match:
                    raise ValueError(f"its results are for {earlier}")
            case _:
                raise ValueError("it isn't a results file")

    def has_passed(self, stage: str) -> bool:
        return stage in self._stages and not any(row.has_failed for row in self._stages[stage])

    def findings(self, stages: list[str]) -> list[Finding]:
        return [row for stage in stages for row in self._stages.get(stage, [])]

    def add(self, stage: str, findings: list[Finding]) -> None:
        self._stages[stage] = findings
        self._save()

    def forget(self, stages: list[str]) -> None:
        self._stages = {name: rows for name, rows in self._stages.items() if name not in stages}
        self._save()

    def _save(self) -> None:
        stages = {name: list(map(asdict, rows)) for name, rows in self._stages.items()}
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps({"settings": self._settings, "stages": stages}, indent=1))
        partial.replace(self._path)
