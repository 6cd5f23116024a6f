"""Every setting at which a library is measured. A library is judged by its fastest."""

import importlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.libraries.contender import Contender
from benchmarks.tapes import Tape

OURS = "shmreplay"
CPPRB = "cpprb"
CPPRB_MP = "cpprb multi-process"
SB3 = "Stable-Baselines3"
TIANSHOU = "Tianshou"
TORCHRL = "TorchRL"
FLASHBAX = "flashbax"
SB3_EXTRA = "sb3-extra-buffers"
PLAIN_TENSORS = "plain tensors"
QUEUE = "multiprocessing.Queue"
PEERS = (CPPRB, CPPRB_MP, SB3, SB3_EXTRA, TIANSHOU, TORCHRL, FLASHBAX, PLAIN_TENSORS, QUEUE)

# What a setting is fit for: adding one row, adding a step of every environment, and drawing.
ROW, STEP, DRAW = "row", "step", "draw"


@dataclass(frozen=True, eq=False)
class Setting:
    library: str
    name: str
    adapter: str  # "module.Class" in this package; imported only when needed.
    uses: tuple[str, ...] = (ROW, STEP, DRAW)
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, tape: Tape, capacity: int, prioritized: bool) -> Contender:
        module, _, name = self.adapter.partition(".")
        adapter = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return adapter(tape, capacity, prioritized, **self.options)

    def label(self, prioritized: bool) -> str:
        details = filter(None, [self.name, "prioritized" if prioritized else "uniform"])
        return f"{self.library} ({', '.join(details)})"


_OURS = Setting(OURS, "", "ours.Ours")
_CPPRB_MP = Setting(CPPRB_MP, "", "cpprb.MultiProcess")
_CPPRB = Setting(CPPRB, "", "cpprb.Plain")
_CPPRB_NEXT_OF = Setting(CPPRB, "next_of", "cpprb.Compressed", (ROW, DRAW))
_SB3 = Setting(SB3, "", "sb3.StableBaselines3", (STEP, DRAW))
_lean_sb3 = partial(Setting, SB3, "optimize_memory_usage", "sb3.Lean")
_TORCHRL = (
    Setting(TORCHRL, "TensorDict", "torchrl.TorchRL"),
    Setting(TORCHRL, "dict", "torchrl.TorchRL", options={"tensordict": False}),
)

SHARED = (_OURS, _CPPRB_MP)

CONCURRENT = (*SHARED, Setting(CPPRB_MP, "local buffer", "cpprb.LocalBuffer"))

SMALL_PRIORITIZED = (
    *SHARED,
    _CPPRB,
    _CPPRB_NEXT_OF,
    Setting(TIANSHOU, "", "tianshou.Single", (ROW, DRAW)),
    *_TORCHRL,
    Setting(FLASHBAX, "jit", "flashbax.Items", (DRAW,)),
)

SMALL_UNIFORM = (
    *SMALL_PRIORITIZED,
    Setting(TIANSHOU, "vector", "tianshou.Vector", (STEP,)),
    _SB3,
    _lean_sb3((STEP, DRAW)),
    _lean_sb3((ROW,), {"envs": 1}),
)

FEEDING = (_OURS, _CPPRB, _CPPRB_NEXT_OF)

TENSORS = (*FEEDING, *_TORCHRL, Setting(PLAIN_TENSORS, "", "plain_tensors.PlainTensors", (DRAW,)))

SB3_AND_ADAPTER = (Setting(OURS, "", "sb3.Adapter", (DRAW,)), _SB3, _lean_sb3((DRAW,)))

ATARI = (
    *SHARED,
    _CPPRB,
    Setting(CPPRB, "next_of, stack_compress", "cpprb.Compressed", (DRAW,)),
    Setting(CPPRB, "compressed, a buffer per env", "cpprb.CompressedPerEnv", (STEP,)),
    _lean_sb3((STEP,)),
    Setting(TIANSHOU, "whole stacks", "tianshou.Vector"),
    Setting(TIANSHOU, "save_only_last_obs", "tianshou.Vector", options={"frames_once": True}),
    *_TORCHRL,
)

SLICES = (
    Setting(TORCHRL, "SliceSampler", "torchrl.Slices", (DRAW,)),
    Setting(TORCHRL, "SliceSampler, compiled", "torchrl.Slices", (DRAW,), {"compiled": True}),
)

TRAJECTORIES = (Setting(FLASHBAX, "jit", "flashbax.Trajectories", (DRAW,)),)

COMPRESSING = (
    Setting(SB3_EXTRA, "zstd", "compressing.ExtraBuffers", (DRAW,)),
    Setting(TORCHRL, "CompressedListStorage, zstd", "compressing.CompressedList", (DRAW,)),
)
