"""Calls around `fork`. Windows has none, and the package must still import there."""

import os
import threading

register_at_fork = getattr(os, "register_at_fork", lambda **hooks: None)

# No thread forks while another holds this, to open what a child must find listed and let go of.
held_off = threading.RLock()
register_at_fork(
    before=held_off.acquire, after_in_parent=held_off.release, after_in_child=held_off.release
)
