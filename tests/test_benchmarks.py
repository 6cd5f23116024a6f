"""The benchmark harness works and reports honestly. Nothing here depends on speed."""

import json
import os
import queue
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import shmreplay as sr
from benchmarks import archive, machine, reasons, report, sizes, tapes, timing
from benchmarks.__main__ import measure, parse
from benchmarks.libraries import settings
from benchmarks.libraries.contender import touch
from benchmarks.libraries.ours import fields_of
from benchmarks.libraries.settings import CPPRB, CPPRB_MP, DRAW, OURS, PEERS, SB3
from benchmarks.results import Conditions, Figure, Results, Target, Visit
from benchmarks.run import FASTEST_PEER, Run
from benchmarks.sections import queues, startup, tensors, writers

ROOT = Path(__file__).parents[1]

# None in sys.modules makes an import fail, whether or not the library is installed.
WITHOUT_SOME_PEERS = (
    "import sys; sys.modules.update(cpprb=None, tianshou=None, torchrl=None);"
    "from benchmarks.__main__ import main; main()"
)


def quick_run(folder, *arguments):
    command = [sys.executable, "-c", WITHOUT_SOME_PEERS, "--quick", "--output", folder, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((folder / "results.json").read_text())


def test_peer_that_cannot_run_is_listed_with_its_reason(tmp_path):
    printed, results = quick_run(tmp_path, "small")

    reason = results["not_run"][CPPRB]
    assert "ModuleNotFoundError" in reason and "cpprb" in reason
    assert reason in printed
    assert reason in (tmp_path / "results.md").read_text()
    assert {figure["library"] for figure in results["figures"]} == {OURS, SB3}
    verdicts = {target["measure"]: target["met"] for target in results["targets"]}
    assert verdicts["times as fast as cpprb multi-process"] is None
    assert verdicts["times as fast as Stable-Baselines3"] in (True, False)
    assert results["conditions"]["versions"]["numpy"] == np.__version__
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def noise_tape(length):
    """Sliding stacks like Pong's but small, since loading 16 emulators takes seconds."""
    frames = np.random.default_rng(0).integers(0, 256, (tapes.ENVS, length + 4, 16, 16), np.uint8)
    steps = [
        step | {"obs": frames[:, t : t + 4], "next_obs": frames[:, t + 1 : t + 5]}
        for t, step in enumerate(tapes.small(length).steps)
    ]
    return tapes.Tape(steps, stack_axis=0)


@pytest.mark.parametrize(
    "section",
    [
        "tensors",
        "queues",
        "channels",
        "concurrent",
        "atari",
        "sequences",
        "nstep",
        "scaling",
        "loader",
        "memory",
        "compression",
        "goals",
        "disk",
    ],
)
def test_section_measures_shmreplay_alone(monkeypatch, section):
    monkeypatch.setattr(tapes, "pong", noise_tape)
    monkeypatch.setattr(tapes, "atari", lambda game, length: noise_tape(length))
    monkeypatch.setattr(os, "sync", lambda: None)

    results = measure(section, quick=True, alone=True)

    assert list(results.sections) == [section]
    assert results.not_run == {}
    assert results.figures[0].library == OURS and results.figures[0].spread.median > 0
    assert not {figure.library for figure in results.figures} & set(PEERS)
    assert all(target.met is not None for target in results.targets)
    assert all(target.met for target in results.targets if target.limit == 0)


def test_sections_merge_and_a_rerun_replaces_only_its_own(tmp_path):
    def save(section, day, microseconds, quick=False):
        figures = [Figure(section, OURS, "", "µs", [microseconds])]
        targets = [Target(section, "µs", figures[0].spread, limit=2)]
        visits = {section: Visit(f"2000-01-0{day}", 1.0)}
        results = Results(Conditions(quick=quick), figures, targets, sections=visits)
        archive.save(tmp_path, section, results)

    save("loader", 1, 1.0, quick=True)
    save("atari", 2, 1.0)
    save("small", 3, 1.0)
    save("small", 4, 3.0)
    whole = archive.combine(tmp_path)

    verdicts = [(target.work, target.met) for target in whole.targets]
    assert verdicts == [("small", False), ("atari", True)]
    assert list(whole.not_run) == ["section loader"]


def test_unknown_section_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit):
        parse(["smal"])

    assert "choose from tensors, small" in capsys.readouterr().err


