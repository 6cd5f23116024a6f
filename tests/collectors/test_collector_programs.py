"""Whole programs, which start collectors the way scripts and notebooks do, and end badly."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import collector_jobs as jobs
from support.collector_jobs import is_running
from support.processes import PATIENCE, Child, wait_until

import shmreplay as sr
from shmreplay.memory import names

FAMILY = """
import json
from support import collector_jobs as jobs
import shmreplay as sr

if __name__ == "__main__":
    buffer, weights = sr.ReplayBuffer(8, {"x": sr.Field()}), sr.SharedWeights({"w": [1.0]})
    target = lambda collector, *shared: jobs.raise_family(collector, ".")
    with buffer, weights, sr.Collectors(target, 1, args=(buffer, weights)) as collectors:
        print(json.dumps(jobs.next_reports(collectors, 1)[0]["pids"]), flush=True)
        buffer.wait(1, jobs.PATIENCE)
"""

SOURCE = os.path.dirname(sr.__path__[0])

NOTEBOOK = """
import numpy as np
import shmreplay as sr

SCALE = 3

class Policy:
    def act(self, x):
        return np.float32(SCALE * x)

def helper(x):
    return Policy().act(x)

def collect(collector, buffer, policy):
    buffer.add(x=helper(2) + policy.act(1))

def main():
    buffer = sr.ReplayBuffer(8, {"x": sr.Field()})
    with buffer, sr.Collectors(collect, 1, args=(buffer, Policy())) as collectors:
        collectors.join(90)
        print(buffer.latest()["x"])
"""

LIGHT = """
import sys
import numpy as np
import shmreplay as sr

class Walk:
    def reset(self):
        return 0.0, {}

    def step(self, action):
        return action, 1.0, False, False, {}

def heavy_modules():
    return sorted({"torch", "gymnasium", "pettingzoo", "ale_py"} & set(sys.modules))

def collect(collector, buffer, weights):
    policy = {"w": np.zeros(())}
    weights.pull(policy)
    recorder = sr.Recorder(buffer, Walk())
    recorder.reset()
    recorder.step(policy["w"])
    collector.report(modules=heavy_modules())

if __name__ == "__main__":
    buffer = sr.ReplayBuffer(8, {"obs": sr.Field(), "next_obs": sr.Field()})
    weights = sr.SharedWeights({"w": 5.0})
    with buffer, weights, sr.Collectors(collect, 1, args=(buffer, weights)) as collectors:
        collectors.join(90)
        print(buffer.latest()["next_obs"], collectors.reports(), heavy_modules())
"""

GLOBALS = """
import multiprocessing, os
import shmreplay as sr

demos, buffer = (sr.ReplayBuffer(8, {"x": sr.Field()}) for _ in range(2))
demos.add(x=5)
attached = sr.ReplayBuffer.attach(os.environ.setdefault("BUFFER", buffer.name))

class Agent:
    def __reduce__(self):
        return sr.ReplayBuffer, (8, {"x": sr.Field()})

def collect(collector, own):
    own.add(x=1)
    attached.add(x=demos.sample(1)["x"][0])
    sr.ReplayBuffer(8, {"x": sr.Field()}).add(x=1)
    buffer.add(x=1)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=collect, args=(None, Agent()))
    process.start(), process.join()
    with sr.Collectors(collect, 1, args=(Agent(),)) as collectors:
        try:
            collectors.join(90)
        finally:
            print(buffer.latest()["x"])
"""

DECORATED = """
import functools
import shmreplay as sr

def tagged(function):
    @functools.wraps(function)
    def wrapper(collector):
        print("tag", end=" ")
        function(collector)
    return wrapper

@tagged
def first(collector):
    print("first")

def second(collector):
    print("second")

def third(collector):
    print("third")

def main():
    global third
    third = tagged(third)
    with sr.Collectors(lambda me: [each(me) for each in (first, second, third)], 1) as collectors:
        collectors.join(90)
    import jobs
    jobs.collect = tagged(jobs.collect)
    with sr.Collectors(jobs.collect, 1) as collectors:
        collectors.join(90)

if __name__ == "__main__":
    second = tagged(second)
    main()
