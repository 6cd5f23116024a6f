"""The sections of the benchmark. Each module has a `measure(run)`."""

DEFAULT = (
    "small",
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
    "release",
    "transfer",
)
OPT_IN = ("million", "scenes")
ALL = DEFAULT + OPT_IN
