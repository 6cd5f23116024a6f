"""The worker whose start the `startup` section times: its arguments are `NAME [learn]`.

It prints a line once its first row is in, and at the end how many functions Numba compiled.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba.core import event


def zeros(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: zeros(field) if isinstance(field, Mapping) else np.zeros(field.shape, field.dtype)
        for name, field in fields.items()
    }


def main(name: str, learn: bool) -> None:
    with event.install_recorder("numba:compile") as compiles:
        import shmreplay as sr  # Here, so that what compiles on import is counted.

        buffer = sr.ReplayBuffer.attach(name)
        buffer.add(zeros(buffer.fields))
        print("added", flush=True)
        if learn:
            buffer.update_priorities(buffer.sample(4).ids, np.ones(4))
    print(sum(record.is_start for _, record in compiles.buffer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], learn=sys.argv[2:] == ["learn"])
