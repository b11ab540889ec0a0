"""The native runner: code that follows a program's table on several threads, without the GIL.

The thread that runs a request is its *leader*, and takes a *lane*, which is a record that other
threads watch. A long call is cut into *parts*, between which the request can be stopped. The leader
cuts each part into *chunks*, deals those into one range for each thread, and starts on its own
range. *Helpers* are the pool's other threads: each takes chunks from the front of its range, then
steals from the backs of the others. A helper steps aside for each further leader. So the same
threads speed up a lone request, and take one request each under load.

A claim is one compare-and-swap, and a part cannot end before its claimed chunks have. So whoever
has claimed a chunk may read the lane, and the request's memory is still there.

This module has the layout of what the runner reads. `runner_code.py` writes the runner itself.
"""

from flowengine.devices.kernels.target import Target

# An instruction in the table. WORK and CHUNKS are for each of its PARTS.
OPCODE, FUNCTION, WORDS, ITEMS, PARTS, CHUNKS, WORK, TARGET, COUNTER = range(INSTRUCTION_WORDS := 9)

# The start of a job's frame. The leader goes on from POSITION and PART while that is from BEGIN up
# to END, the flags at the addresses CANCELLED and OUTRANKED are down, and it has done less work
# than its ALLOWANCE. NULL is 0 and SELF is the frame's address, as bases for pointers.
FRAME_HEADER = 10
NULL, SELF, TABLE, POSITION, PART, BEGIN, END, ALLOWANCE, CANCELLED, OUTRANKED = range(FRAME_HEADER)

# The shared state is made of cache lines: a header, a line for each helper, then the lanes.
LINE = 8
THREADS, LEADERS, CLOSING, WORKSPACES = range(4)  # in the header; LEADERS is an address
ASLEEP, LOCK = range(2)  # in a helper's line


def state_words(threads: int) -> int:
    return LINE * threads * (threads + 2)


def workspace_bytes(target: Target) -> int:
    return target.workspace + 8 * LINE * LINE  # with room for aligning its parts
