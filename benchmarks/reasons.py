"""Why a target may be missed, as far as that is known. The report shows it only beside a miss."""

import re

from benchmarks.results import Target

UNKNOWN = "Not known."

# By a pattern for the start of "work: measure".
REASONS = {
    "small, prioritized sample and update 32:": (
        "Half of so small a draw and update is Python, around five kernel calls."
    ),
    "small, prioritized sample and update 256:": (
        "Four fifths are in the kernels, and half of that is the way down the sum tree."
    ),
    "small, time added to a gradient step": (
        "The step leaves the caches cold, so each line of Python and each row takes several times "
        "as long as in a tight loop."
    ),
    r"small, \d+ rows as tensors": (
        "Torch makes a new tensor for each field and for the weights, whatever their size."
    ),
    r"small, .* windows .*, at rest": (
        "TorchRL then has its episode boundaries cached, and its episodes lie side by side. In "
        "shmreplay they alternate with those of 15 other envs, so each row is a cache miss."
    ),
    r"small, .* windows .* across episodes": (
        "flashbax keeps each env's steps side by side. shmreplay has to find each next row, and "
        "then waits for its memory."
    ),
    "writer and learner at once, rows in": (
        "With a local buffer cpprb takes its lock a seventh as often, and its rows show that much "
        "later."
    ),
    r"compressed, mean .*: sample": (
        "Unpacking takes a store for each 4 bytes that differ from the key frame, and busy games "
        "have hundreds of those in a frame."
    ),
    r".*, saving ": (
        "Each byte is summed twice, for its zip member and for the whole file, and finding each "
        "row's frames comes on top of the write."
    ),
    r"Loader, Atari .*: times less with the cache": (
        "The host still draws the rows, looks up every frame, copies the new ones and calls torch."
    ),
    r"Loader, Atari .*: times as fast with threads": (
        "Only the copying is shared, and it is bound by the memory's speed."
    ),
    "Mix,": "Each buffer has its own calls from Python.",
    "n-step,": "It reads six cache lines where a single step reads three, and does little else.",
    "Recorder,": (
        "It copies each observation and compares every frame, so that no env or caller can make it "
        "store a wrong one."
    ),
}


def why_missed(target: Target) -> str:
    name = f"{target.work}: {target.measure}"
    return next((why for start, why in REASONS.items() if re.match(start, name)), UNKNOWN)
