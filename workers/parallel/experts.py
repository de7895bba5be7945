"""Expert parallelism: each worker holds a run of every layer's experts, and computes them for all.

A worker keeps its own scheduler, attention and KV pool. At a layer of experts it sends each token's
row to the workers that hold the token's experts, and gets their results back. That is one *round*,
in which every worker takes part:

1. Each says which layer it has reached, and how many rows it has for each expert.
2. An all-to-all carries the rows, each worker runs its experts, and another carries the results.

A worker that runs a step joins a round when it reaches a layer of experts. One that is idle joins
from a thread of its own, with no rows. Nothing is summed on the way, so a token gets the same bits
as on one worker.

A round changes no state. So when a worker dies, the others keep their caches and their requests,
wait for its replacement, and do the round again.
"""

import contextlib
import functools
import itertools
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Longs
from warmfleet.core.errors import RunnerBrokenError, StartupError
from warmfleet.models.shard import OwnExperts, RunExperts, Shard
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.parallel.links import ExpertsMeeting, Links, RankGroup, RankLostError

# A worker counts as idle this long after a step. If it served others in the short gap between two
# steps, they would get a layer ahead, and their rows could not share its reads of the weights.
IDLE_AFTER_S = 0.02
_JOIN_S = 2.0  # one attempt to meet the others
_PAUSE_S = 0.05  # between attempts
_POLL_S = 0.5  # how soon the idle thread sees that it should stop

_log = logging.getLogger(__name__)


class _Demand(NamedTuple):
    """Says what one worker needs from a round."""

    layer: int  # in the order in which the layers were added
    counts: list[int]  # its rows for each of the layer's experts


class _ExpertLinks(NamedTuple):
    """Holds a worker's links to the others, from when they meet until one of them leaves."""

    links: Links
    collectives: Collectives


