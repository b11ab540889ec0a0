"""Keeps an overloaded stream with a deadline productive.

Under overload, the item with the earliest deadline is the one that has waited longest. If each such
item were started, each would be cancelled part-way, and none would ever be finished. So a stream
learns how long an item takes when it waits for nobody. The rest of the deadline is the item's
*slack*. While the stream is missing deadlines, an item that has waited for longer than its slack is
dropped at once, and one with little slack left does not share its device.
"""

import math
import threading
from collections import deque
from collections.abc import Callable

from flowengine.devices.sync.cancellation import Cancellation

_HISTORY = 16  # items. The stream counts as overloaded until so many in a row have met the deadline
_MARGIN = 1.05  # on the time that an item is expected to need
_UNFINISHED = 1.25  # an item that was cut off is taken to need this much more than it had
_LEAST_SLACK = 0.05  # of the deadline, so that some items are always tried


class Slack:
    """How long one stream's items may wait, as learnt from its recent ones."""

    def __init__(self, deadline: float) -> None:
        self.needed = 0.0  # by an item that waits for nobody
        self._deadline, self._times = deadline, deque[float](maxlen=_HISTORY)
        self._met_in_a_row = _HISTORY

    @property
    def seconds(self) -> float:
        if self._met_in_a_row >= _HISTORY:
            return math.inf
        return max(self._deadline - self.needed, _LEAST_SLACK * self._deadline)

    def note_end(self, seconds: float, is_in_time: bool) -> None:
        """`seconds` is how long the item took, or had taken, apart from waiting."""
        self._met_in_a_row = self._met_in_a_row + 1 if is_in_time else 0
        if is_in_time or seconds >= self.needed:
            self._times.append(seconds if is_in_time else seconds * _UNFINISHED)
            times = sorted(self._times.copy())
            self.needed = _MARGIN * times[len(times) * 3 // 4]


class WaitingTime:
    """Counts the time in which one item has waited with none of its jobs running."""

    def __init__(
        self, slack: Slack, cancellation: Cancellation, clock: Callable[[], float]
    ) -> None:
        """The item waits from now until `end_wait`, for room in its stream."""
        self._slack, self._cancellation, self._clock = slack, cancellation, clock
        self._seconds, self._since = 0.0, clock()
        self._waits, self._jobs = 1, 0
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        is_waiting = self._waits and not self._jobs
        return self._seconds + (self._clock() - self._since if is_waiting else 0)

    def begin_wait(self) -> None:
        self._change(waits=1)

    def end_wait(self) -> None:
        self._change(waits=-1)

    def begin_job(self) -> None:
        self._change(jobs=1)

    def end_job(self, start: float, holders: int) -> None:
        """The part of the device that other jobs had meanwhile counts as waiting."""
        share = (1 - 1 / holders) if self._jobs == 1 else 0  # or they may be the item's own
        self._change(jobs=-1, lost=(self._clock() - start) * share)

    def can_share(self, holders: int) -> bool:
        return self.seconds + (holders - 1) * self._slack.needed <= self._slack.seconds

    def is_too_long(self) -> bool:
        return self.seconds > self._slack.seconds

    def give_up(self) -> None:
        self._cancellation.time_out()

    def _change(self, waits: int = 0, jobs: int = 0, lost: float = 0) -> None:
        with self._lock:
            self._seconds, self._since = self.seconds + lost, self._clock()
            self._waits += waits
            self._jobs += jobs
