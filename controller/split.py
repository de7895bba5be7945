"""Decides whether one request's prompt is computed on a prefill worker.

A worker that computes a prompt stalls its running streams for as long. A prefill worker spares them
that, but the request must queue there, and then have its blocks pulled.
"""

from typing import NamedTuple

from warmfleet.controller.table import internal

# A prompt that takes no longer than so many decode steps makes no gap worth a pull.
SHORT_STEPS = 2.0
PRIOR_STEP_TOKENS = 32  # take as long to compute as one decode step, until that is measured
# The most streams whose stalls count, and so the most times its own length that a request may lose.
# Beyond that, prompts overflow from the prefill workers to the others.
MAX_STREAMS_SPARED = 8


class Forecast(NamedTuple):
    """Holds predictions for a request on the best decode worker and on the best prefill worker."""

    num_streams: float  # sequences on the decode worker
    step_s: float  # one decode step there
    stall_s: float  # the computing that a prefill worker would take off it
    together_s: float  # until the first token, with the prompt computed there
    apart_s: float  # and with the prompt computed on the prefill worker
    pull_s: float  # for the decode worker to get the blocks afterwards


@internal
def pays(forecast: Forecast) -> bool:
    """Says whether the decode worker's streams gain more time than the request loses.

    That is never so for a prompt that is short or mostly cached, or that is computed faster than it
    is pulled. Beside no stream, it is so only if the prefill worker is sooner even with the pull.
    """
    if forecast.stall_s <= max(SHORT_STEPS * forecast.step_s, forecast.pull_s):
        return False
    lost_s = forecast.apart_s + forecast.pull_s - forecast.together_s
    return lost_s < min(forecast.num_streams, MAX_STREAMS_SPARED) * forecast.stall_s
