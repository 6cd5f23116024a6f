"""Reading a row's flags, of any dtype and for any number of agents."""

from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.raw import uint8s
from shmreplay.kernels.tables import FLOATING, Record, column_at


@inline
def flag_is_set(column_address: int, row: int, agent: int) -> bool:
    """A missing flag is never set, and a single one stands for all agents."""
    if not column_address:
        return False
    column = column_at(column_address, 0)
    value = uint8s(row + column.offset + min(agent, column.size - 1) * column.itemsize)
    # Without a float's sign, so that -0.0 is unset.
    bits = value[column.itemsize - 1] & (0x7F if column.kind == FLOATING else 0xFF)
    for index in range(column.itemsize - 1):
        bits |= value[index] & 0xFF
    return bits != 0


@inline
def all_flagged(context: Record, row: int, other_flag: int) -> bool:
    """Whether every agent is terminated, or has the flag in the column `other_flag`."""
    for agent in range(context.agents):
        if not flag_is_set(context.terminated, row, agent) and not flag_is_set(
            other_flag, row, agent
        ):
            return False
    return context.agents > 0


@routine
def any_comes_back(context: Record, row: int, following: int) -> bool:
    """Whether an agent that is out in one row has played again in the following row."""
    ends, cuts = context.terminated, context.truncated
    for agent in range(context.agents):
        is_terminated = flag_is_set(ends, following, agent)
        if flag_is_set(ends, row, agent):
            if not is_terminated:
                return True
        elif flag_is_set(cuts, row, agent) and (
            is_terminated or not flag_is_set(cuts, following, agent)
        ):
            return True
    return False