class ExpertExchange:
    """Carries rows to the workers that hold their experts. It is the model's `ExpertPeers`."""

    def __init__(self, group: RankGroup) -> None:
        self.shard = Shard(group.rank, group.size)
        self.on_waiting: Callable[[], None] = lambda: None  # is called while the group is not whole
        self._group = group
        self._meeting: ExpertsMeeting | None = None
        self._no_rows = torch.empty(
            0
        )  # Start-up's probes give it the rows' width, type and device.
        self._max_step_tokens = 0
        self._layers: list[OwnExperts] = []
        self._is_rehearsing = True
        self._is_closed = False
        self._connection: _ExpertLinks | None = None
        self._device_lock = threading.RLock()  # is held by whichever thread may take part in rounds
        self._last_step_s = 0.0

    def add_layer(self, layer: OwnExperts) -> RunExperts:
        """Takes this worker's experts of a layer. Returns the function that runs all of them."""
        self._layers.append(layer)
        return functools.partial(self._run_layer, len(self._layers) - 1)

    def end_rehearsal(self, max_step_tokens: int) -> None:
        """Makes later steps use the other workers, once start-up has run its probes."""
        self._max_step_tokens = max_step_tokens
        self._is_rehearsing = False

    def meet_at(self, meeting: ExpertsMeeting) -> None:
        """Takes note of where to meet. If that is news, it leaves the group and meets anew."""
        if meeting != self._meeting:
            self._meeting = meeting
            self._disconnect()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Keeps the idle thread out of the rounds while the engine's thread runs the model."""
        with self._device_lock:
            try:
                yield
            finally:
                self._last_step_s = time.monotonic()

    def serve_while_idle(self) -> None:
        """Takes part in the rounds that come while this worker has no step, until `close`."""
        if self._no_rows.is_cuda:
            torch.cuda.set_device(self._no_rows.device)
        while not self._is_closed:
            connection = self._connection
            if connection is not None and not connection.links.has_message(_POLL_S):
                continue
            with self._device_lock, torch.inference_mode():
                wait_s = self._last_step_s + IDLE_AFTER_S - time.monotonic()
                if wait_s <= 0 and not self._is_closed:
                    wait_s = self._serve_once()
            time.sleep(max(0.0, wait_s))

    def close(self) -> None:
        """Leaves the group for good. A step that waits for it fails."""
        self._is_closed = True
        self._disconnect()

    def _serve_once(self) -> float:
        """Meets the others or joins their round. Returns how long to pause afterwards."""
        connection = self._connection
        if connection is None:
            return 0.0 if self._connect() else _PAUSE_S
        # The engine's thread may have taken the message while this one waited for the lock.
        if connection.links.has_message(0):
            self._try_round(connection, None, None)
        return 0.0

    def _run_layer(self, layer: int, rows: Tensor, counts: Longs) -> Tensor:
        """Returns each row's result. The rows are grouped by expert, with `counts` for each."""
        if self._is_rehearsing:
            self._no_rows = rows.new_empty((0, rows.shape[1]))
            return _rehearse(self._layers[layer], self.shard, rows, counts)
        demand = _Demand(layer, counts.tolist())
        with self.in_step():
            while not self._is_closed:
                connection = self._connection or self._connect()
                if connection is None:
                    time.sleep(_PAUSE_S)
                    continue
                results = self._try_round(connection, demand, rows)
                if results is not None:
                    return results
        raise RunnerBrokenError("This worker has left the others that share its experts.")

    def _connect(self) -> _ExpertLinks | None:
        """Makes one attempt to meet all the other workers."""
        self.on_waiting()
        meeting = self._meeting
        if meeting is None:
            return None
        try:
            links = Links(
                replace(self._group, leader_host=meeting.host, port=meeting.port), _JOIN_S
            )
        except StartupError:
            return None
        try:
            self._connection = _ExpertLinks(links, Collectives(links, self._no_rows.device))
        except (RankLostError, RuntimeError) as error:  # torch raises the second
            _log.debug("The workers that share the experts did not meet: %s", error)
            links.close()
        return self._connection

    def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        if connection is not None:
            connection.links.close()

    def _try_round(
        self, connection: _ExpertLinks, demand: _Demand | None, rows: Tensor | None
    ) -> Tensor | None:
        """Runs a round. Returns the results of `rows`, or None if they need another round."""
        try:
            return self._round(connection, demand, rows)
        except RankLostError:
            if not self._is_closed:
                _log.warning("A worker that holds experts has stopped. Steps wait for the next.")
            self._disconnect()
            return None
        except BaseException:
            self._disconnect()  # The others would wait for this worker's half of the round.
            raise

    def _round(
        self, connection: _ExpertLinks, own: _Demand | None, rows: Tensor | None
    ) -> Tensor | None:
        demands = _gather_demands(connection.links, own)
        layers = {demand.layer for demand in demands.values()}
        # A step that begins waits for those under way to end. Then all go through the layers
        # together, and each expert's weights are read once for all of their tokens.
        if len(layers) > 1:
            layers.discard(0)

        own_results = None
        for index in sorted(layers):
            layer = self._layers[index]
            counts = np.zeros((self.shard.size, layer.count), np.int64)
            for rank, demand in demands.items():
                if demand.layer == index:
                    counts[rank] = demand.counts
            if own is not None and rows is not None and own.layer == index:
                own_results = self._exchange(connection.collectives, layer, counts, rows)
            else:
                self._exchange(connection.collectives, layer, counts, self._no_rows)
        return own_results

    def _exchange(
        self, collectives: Collectives, layer: OwnExperts, counts: Longs, rows: Tensor
    ) -> Tensor:
        """Sends `rows` out, computes those that arrive, and returns the results that come back.

        `counts` is [workers, experts]. Tokens may all want one worker's experts, so the rows travel
        in as many turns as keep each worker within the rows of a full step.
        """
        rank = self.shard.rank
        size = self.shard.size
        held = [Shard(each, size).part(layer.count) for each in range(size)]
        own = held[rank]
        traffic = np.stack([counts[:, each].sum(1) for each in held], 1)  # [from, to]
        most_arriving = int(traffic.sum(0).max())
        num_turns = -(-most_arriving // (self._max_step_tokens * layer.per_token))
        experts_of_rows = [np.repeat(np.arange(len(own)), each[own]) for each in counts]

        results = torch.empty_like(rows)
        rows_to = rows.split(traffic[rank].tolist())
        results_from = results.split(traffic[rank].tolist())
        bounds = [traffic * turn // num_turns for turn in range(1, num_turns + 1)]
        for starts, stops in itertools.pairwise([np.zeros_like(traffic), *bounds]):
            outgoing = list(map(slice, starts[rank], stops[rank]))
            incoming = list(map(slice, starts[:, rank], stops[:, rank]))
            num_sent = (stops - starts)[rank].tolist()
            num_received = (stops - starts)[:, rank].tolist()

            sent = torch.cat([rows_to[to][part] for to, part in enumerate(outgoing)])
            received = collectives.all_to_all(sent, num_sent, num_received)
            experts = [experts_of_rows[source][part] for source, part in enumerate(incoming)]
            computed = _run_in_any_order(layer, len(own), received, np.concatenate(experts))
            returned = collectives.all_to_all(computed, num_received, num_sent).split(num_sent)
            for source, part in enumerate(outgoing):
                results_from[source][part] = returned[source]
        return results


def _gather_demands(links: Links, own: _Demand | None) -> dict[int, _Demand]:
    """Returns each worker's demand by its rank, if it has one. An idle worker wakes by this."""
    if links.rank:
        links.send(json.dumps(own).encode())
        links.receive()  # the call to the round
        demands = json.loads(links.receive())
    else:
        links.send(b"")
        demands = links.share(own)
    return {rank: _Demand(*demand) for rank, demand in enumerate(demands) if demand is not None}


def _run_in_any_order(layer: OwnExperts, num_own: int, rows: Tensor, experts: Longs) -> Tensor:
    """Runs each row through the one of this worker's experts that `experts` names for it."""
    results = torch.empty_like(rows)
    if len(rows):
        order = torch.from_numpy(experts.argsort(kind="stable")).to(rows.device)
        results[order] = layer.run(rows[order], np.bincount(experts, minlength=num_own))
    return results


def _rehearse(layer: OwnExperts, shard: Shard, rows: Tensor, counts: Longs) -> Tensor:
    """Lets this worker's experts stand in for all, so that start-up can probe with no peers.

    The results are not the model's, but they compile its kernels and show its use of memory.
    """
    num_own = len(shard.part(layer.count))
    experts = np.repeat(np.arange(layer.count) % num_own, counts)
    return _run_in_any_order(layer, num_own, rows, experts)
