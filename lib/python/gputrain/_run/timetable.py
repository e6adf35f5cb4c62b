"""When to save and when to stop. All ranks get the same answer at the same step."""

from __future__ import annotations

import enum
import os
import time

from .. import _ranks, _steps

# The ranks vote about this often, since a vote costs as much as a very small step.
_VOTE_SECONDS = 1.0
_MAX_STEPS_BETWEEN_VOTES = 50
# Short epochs are not each worth a checkpoint.
_MIN_SECONDS_FOR_EPOCH = 60


class Order(enum.IntEnum):
    GO_ON = 0
    SAVE = 1
    STOP = 2


class Timetable:
    def __init__(self, seconds: float, steps: int | None, step: int) -> None:
        self._seconds, self._steps = seconds, steps
        self._first_step = self.saved_step = self._voted_step = self._next_vote = step
        self._saved_at = self._voted_at = time.monotonic()
        self._is_trial = "GPUTRAIN_TRIAL" in os.environ
        self.trial_is_over = False
        self._standing = Order.GO_ON
        self._is_alone = _ranks.count() == 1

    def ask(self, step: int, epoch_begins: bool) -> Order:
        """An order stands until `saved`."""
        if self._steps and step // self._steps > self.saved_step // self._steps:
            self._standing = max(self._standing, Order.SAVE)
        if step >= self._next_vote or epoch_begins:
            order = self._wish(step, epoch_begins)
            if not self._is_alone:
                order = self._vote(step, order)
            if order > self._standing:
                self._standing = order
        return self._standing

    def _wish(self, step: int, epoch_begins: bool) -> Order:
        if self.trial_is_over or _steps.requests.arrived():
            return Order.STOP
        limit = self._seconds
        if epoch_begins and step > 0 and not self._is_trial:
            # The first save tells the launcher how long one takes.
            limit = min(limit, _MIN_SECONDS_FOR_EPOCH) if self.saved_step else 0
        return Order.SAVE if time.monotonic() - self._saved_at >= limit else Order.GO_ON

    def _vote(self, step: int, wish: Order) -> Order:
        now = time.monotonic()
        # The first steps say little about the later ones, so the gaps grow slowly.
        by_time = _VOTE_SECONDS * (step - self._voted_step) / max(now - self._voted_at, 1e-9)
        gap = int(min(by_time, (step - self._first_step) / 4, _MAX_STEPS_BETWEEN_VOTES))
        order, gap = _ranks.maxima([wish, gap])
        self._voted_at, self._voted_step, self._next_vote = now, step, step + gap
        return Order(order)

    def saved(self, step: int) -> None:
        self.saved_step, self._saved_at, self._standing = step, time.monotonic(), Order.GO_ON
