"""Check the models with SPIN, and show that each fails when any one safeguard is taken out."""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

TOOLS = ("spin", "gcc")

# What is taken out, and the assertions of which one must then fail.
MUTATIONS = {
    "ring": {
        "WITHOUT_SECOND_CHECK": {"whole_row"},
        "WITHOUT_FIRST_CHECK": {"whole_row"},
        "WITHOUT_LAP_CHECK": {"acknowledged_rows_stay"},
        "WITHOUT_COMPARE_AND_SWAP": {"whole_row", "acknowledged_rows_stay"},
        "WITHOUT_PROOF_OF_DEATH": {"whole_row", "acknowledged_rows_stay"},
        "WITHOUT_BUSY_MARK": {"no_slot_lost"},
    },
    "mutable": {
        "WITHOUT_SECOND_CHECK": {"whole_update"},
        "WITHOUT_SECOND_COPY": {"whole_update", "last_update_stays"},
        "WITHOUT_COMPARE_AND_SWAP": {"whole_update", "own_update", "last_update_stays"},
        "WITHOUT_STAMP_CHECK": {"own_update", "last_update_stays"},
        "WITHOUT_PASSING_OVER": {"whole_update", "own_update", "last_update_stays"},
        "WITHOUT_WRITERS_COUNT": {"whole_update", "own_update", "last_update_stays"},
    },
}


class Outcome(NamedTuple):
    states: int
    violation: str | None


def missing_tools() -> list[str]:
    return [tool for tool in TOOLS if not shutil.which(tool)]


def check(model: str, mutation: str | None) -> Outcome:
    """Search the states of the model up to the first violation."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name(f"{model}.pml"), folder)
        for command in (
            ["spin", *([f"-D{mutation}"] if mutation else []), "-a", f"{model}.pml"],
            ["gcc", "-w", "-DSAFETY", "-DNOREDUCE", "-o", "pan", "pan.c"],
            ["./pan", "-n", "-w22"],
        ):
            run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=150)
            if run.returncode:
                raise RuntimeError(f"{command[0]} failed:\n{run.stdout}{run.stderr}")
    states = int(float(re.search(r"(\S+) states, stored", run.stdout)[1]))
    if error := re.search(r"pan:1: (?:assertion violated )?(.*) \(at depth", run.stdout):
        return Outcome(states, error[1])
    if "errors: 0" not in run.stdout or re.search("too small|not completed", run.stdout):
        raise RuntimeError(f"the search was not exhaustive:\n{run.stdout}")
    return Outcome(states, None)


def main() -> int:
    if missing := missing_tools():
        sys.exit(f"This needs {' and '.join(missing)}: apt-get install {' '.join(missing)}")
    expected = {
        (model, mutation): violations
        for model, mutations in MUTATIONS.items()
        for mutation, violations in {None: {None}, **mutations}.items()
    }
    surprises = 0
    with ThreadPoolExecutor(2) as pool:
        outcomes = pool.map(lambda case: check(*case), expected)
        for (model, mutation), outcome in zip(expected, outcomes, strict=True):
            right = outcome.violation in expected[model, mutation]
            surprises += not right
            subject = mutation.lower().replace("_", " ") if mutation else "the protocol"
            verdict = f"holds in all {outcome.states:,} states"
            if outcome.violation:
                verdict = f"violates {outcome.violation}"
            print(f"{'ok' if right else 'WRONG':6}{model:9}{subject:26}{verdict}")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
