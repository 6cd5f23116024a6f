"""The sections of the benchmark. Each module has a `measure(run)`."""

DEFAULT = (
    "small",
    "concurrent",
    "atari",
    "sequences",
    "nstep",
    "channels",
    "scaling",
    "writers",
    "loader",
    "recording",
    "startup",
    "memory",
    "transfer",
)
OPT_IN = ("million",)
ALL = DEFAULT + OPT_IN
