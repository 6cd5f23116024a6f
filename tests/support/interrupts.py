"""Making something happen before each line of shmreplay that a call runs."""

import collections
import contextlib
import dis
import functools
import itertools
import math
import os
import re
import sys

import shmreplay

_PACKAGE = os.path.dirname(shmreplay.__file__) + os.sep
_EXIT_IN_3_10 = re.compile("(POP_BLOCK )?(ROT_TWO )?LOAD_CONST DUP_TOP DUP_TOP")


@functools.cache
def _with_exits(code):
    """Where a `with` block is left. Python checks for no signal between its body and `__exit__`."""
    instructions = list(dis.get_instructions(code))
    nones = [each.opname == "LOAD_CONST" and each.argval is None for each in instructions]
    return {
        each.offset
        for index, each in enumerate(instructions)
        if nones[index : index + 3] == [True] * 3
        or _EXIT_IN_3_10.match(" ".join(later.opname for later in instructions[index : index + 5]))
        or any(later.opname == "WITH_EXCEPT_START" for later in instructions[index : index + 2])
    }


@contextlib.contextmanager
def at_line(number, action, repeats=math.inf):
    """Run `action` before this thread's line of that number. Yields a list of where that was.

    A line of the source counts only the first `repeats` times that it runs.
    """
    counter, reached, visits = itertools.count(), [], collections.Counter()

    def trace(frame, event, argument):
        if reached or not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        is_line = event == "line" and frame.f_lasti not in _with_exits(frame.f_code)
        visits[frame.f_code, frame.f_lineno] += is_line
        if is_line and visits[frame.f_code, frame.f_lineno] <= repeats and next(counter) == number:
            reached.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            action()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(before)


def at_every_line(call, action):
    """Call again and again, with `action` one line later each time. Yields each call's result.

    A handler of a signal runs in the same way: in this thread, between two steps of the call.
    """
    for number in itertools.count():
        with at_line(number, action) as reached:
            result = call()
        if not reached:
            assert number, "the call runs no line of shmreplay"
            return
        yield result


def interrupted_at_every_line(call, every=1, repeats=math.inf):
    """The same with Ctrl-C. Yields where it struck, once the exception has been dropped."""

    def interrupt():
        raise KeyboardInterrupt

    for number in itertools.count(0, every):
        with contextlib.suppress(KeyboardInterrupt), at_line(number, interrupt, repeats) as reached:
            call()
        if not reached:
            assert number, "the call runs no line of shmreplay"
            return
        yield reached[0]
