"""Messages to the user. Anybody can choose a name or a path, so it must stay text in one."""

import os
import shlex
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return text if text.isprintable() else ascii(text)


def command(*words: str) -> str:
    """A command that a shell would split into these words."""
    return printable(shlex.join(words))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside shmreplay."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