"""

GUARDED = """
import os
import shmreplay as sr

HOME, STEPS = os.getpid(), (step for step in range(3))  # No generator can be pickled.
scale = 1

class Policy:
    pass

def is_at_home():
    return os.getpid() == HOME and next(STEPS) == 0

def redefined():
    return "old"

if __name__ == "__main__":
    scale = 3

    class Greedy(Policy):
        pass

    def redefined():
        return "new"

    def collect(collector, policy):
        kinds = isinstance(policy, Policy), isinstance(policy, Greedy)
        print(is_at_home(), scale, kinds, redefined())

    with sr.Collectors(collect, 1, args=(Greedy(),)) as collectors:
        collectors.join(90)
"""

OWN_MODULES = """
import sys
import shmreplay as sr
import project.envs.maze
from project import settings

assert not {"dill", "multiprocess", "shmreplay.collectors.signals"} & set(sys.modules)

def is_even(n):
    return n == 0 or is_odd(n - 1)

def is_odd(n):
    return n > 0 and is_even(n - 1)

def collect(collector):
    print(type(collector) is sr.Collector, project.envs.maze.NAME, settings.FORMAT.size, is_odd(7))

with sr.Collectors(collect, 1) as collectors:
    collectors.join(90)
"""

OWN_PROGRAM = """
import time
import numpy as np
import shmreplay as sr

buffer = sr.ReplayBuffer.attach("rows", directory=".", timeout=90)
weights = sr.SharedWeights.attach("policy", directory=".", timeout=90)
policy = {"w": np.zeros(())}
while policy["w"] < 3:
    if weights.pull(policy):
        buffer.add(x=policy["w"], version=weights.version)
    time.sleep(0.002)
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(source, way="file"):
        (tmp_path / "program.py").write_text(source)
        arguments = {"file": ["program.py"], "command": ["-c", source], "stdin": ["-"]}[way]
        with open(tmp_path / "program.py") as stdin:
            program = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=tmp_path,
                env=os.environ
                | {"PYTHONPATH": str(Path(__file__).parents[1]) + os.pathsep + SOURCE},
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
                # A test run in the background would pass on an ignored Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        started.append(program)
        return program

    yield start
    for program in started:
        with program:
            program.kill()
        for block in blocks_of(program):
            block.unlink(missing_ok=True)


def blocks_of(program):
    return list(Path(names.SHARED_MEMORY).glob(f"{names.PREFIX}{program.pid}-*"))


def family_of(program):
    """The processes that the program names, and every other one beneath it."""
    assert select.select([program.stdout], [], [], PATIENCE)[0]
    reported = json.loads(program.stdout.readline())
    assert len(blocks_of(program)) == 2
    return {*reported, *jobs.descendants([program.pid])}


def test_ctrl_c_leaves_no_process_and_no_block(start, tmp_path):
    program = start(FAMILY)
    family = family_of(program)

    os.killpg(program.pid, signal.SIGINT)  # As a terminal does.
    _, errors = program.communicate(timeout=PATIENCE)

    assert program.returncode == -signal.SIGINT
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert (tmp_path / "finally-0").exists() and not blocks_of(program)
    wait_until(lambda: not any(map(is_running, family)))


def test_ctrl_c_while_collectors_start_is_as_clean(start):
    program = start(
        FAMILY.replace('jobs.next_reports(collectors, 1)[0]["pids"]', "collectors.pids")
    )
    family = family_of(program)

    os.killpg(program.pid, signal.SIGINT)
    _, errors = program.communicate(timeout=PATIENCE)

    assert errors.count("Traceback") == 1 and not blocks_of(program)
    wait_until(lambda: not any(map(is_running, family)))


def test_nothing_outlives_a_killed_parent(start, tmp_path):
    program = start(FAMILY)
    family = family_of(program)

    program.kill()

    wait_until(lambda: not any(map(is_running, family)))
    assert (tmp_path / "finally-0").exists()
    wait_until(lambda: not blocks_of(program))


@pytest.mark.parametrize("way", ["command", "stdin", "file"])
def test_functions_of_the_main_module_work_with_or_without_a_file(start, way):
    program = start(NOTEBOOK + "if __name__ == '__main__':\n    main()", way)

    assert program.communicate(timeout=PATIENCE) == ("[9.]\n", "")