def test_missed_floor_is_judged_against_the_best_setting_and_shown(tmp_path):
    run = Run(sizes.QUICK)
    figures = [
        Figure("draw", OURS, "", "µs", [10, 10, 10]),
        Figure("draw", CPPRB, "slow", "µs", [90, 90, 90]),
        Figure("draw", CPPRB, "fast", "µs", [20, 30, 400]),
        Figure("draw", "one plain copy", "", "µs", [1, 1, 1]),
    ]

    run.hold_speedup(figures, 4, FASTEST_PEER)
    report.write_markdown(run.results, tmp_path / "results.md")

    (target,) = run.results.targets
    assert (target.value.median, target.against, target.met) == (3, "cpprb (fast)", False)
    assert "| ≥ 4 | MISSED |" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_report_lists_only_the_missed_targets_with_what_is_known_of_why():
    run = Run(sizes.QUICK)
    for work, limit in ("Recorder, slow", 2), ("Recorder, quick", 4), ("a new kind of work", 2):
        run.record(work, "%", [3], limit)

    missed = report.markdown(run.results).partition("## Missed targets")[2]

    assert f"| Recorder, slow | % | 3 | ≤ 2 | {reasons.REASONS['Recorder,']} |" in missed
    assert f"| a new kind of work | % | 3 | ≤ 2 | {reasons.UNKNOWN} |" in missed
    assert "quick" not in missed


def test_added_time_counts_bursts_and_a_slower_step_but_no_drift_or_stall():
    base = np.array([[1000, 2000, 1500, 900]] * 2)
    inside = np.array([[0, 0, 0, 80], [20, 20, 20, 20]])
    slower = np.array([[30, 30, 5000, 30], [-40, -40, -40, -40]])

    assert tensors.added(np.stack([inside, base + slower], -1), base) == [50, 20]


def test_work_that_a_turn_leaves_to_a_thread_is_waited_for_and_counted(monkeypatch):
    naps = []
    monkeypatch.setattr(timing, "sleep", naps.append)
    monkeypatch.setattr(timing, "thread_time", lambda: 1)
    monkeypatch.setattr(timing, "process_time", iter([5, 6, 8, 8]).__next__)

    assert timing.background_seconds() == 3
    assert len(naps) == 3


@pytest.mark.parametrize(
    ("write", "put", "messages"),
    [(queues.extend_unrolls, queues.put_unrolls, 32), (queues.add_steps, queues.put_steps, 2)],
)
def test_reader_and_queue_deliver_the_same_unrolls(write, put, messages):
    tape, pipe = tapes.small(sizes.QUICK.small_steps), queue.Queue()
    with sr.ReplayBuffer(4096, fields_of(tape)) as buffer, buffer.reader(queues.UNROLL) as reader:
        next(write(tape, buffer))()
        next(put(tape, pipe))()

        taken, got = touch(reader.take(queues.BATCH, timeout=0)), queues.get_batch(pipe, messages)

        assert reader.available() == 0 and pipe.empty()
    np.testing.assert_equal(taken, got)


def test_higher_rate_and_lower_cost_are_the_better_ones():
    run = Run(sizes.QUICK)
    rates = [Figure("in", OURS, "", "rows/s", [50]), Figure("in", CPPRB, "", "rows/s", [10])]
    cheap, dear = Figure("draw", OURS, "1M", "µs", [10]), Figure("draw", OURS, "10M", "µs", [40])

    run.hold_speedup(rates, 5, CPPRB)
    run.hold_cost(dear, cheap, limit=3)

    verdicts = [(target.value.median, target.met) for target in run.results.targets]
    assert verdicts == [(5, True), (4, False)]


def test_rounds_are_interleaved_and_the_first_is_not_counted():
    order = []

    def turn(name):
        order.append(name)
        return order.count(name)

    rounds = timing.interleave({name: lambda name=name: turn(name) for name in "abc"}, rounds=2)

    assert rounds == {name: [2, 3] for name in "abc"}
    assert [sorted(order[start : start + 3]) for start in (0, 3, 6)] == [list("abc")] * 3


def test_looped_tape_is_unbroken_streams_that_fill_the_buffer():
    tape = tapes.small(sizes.QUICK.small_steps)

    with closing(settings.SHARED[0].build(tape, 10_000, prioritized=True)) as ours:
        stats = ours.buffer.stats()

    assert stats["added"] == 2 * len(tape.steps) * tapes.ENVS
    assert (stats["size"], stats["breaks"], stats["episodes"]) == (10_000, 0, 2 * 3 * tapes.ENVS)


