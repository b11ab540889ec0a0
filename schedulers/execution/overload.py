"""Keeps an overloaded stream with a deadline productive.

Under overload, the item with the earliest deadline is the one that has waited longest. If each such
item were started, each would be cancelled part-way, and none would ever be finished. So a stream
learns how long an item takes when it waits for nobody. The rest of the deadline is the item's
*slack*. While the stream is missing deadlines, an item that has waited for longer than its slack is
dropped at once. Jobs that share a device take longer, so it also learns how many may do that.

Items can also slow each other where the scheduler sees no wait, as in Python that holds the GIL.
So a stream most of whose items are late without having waited keeps fewer of them in flight.
"""

import math
import threading
from collections import deque
from collections.abc import Callable

from flowengine.devices.sync.cancellation import Cancellation

_HISTORY = 16  # items, from which times are learnt
_RECOVERED = 64  # items in a row that meet the deadline, after which a stream is not overloaded
_SHARED = 0.85  # of the deadline, to which sharing a device may stretch an item
_MARGIN = 1.05  # on the time that an item is expected to need
_BEGUN = 1 / 8  # of that time. An item that has done so much is worth finishing
_UNFINISHED = 1.25  # an item that was cut off is taken to need this much more than was thought
_LEAST_SLACK = 0.05  # of the deadline, so that some items are always tried
_TOO_SLOW = 0.9  # of the deadline, taken apart from waiting
_CALM = 32  # items that meet the deadline, after which a narrowed window widens


class Slack:
    """How long one stream's items may wait, and with how many they may share a device."""

    def __init__(self, deadline: float) -> None:
        self.needed = 0.0  # by an item that waits for nobody
        self._deadline, self._met_in_a_row = deadline, _RECOVERED
        self._times = deque[float](maxlen=_HISTORY)
        self._times_alone = deque[float](maxlen=_HISTORY)  # had they not shared a device

    @property
    def seconds(self) -> float:
        if self._met_in_a_row >= _RECOVERED:
            return math.inf
        return max(self._deadline - self.needed, _LEAST_SLACK * self._deadline)

    @property
    def max_holders(self) -> float:
        times = sorted(self._times_alone.copy())
        if self._met_in_a_row >= _RECOVERED or not any(times):
            return math.inf
        return max(_SHARED * self._deadline / max(times[len(times) // 2], 1e-9), 1)

    def note_drop(self) -> None:
        self._met_in_a_row = 0

    def note_end(self, seconds: float, lost: float, is_in_time: bool) -> None:
        """The item took `seconds` apart from waiting, of which it `lost` some by sharing."""
        self._met_in_a_row += is_in_time
        if is_in_time or seconds >= _BEGUN * self.needed:
            cut_off = min(_UNFINISHED * max(seconds, self.needed), self._deadline)
            self._times.append(seconds if is_in_time else cut_off)
            self._times_alone.append((seconds - lost) * (1 if is_in_time else _UNFINISHED))
            times = sorted(self._times)
            self.needed = _MARGIN * times[len(times) * 7 // 8]


class Throttle:
    """Withholds some of a stream's window, by halving it and then widening it step by step."""

    def __init__(self, deadline: float, size: int, clock: Callable[[], float]) -> None:
        self._deadline, self._size, self._clock = deadline, size, clock
        self._allowed, self._withheld, self._met = size, 0, 0
        self._narrowed = -math.inf  # when it last was
        self._too_slow = deque[bool](maxlen=max(size, 2))  # of the newest items since then

    def note_end(self, start: float, seconds: float, is_in_time: bool) -> None:
        """`seconds` are the item's own. A few that stall say nothing about the window's width."""
        if is_in_time:
            self._met += 1
            if self._met % _CALM == 0:
                self._allowed = min(self._allowed + max(self._allowed // 4, 1), self._size)
        if start >= self._narrowed:
            self._too_slow.append(not is_in_time and seconds >= _TOO_SLOW * self._deadline)
            count = max(self._allowed, 2)
            if 2 * sum(list(self._too_slow)[-count:]) > count:
                self._allowed, self._met = max(self._allowed // 2, 1), 0
                self._narrowed = self._clock()
                self._too_slow.clear()

    def free_place(self) -> int:
        """How many more items may start, now that one has given up its place."""
        free = max(1 + self._withheld - (self._size - self._allowed), 0)
        self._withheld += 1 - free
        return free


class WaitingTime:
    """Counts the time in which one item has waited with none of its jobs running."""

    def __init__(
        self, slack: Slack, cancellation: Cancellation, clock: Callable[[], float]
    ) -> None:
        """The item waits from now until `end_wait`, for room in its stream."""
        self._slack, self._cancellation, self._clock = slack, cancellation, clock
        self._seconds, self._since = 0.0, clock()
        self._read = self._since
        self.lost_to_sharing = 0.0  # of the active time, because other jobs were on the device
        self.max_holders = slack.max_holders
        self._waits, self._jobs = 1, 0
        self._lock = threading.Lock()

    @property
    def waited(self) -> float:
        is_waiting = self._waits and not self._jobs
        return self._seconds + (self._clock() - self._since if is_waiting else 0)

    @property
    def active(self) -> float:
        """The rest of the time since the item was read."""
        return self._clock() - self._read - self.waited

    def begin_wait(self) -> None:
        self._change(waits=1)

    def end_wait(self) -> None:
        self._change(waits=-1)

    def begin_job(self) -> None:
        self._change(jobs=1)

    def end_job(self, start: float, holders: int) -> None:
        if self._jobs == 1:  # or the other holders may be the item's own
            self.lost_to_sharing += (self._clock() - start) * (1 - 1 / holders)
        self._change(jobs=-1)

    def gives_up(self) -> bool:
        """Cancels the item if it has waited too long to end in time, and has hardly begun."""
        slack = self._slack
        is_hopeless = self.waited > slack.seconds and self.active <= _BEGUN * slack.needed
        if is_hopeless:
            self._cancellation.time_out()
        return is_hopeless

    def _change(self, waits: int = 0, jobs: int = 0) -> None:
        with self._lock:
            self._seconds, self._since = self.waited, self._clock()
            self._waits += waits
            self._jobs += jobs