def test_a_script_without_a_main_guard_is_told_so(start):
    program = start(NOTEBOOK + "main()")

    _, errors = program.communicate(timeout=PATIENCE)

    assert "CollectorError" in errors and "__main__" in errors.splitlines()[-1]
    assert not blocks_of(program)


def test_a_write_to_a_buffer_that_a_child_made_by_importing_the_script_raises(start):
    output, errors = start(GLOBALS).communicate(timeout=PATIENCE)

    assert output == "[5. 5.]\n" and "CollectorError" in errors
    assert len(re.findall(r"buffer.add\(x=1\)\n(?s:.*?)made its own buffer.*args", errors)) == 2


def test_weights_that_a_targets_module_makes_at_its_import_are_refused_too(start, tmp_path):
    (tmp_path / "jobs.py").write_text(
        "import numpy as np, shmreplay as sr\n"
        "weights = sr.SharedWeights({'w': 1.0})\n"
        "def collect(collector): weights.pull({'w': np.zeros(())})"
    )
    source = "import jobs\nwith jobs.sr.Collectors(jobs.collect, 1) as run: run.join(90)"

    assert "made its own weights" in start(source, "command").communicate(timeout=PATIENCE)[1]


def test_a_decorator_is_never_dropped(start, tmp_path):
    (tmp_path / "jobs.py").write_text("def collect(collector): print('bare')")

    output, errors = start(DECORATED).communicate(timeout=PATIENCE)

    assert output == "tag first\ntag second\ntag third\n" and "a name of its own" in errors


def test_the_collectors_side_imports_neither_torch_nor_gymnasium(start):
    assert start(LIGHT).communicate(timeout=PATIENCE) == ("[5.] [{'modules': []}] []\n", "")


def test_code_under_the_guard_travels_and_code_outside_it_keeps_the_collectors_globals(start):
    assert start(GUARDED).communicate(timeout=PATIENCE) == ("True 3 (True, True) new\n", "")


def test_a_notebooks_modules_are_imported_by_name_and_dill_only_when_needed(start, tmp_path):
    (tmp_path / "project" / "envs").mkdir(parents=True)
    (tmp_path / "project" / "envs" / "maze.py").write_text("NAME = 'maze'")
    (tmp_path / "project" / "settings.py").write_text("import struct\nFORMAT = struct.Struct('q')")

    assert start(OWN_MODULES, "command").communicate(timeout=PATIENCE) == ("True maze 8 True\n", "")


def test_sigterm_to_the_group_ends_a_program_with_143_and_leaves_nothing(start, tmp_path):
    program = start(FAMILY)
    family = family_of(program)

    os.killpg(program.pid, signal.SIGTERM)
    _, errors = program.communicate(timeout=PATIENCE)

    assert (program.returncode, errors) == (143, "")
    assert (tmp_path / "finally-0").exists() and not blocks_of(program)
    wait_until(lambda: not any(map(is_running, family)))


def test_a_collector_that_is_its_own_program_gets_a_restarted_learners_weights(start, tmp_path):
    def first_learner():
        fields = {"x": sr.Field(), "version": sr.Field()}
        buffer = sr.ReplayBuffer(8, fields, name="rows", directory=tmp_path, persist=True)
        weights = sr.SharedWeights({"w": 1.0}, name="policy", directory=tmp_path)
        buffer.wait(1, PATIENCE)
        weights.publish({"w": 2.0})
        buffer.wait(2, PATIENCE)
        os.kill(os.getpid(), signal.SIGKILL)

    collector = start(OWN_PROGRAM)
    with Child(first_learner) as learner:
        assert learner.join() == -signal.SIGKILL

    with (
        sr.ReplayBuffer.attach("rows", directory=tmp_path) as buffer,
        sr.SharedWeights({"w": 3.0}, name="policy", directory=tmp_path),
    ):
        assert collector.communicate(timeout=PATIENCE) == ("", "")
        rows = buffer.latest()
        assert rows["x"].tolist() == [1, 2, 3] and rows["version"].tolist() == [1, 2, 1]
