"""A runner that takes no time, as a very fast GPU would."""

import numpy as np

from warmfleet.workers.runner.base import FinishedLaunch
from warmfleet.workers.runner.plan import StepResult


class NullRunner:
    def __init__(self, info):
        self.info = info
        self._token_ids = np.random.default_rng(0).integers(100, 40_000, 1 << 16, np.int32)
        self._start = 0

    def launch(self, plan):
        self._start = (self._start + 509) % (1 << 15)
        token_ids = self._token_ids[self._start : self._start + len(plan.sampling.rows)]
        return FinishedLaunch(lambda rules: StepResult(token_ids))
