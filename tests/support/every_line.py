"""Running a signal handler's code before each line of a call in turn."""

import itertools
import os
import sys

import shmreplay

_PACKAGE = os.path.dirname(shmreplay.__file__)


def interrupt():
    raise KeyboardInterrupt


def at_every_line(handler):
    """Yield `run(call, *args)` for each line of shmreplay's that the call passes, and once more.

    `run` calls `handler()` before that line. It returns the call's result, or `None` after Ctrl-C.
    """

    def trace(frame, event, argument):
        nonlocal left
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if event == "line":
            left -= 1
            if left == 0:
                handler()
        return trace

    def run(call, *arguments):
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            return call(*arguments)
        except KeyboardInterrupt as error:
            kept.append(error)  # As a notebook does, so that nothing is freed by luck.
        finally:
            sys.settrace(previous)

    kept = []
    for line in itertools.count(1):
        left = line
        yield run
        if left > 0:
            assert line > 1, "nothing was traced"
            return
