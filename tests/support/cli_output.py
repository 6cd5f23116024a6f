"""Reading what a command printed, and what it left in a directory."""

import os
import select
import time


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def names_in(folder):
    return {file.removeprefix("shmreplay.") for file in os.listdir(folder)}


def read_until(descriptor, wanted):
    seen, deadline = b"", time.monotonic() + 120
    while wanted not in seen:
        assert select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += (more := os.read(descriptor, 4096))
        assert more, seen
    return seen
