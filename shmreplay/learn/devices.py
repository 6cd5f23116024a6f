"""From a loader's `device` to its way of getting there."""

import torch

from shmreplay.learn.cuda import CudaTransfer
from shmreplay.learn.tensors import TensorTransfer


def transfer_to(device: torch.device | str | int | None) -> TensorTransfer:
    """Call it in the user's thread: the current device is per thread."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be 'numpy' or a torch device such as 'cpu' or 'cuda:0', got {device!r}, "
            f"of which torch says: {str(error).splitlines()[0]:.100}"
        ) from error
    if device.type != "cuda":
        return TensorTransfer(device)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"device is '{device}', but torch sees {count} CUDA devices. "
            "Leave device out to use CUDA if there is one, and the CPU otherwise."
        )
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return CudaTransfer(device)
