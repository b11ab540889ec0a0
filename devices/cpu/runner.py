"""The native runner: code that follows a program's table on several threads, without the GIL.

The thread that runs a request is its *leader*, and takes a *lane*, which is a record that other
threads watch. A long call is cut into *parts*, between which the request can be stopped. The leader
cuts each part into *chunks*, deals those into one range for each thread, and starts on its own
range. *Helpers* are the pool's other threads: each takes chunks from the front of its range, then
steals from the backs of the others. A helper steps aside for each further leader. So the same
threads speed up a lone request, and take one request each under load.

A claim is one compare-and-swap, and a part cannot end before its claimed chunks have. So whoever
has claimed a chunk may read the lane, and the request's memory is still there.

Nothing relies on x86's ordering of memory. Every word that one thread writes while another may read
it is atomic, and sequentially consistent. Other data is handed over by such a word: a lane's fields
by the ranges, results and frames by the count of unfinished chunks, and a lane by its flag. Python
writes its flags and counts with plain aligned stores, so they say when to stop or to help, and
never that other data is ready. The positions that it reads from running frames are only hints.

A leader can also take a *group* of requests through one program together.

This module has the layout of what the runner reads. `runner_code.py` writes the runner itself, and
`lockstep_code.py` the part for groups.
"""

from flowengine.devices.kernels.routines import MAX_SHARED_ROWS
from flowengine.devices.kernels.target import Target

CHUNK_WORK = 200_000  # a few microseconds: less is not worth handing to another core
CHUNKS_PER_THREAD = 16  # more even out the threads' ends, and cost more claims
PART_WORK = 64_000_000  # under 1 ms: a longer call is cut up, since only a part's end can stop it
LEAST_WORK = PART_WORK // 4  # before a job gives way, so that a starved one makes real progress

# An instruction in the table. WORK and CHUNKS are for each of its PARTS. If it has ROWS, a group
# may call the function SHARED in its place, which has PANELS of weights and tiles of this HEIGHT.
INSTRUCTION_WORDS = 13
OPCODE, FUNCTION, WORDS, ITEMS, PARTS, CHUNKS, WORK, TARGET, COUNTER = range(9)
ROWS, SHARED, PANELS, HEIGHT = range(9, INSTRUCTION_WORDS)

# The start of a job's frame. The leader goes on from POSITION and PART while that is from BEGIN up
# to END, the flags at the addresses CANCELLED and OUTRANKED are down, and it has done less work
# than its ALLOWANCE. NULL is 0 and SELF is the frame's address, as bases for pointers. FAILED is
# set by a check. In a group, PANEL is where a shared product goes on, and a step that has
# LARGE_CHUNKS is given all the threads. A leader with no group notes when it STARTED and STOPPED,
# in the nanoseconds of `time.perf_counter_ns`.
FRAME_HEADER = 15
NULL, SELF, TABLE, POSITION, PART, BEGIN, END, ALLOWANCE, CANCELLED, OUTRANKED = range(10)
FAILED, PANEL, LARGE_CHUNKS, STARTED, STOPPED = range(10, FRAME_HEADER)

# A group: how many MEMBERS it has, and the address of a flag that stops it. Their frames'
# addresses follow, with the leader's first.
MEMBERS, NEWCOMER = range(GROUP_HEADER := 2)
MAX_MEMBERS, MAX_ROWS = 32, MAX_SHARED_ROWS  # the rows are each member's, in one product

# A row of a shared product: its request's words for that call, its frame, and which row it is.
ROW_OPERANDS, ROW_FRAME, ROW_NUMBER = range(ROW_WORDS := 3)

# The shared state is made of cache lines: a header, a line for each helper, then the lanes.
LINE = 8
# In the header, LEADERS is the address of a count, and SMALL_STEPS that of a function. CROWDED is
# that of a flag which is up while Python needs one of the threads' cores. OFFERS counts the times
# that leaders have offered their cores to other threads.
THREADS, LEADERS, CLOSING, WORKSPACES, SMALL_STEPS, CROWDED, OFFERS = range(7)
ASLEEP, LOCK, NEXT_OFFER = range(3)  # in a helper's line


def state_words(threads: int) -> int:
    return LINE * threads * (threads + 2)


def workspace_bytes(target: Target) -> int:
    return target.workspace + 8 * LINE * LINE  # with room for aligning its parts
