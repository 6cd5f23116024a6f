from shmreplay.checkpoint import frames
from shmreplay.checkpoint.contents import AddMember
from shmreplay.store.context import KernelContext


def SegmentSaver(context: KernelContext, add: AddMember) -> frames.SegmentSaver | None:  # noqa: N802
    packed = any(ring.is_packed for ring in context.store.layout.rings)
    return frames.SegmentSaver(context, add) if packed else None
