"""The batch size after a failed step: it is halved until a step succeeds, and it grows back later."""

import logging

from helpers.decoding.scheduler import Scheduler

STEPS_BEFORE_GROWING = 256
"""Growing may bring the failure back, and each failure preempts every request, so the engine tries seldom."""


class BatchLimit:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._full_size = scheduler.batch_size
        self._num_successes = 0

    def halve(self, failed_size: int, error: Exception) -> None:
        self._scheduler.batch_size = failed_size // 2
        self._num_successes = 0
        message = "A batch of %d failed with %s; the batch size is now %d."
        logging.getLogger(__name__).warning(message, failed_size, type(error).__name__, self._scheduler.batch_size)

    def after_success(self) -> None:
        self._num_successes += 1
        if self._num_successes % STEPS_BEFORE_GROWING == 0:
            self._scheduler.batch_size = min(2 * self._scheduler.batch_size, self._full_size)

    def reset(self) -> None:
        self._scheduler.batch_size = self._full_size
