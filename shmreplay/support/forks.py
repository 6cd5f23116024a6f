"""Calls around `fork`. Windows has none, and the package must still import there."""

import os

register_at_fork = getattr(os, "register_at_fork", lambda **hooks: None)
