"""One file per finished section, so that a rerun of some sections keeps the others."""

import json
from dataclasses import asdict
from pathlib import Path

from benchmarks import sections
from benchmarks.results import Conditions, Figure, Results, Spread, Target, Visit


def save(folder: Path, section: str, results: Results) -> None:
    path = _path(folder, section)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(results)) + "\n", encoding="utf-8")


def combine(folder: Path) -> Results | None:
    """The folder's sections that were measured under the same conditions as its newest."""
    paths = {name: _path(folder, name) for name in sections.ALL}
    parts = {name: _load(path) for name, path in paths.items() if path.exists()}
    if not parts:
        return None
    newest = max(parts, key=lambda name: parts[name].sections[name].finished)
    whole = Results(parts[newest].conditions)
    for name, part in parts.items():
        if part.conditions != whole.conditions:
            whole.not_run[f"section {name}"] = (
                "its last figures are from other hardware, versions or sizes; run it again"
            )
            continue
        whole.add(part)
    return whole


def _path(folder: Path, section: str) -> Path:
    return folder / "sections" / f"{section}.json"


def _load(path: Path) -> Results:
    saved = json.loads(path.read_text(encoding="utf-8"))
    return Results(
        conditions=Conditions(**saved["conditions"]),
        figures=[Figure(**figure) for figure in saved["figures"]],
        targets=[
            Target(**target | {"value": target["value"] and Spread(*target["value"])})
            for target in saved["targets"]
        ],
        not_run=saved["not_run"],
        notes=saved["notes"],
        sections={name: Visit(**visit) for name, visit in saved["sections"].items()},
    )
