"""How large the workloads are and how long they are timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    small_rows: int
    atari_rows: int
    capacities: tuple[int, ...]  # Each ten times the one before.
    memory_rows: int
    million_rows: int
    compressed_rows: int
    compressed_peer_rows: int  # They fill slowly, and a smaller buffer only favours them.
    small_steps: int  # The lengths of the tapes.
    pong_steps: int
    long_pong_steps: int  # In a full run, enough for random play to finish a game.
    learner_batch: int  # Of Atari rows, for a real gradient step.
    sent_batches: int  # Of unrolls, by each writer in a turn.
    rounds: int
    turns_per_round: int  # Where a figure is a small difference of times.
    turn_seconds: float  # One contender's share of a round.
    long_turn_seconds: float  # The same where processes or threads need time to settle.


FULL = Sizes(
    small_rows=1_000_000,
    atari_rows=40_000,
    capacities=(10_000, 100_000, 1_000_000, 10_000_000),
    memory_rows=200_000,
    million_rows=1_000_000,
    compressed_rows=100_000,
    compressed_peer_rows=19_200,
    small_steps=1024,
    pong_steps=256,
    long_pong_steps=1200,
    learner_batch=512,
    sent_batches=64,
    rounds=11,
    turns_per_round=32,
    turn_seconds=0.04,
    long_turn_seconds=0.25,
)

QUICK = Sizes(
    small_rows=4_000,
    atari_rows=1_024,
    capacities=(2_000, 20_000),
    memory_rows=2_000,
    million_rows=4_000,
    compressed_rows=1_024,
    compressed_peer_rows=1_024,
    small_steps=384,
    pong_steps=64,
    long_pong_steps=64,
    learner_batch=4,
    sent_batches=6,
    rounds=2,
    turns_per_round=1,
    turn_seconds=0.001,
    long_turn_seconds=0.03,
)
