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

Only the worker at fault must be replaced. So the step timeout applies to a worker's own work, on
either thread, and its clock stands while the worker waits for the others. `stalls` bounds that.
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
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Longs
from warmfleet.core.errors import RunnerBrokenError, StartupError
from warmfleet.core.options import FleetOptions
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.core.work_clock import WorkClock
from warmfleet.models.shard import OwnExperts, RunExperts, Shard
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.parallel.links import ExpertsMeeting, Links, RankGroup, RankLostError
from warmfleet.workers.parallel.stalls import Remedy, StallWatch

# A worker counts as idle this long after a step. If it served others in the short gap between two
# steps, they would get a layer ahead, and their rows could not share its reads of the weights.
IDLE_AFTER_S = 0.02
_JOIN_S = 2.0  # one attempt to meet the others
_PAUSE_S = 0.05  # between attempts
_POLL_S = 0.5  # how soon the idle thread sees that it should stop
_MAX_COLLECTIVE_S = 1e6  # A timeout may be infinite, and a `timedelta` may not.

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

    def __init__(
        self,
        group: RankGroup,
        options: FleetOptions | None = None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """Of the `options`, only the timeouts matter. They run by `now`."""
        options = options or FleetOptions()
        self.shard = Shard(group.rank, group.size)
        self.step_clock = WorkClock(now)  # The engine starts and stops it, and the rounds pause it.
        self._now = now
        self._idle_clock = WorkClock(now)  # of the round that the idle thread serves
        self._clock = self.step_clock  # that of the thread which holds `_device_lock`
        self._step_timeout_s = options.step_timeout
        self._stalls = StallWatch(options.step_timeout, options.hang_timeout)
        self._group = group
        self._meeting: ExpertsMeeting | None = None
        # Start-up's probes give it the rows' width, type and device.
        self._no_rows = torch.empty(0)
        self._max_step_tokens = 0
        self._layers: list[OwnExperts] = []
        self._is_rehearsing = True
        self._is_closed = False
        self._links: Links | None = None  # from before `_connection`, while the collectives join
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
        """Takes note of where to meet. If that has moved, or a worker is lost, it meets anew."""
        before = self._meeting
        if meeting == before:
            return
        self._meeting = meeting
        self._stalls.note_news(meeting.is_whole, self._now())
        if not _is_same_group(before, meeting):
            self._disconnect()

    def check(self) -> str | None:
        """Returns why this worker should be replaced, if it should. Call it every few seconds.

        It also breaks off a wait that has lasted too long, so that the workers meet again.
        """
        if self._idle_clock.age_s > self._step_timeout_s:
            return f"its experts ran for more than {self._step_timeout_s:g} s"
        remedy = self._stalls.remedy(self._now())
        if remedy is Remedy.RESTART:
            waited = f"it waited {2 * self._stalls.patience_s:g} s for the other workers"
            return f"{waited}, though all are up; check the network between their nodes"
        if remedy is Remedy.MEET_AGAIN:
            _log.warning("The workers that share the experts wait for each other. They meet again.")
            self._disconnect()
        return None

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Keeps the idle thread out of the rounds while the engine's thread runs the model."""
        # The idle thread may hold the lock through a wait. Its own clock times the rest.
        with self.step_clock.paused():
            self._device_lock.acquire()
        try:
            yield
        finally:
            self._last_step_s = time.monotonic()
            self._device_lock.release()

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
                    with self._timing_idle_work():
                        wait_s = self._serve_once()
            time.sleep(max(0.0, wait_s))

    def close(self) -> None:
        """Leaves the group for good. A step that waits for it fails."""
        self._is_closed = True
        self._disconnect()

    @contextlib.contextmanager
    def _timing_idle_work(self) -> Iterator[None]:
        """Times the idle thread. Its waits must not pause a step that is stuck meanwhile."""
        self._clock = self._idle_clock
        self._idle_clock.start()
        try:
            yield
        finally:
            self._idle_clock.stop()
            self._clock = self.step_clock

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Surrounds whatever takes as long as the other workers make it take."""
        if self._no_rows.is_cuda:  # Or a kernel of its own that hangs would pass for a wait.
            torch.cuda.current_stream().synchronize()
        self._stalls.begin(self._now())
        with self._clock.paused():
            yield

    def _serve_once(self) -> float:
        """Meets the others or joins their round. Returns how long to pause afterwards."""
        connection = self._connection
        if connection is None:
            with self._waiting():
                if self._connect() is None:
                    return _PAUSE_S
            self._stalls.end()
            return 0.0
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
                connection = self._connection
                if connection is None:
                    with self._waiting():
                        if self._connect() is None:
                            time.sleep(_PAUSE_S)
                    continue
                results = self._try_round(connection, demand, rows)
                if results is not None:
                    return results
        raise RunnerBrokenError("This worker has left the others that share its experts.")

    def _connect(self) -> _ExpertLinks | None:
        """Makes one attempt to meet all the other workers."""
        self._disconnect()
        meeting = self._meeting
        if meeting is None:
            return None
        try:
            links = Links(
                replace(self._group, leader_host=meeting.host, port=meeting.port), _JOIN_S
            )
        except StartupError:
            return None
        self._links = links
        if self._is_closed or not _is_same_group(self._meeting, meeting):
            links.close()  # The news came while there were no links to close.
            return None
        try:
            self._connection = _ExpertLinks(links, self._join_collectives(links))
        except (RankLostError, RuntimeError) as error:  # torch raises the second
            _log.debug("The workers that share the experts did not meet: %s", error)
            links.close()
        return self._connection

    def _join_collectives(self, links: Links) -> Collectives:
        """Raises `RankLostError` as soon as the links end, though torch's join waits for long."""
        # No collective may time out before `_stalls` has had its say: NCCL would end the process.
        timeout = timedelta(seconds=min(3 * self._stalls.patience_s, _MAX_COLLECTIVE_S))
        device = self._no_rows.device

        def join() -> Collectives:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            return Collectives(links, device, timeout=timeout)

        is_over = threading.Event()
        links.on_leaving(is_over.set)
        joining = in_daemon_thread(join)
        joining.add_done_callback(lambda _: is_over.set())
        is_over.wait()
        if not joining.done():
            raise RankLostError
        return joining.result()

    def _disconnect(self) -> None:
        """Ends the group, which frees a thread that waits for it. Any thread may call it."""
        links = self._links
        self._connection = None
        if links is not None:
            links.close()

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
        with self._waiting():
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
        self._stalls.end()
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
            with self._waiting():
                received = collectives.all_to_all(sent, num_sent, num_received)
            experts = [experts_of_rows[source][part] for source, part in enumerate(incoming)]
            computed = _run_in_any_order(layer, len(own), received, np.concatenate(experts))
            with self._waiting():
                returned = collectives.all_to_all(computed, num_received, num_sent).split(num_sent)
            for source, part in enumerate(outgoing):
                results_from[source][part] = returned[source]
        return results


def _is_same_group(one: ExpertsMeeting | None, other: ExpertsMeeting) -> bool:
    """Returns whether links that were made for one meeting are still good for the other."""
    return one is not None and one._replace(is_whole=other.is_whole) == other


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