@pytest.mark.parametrize(
    "setting",
    [
        setting
        for setting in dict.fromkeys(
            settings.SMALL_UNIFORM + settings.TENSORS + settings.SB3_AND_ADAPTER[:1]
        )
        if DRAW in setting.uses
    ],
    ids=lambda setting: f"{setting.adapter} {setting.name}",
)
def test_every_contender_draws_the_rows_of_the_tape(setting):
    tape = tapes.small(sizes.QUICK.small_steps)
    try:
        contender = setting.build(tape, 2048, prioritized=False)
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    actions = {
        obs.tobytes(): action
        for step in tape.steps
        for obs, action in zip(step["obs"], step["action"], strict=True)
    }

    with closing(contender):
        batches = [contender.sampler(64)()]
        if setting in settings.TENSORS:
            batches.append(contender.tensor_sampler(64)())
            assert [type(field) for field in batches[1]] == [torch.Tensor] * 6

    for batch in batches:
        obs, _, action, *_ = map(np.asarray, batch)
        assert len(obs) == 64
        np.testing.assert_array_equal(action, [actions[row.tobytes()] for row in obs])


@pytest.mark.parametrize("setting", settings.FEEDING, ids=lambda setting: setting.adapter)
def test_every_feed_gives_the_learner_the_same_shapes_and_applies_its_priorities(setting):
    tape = tapes.small(sizes.QUICK.small_steps)
    try:
        contender = setting.build(tape, 2048, prioritized=True)
    except ModuleNotFoundError as error:
        pytest.skip(str(error))

    with closing(contender), contender.feed(8) as (fetch, update):
        ids, batch, weights = fetch()
        update(ids, torch.full((8,), 1e15))
        *_, (later, _, _) = (fetch() for _ in range(100))  # Past any that were drawn ahead.

    assert {name: batch[name].shape for name in batch} == {
        name: (8, *value.shape) for name, value in tape.example.items()
    }
    assert weights.shape == (8,) and set(later) <= set(ids)


def test_local_buffer_hands_every_row_to_the_shared_one_in_order():
    pytest.importorskip("cpprb")
    tape = tapes.small(sizes.QUICK.small_steps)
    contender = settings.CONCURRENT[-1].build(tape, 2048, prioritized=True)
    contender.buffer.clear()

    sizes_seen = []
    for step in tape.steps[:14]:
        contender.step_adder(step)()
        sizes_seen.append(contender.buffer.get_stored_size())

    assert sizes_seen == [0] * 6 + [112] * 7 + [224]
    expected = np.concatenate([step["obs"] for step in tape.steps[:14]])
    np.testing.assert_array_equal(contender.buffer.get_all_transitions()["obs"], expected)


def test_writer_and_learner_meet_cpprb_with_and_without_a_local_buffer():
    pytest.importorskip("cpprb")

    results = measure("concurrent", quick=True, alone=False)

    peers = [figure.setting for figure in results.figures if figure.library == CPPRB_MP]
    assert peers == ["", "local buffer"] * 2


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100", "pod/cpu.max": "250 100"}, 3),
        ("0::/", {"cpu.max": "max 100"}, 64),
        ("2:cpu,cpuacct:/box", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cores_are_kept_to_the_quota(monkeypatch, tmp_path, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    assert machine.cores() == cores


def test_writers_go_up_to_the_cores_but_not_beyond_the_memory():
    assert writers.counts_for(2, float("inf")) == [1, 2, 4, 8]
    assert writers.counts_for(24, 2**40) == [1, 2, 4, 8, 16, 24]
    assert writers.counts_for(24, 6 * writers.WRITER_BYTES) == [1, 2, 4, 6]
    assert writers.counts_for(24, 0) == [1, 2]


def test_preparing_the_cold_start_cannot_fill_its_numba_cache(monkeypatch, tmp_path):
    prepared = []
    monkeypatch.setattr(subprocess, "run", lambda *_, env, **__: prepared.append(env))

    timed = startup.fresh_install(tmp_path)

    assert prepared[0]["NUMBA_CACHE_DIR"] != timed["NUMBA_CACHE_DIR"]
    assert prepared[0]["PYTHONPYCACHEPREFIX"] == timed["PYTHONPYCACHEPREFIX"]


def test_torchrl_meets_atari_at_every_setting_that_it_has_for_small_rows():
    def of_torchrl(lineup):
        return {setting.name for setting in lineup if setting.library == settings.TORCHRL}

    assert of_torchrl(settings.ATARI) == of_torchrl(settings.SMALL_PRIORITIZED)
