"""All Numba code. Kernels take addresses and tables, so one compilation serves every schema."""

from shmreplay.kernels import words, write


def warm_up() -> None:
    """Put the collectors' kernels into the cache, so that many workers need not each compile."""
    for kernel in (write.write_rows, words.load_word, words.store_word, words.fence):
        kernel.run  # noqa: B018
