"""The sections of the benchmark. Each module has a `measure(run)`."""

DEFAULT = (
    "tensors",
    "small",
    "queues",
    "concurrent",
    "atari",
    "sequences",
    "compression",
    "goals",
    "nstep",
    "channels",
    "scaling",
    "writers",
    "loader",
    "recording",
    "startup",
    "memory",
    "disk",
    "recovery",
    "transfer",
)
OPT_IN = ("million", "scenes")
ALL = DEFAULT + OPT_IN
