"""Compressed frames beside plain ones on twelve games and on noise, and beside peers."""

from contextlib import closing
from operator import methodcaller

import numpy as np

from benchmarks import tapes
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import COMPRESSING, DRAW, OURS, SB3_EXTRA, TORCHRL
from benchmarks.results import Figure, Spread, Target
from benchmarks.run import Run
from benchmarks.sections.atari import add_fresh_steps
from benchmarks.tapes import Tape

GAMES = (
    *("battle_zone", "beam_rider", "breakout", "double_dunk", "enduro", "ms_pacman"),
    *("name_this_game", "phoenix", "pong", "qbert", "seaquest", "space_invaders"),
)
BYTES = "bytes per row"
BYTE_LIMITS = {"pong": 750, "ms_pacman": 1000}  # These two also meet the peers.
# For each piece of work: its calls, and how fast it must be beside plain frames.
WORK = {
    "sample 32": (methodcaller("sample", 32), 0.85),
    "sample 512": (methodcaller("sample", 512), 0.7),
    "add 16 envs": (add_fresh_steps, 0.6),
}


def measure(run: Run) -> None:
    sizes, speeds, steps = [], [], run.sizes.long_pong_steps
    for game in GAMES:
        tape = tapes.pong(steps) if game == "pong" else tapes.atari(game, steps)  # Pong is cached.
        row_bytes, speed = compare(run, game, tape, BYTE_LIMITS.get(game))
        sizes.append(row_bytes)
        speeds.append(speed)
    work = f"compressed, mean of {len(GAMES)} games"
    run.record(work, BYTES, [np.mean(sizes)], limit=1450)
    for (name, (_, floor)), rounds in zip(WORK.items(), np.mean(speeds, axis=0), strict=True):
        times = f"{name}, times as fast as plain frames"
        run.results.targets.append(Target(work, times, Spread.of(rounds), floor=floor))

    shape = tapes.ENVS, run.sizes.pong_steps, 84, 84
    noise = tapes.of_film(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    compare(run, "noise", noise, most_of_plain=1.15)


def compare(
    run: Run, name: str, tape: Tape, limit: float | None = None, most_of_plain: float | None = None
) -> tuple[float, list[np.ndarray]]:
    """Bytes per row, and for each piece of work how many times as fast it is in each round."""
    capacity = run.sizes.compressed_rows
    with (
        closing(Ours(tape, capacity, True)) as plain,
        closing(Ours(tape, capacity, True, compress=True)) as packed,
    ):
        packed.fill_by_steps(capacity)  # A second lap, in which memory is reused.
        row_bytes = packed.buffer.nbytes / len(packed.buffer)
        run.record(f"compressed, {name}", BYTES, [row_bytes], limit)
        share = packed.buffer.nbytes / plain.buffer.nbytes
        run.record(f"compressed, {name}", "times the plain memory", [share], most_of_plain)
        if name in BYTE_LIMITS:
            _meet_peers(run, name, packed, row_bytes)
        speeds = []
        for work, (calls, _) in WORK.items():
            ways = {"compressed": calls(packed), "plain": calls(plain)}
            ours, theirs = run.measure_ours(f"compressed, {name}, {work}", ways)
            speeds.append(np.divide(theirs.rounds, ours.rounds))
    return row_bytes, speeds


def _meet_peers(run: Run, game: str, packed: Ours, row_bytes: float) -> None:
    capacity = run.sizes.compressed_peer_rows
    with run.lineup(COMPRESSING, packed.tape, capacity, prioritized=False) as lineup:
        sizes = {(OURS, ""): row_bytes} | {(x.library, x.name): lineup[x].row_bytes for x in lineup}
        run.results.figures += [
            Figure(f"compressed {game}, memory", *who, BYTES, [size]) for who, size in sizes.items()
        ]
        for size in (32, 512):
            turns = {(OURS, ""): run.turn(packed.sample(size))}
            turns |= run.turns(lineup, DRAW, methodcaller("sample", size))
            figures = run.measure(f"compressed {game}, sample {size}", turns)
            for peer in (SB3_EXTRA, TORCHRL):
                run.hold_speedup(figures, 5, peer)
