"""Frames, whose ids the rows hold in place of pixels.

`stacks` finds out which frames of a row are stored already. It, and the gather, reach them through
the three `operations`, which `plain` and `packed` each provide.
"""
