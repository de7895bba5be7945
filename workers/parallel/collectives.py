"""Sums, gathers and swaps tensors among ranks: gloo on CPUs, NCCL on GPUs.

The group is a private object and not torch's global one, so a process can join another later.
"""

import contextlib
import os
import tempfile
import threading
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import FileStore, Store, TCPStore
from torch.nn import functional

from warmfleet.core.arrays import Floats
from warmfleet.models.shard import Shard
from warmfleet.workers.parallel.links import Links, RankGroup, RankLostError, listen

_TIMEOUT = timedelta(minutes=10)  # for one collective; no rank idles in one
_POLL = timedelta(seconds=0.1)  # how soon an all-to-all on CPUs sees that its group has ended


class Collectives:
    """Combines the ranks' partial results. All ranks must make the same calls in one order."""

    def __init__(
        self,
        links: Links,
        device: torch.device,
        vocab_size: int = 0,
        is_exact: bool = True,
        timeout: timedelta = _TIMEOUT,
    ) -> None:
        """With `is_exact`, the bits of a sum do not depend on what is summed beside it."""
        group = links.group
        assert group is not None
        # A library's order of adding depends on an element's place in the buffer, and so on the
        # batch. Two terms have the same sum in either order.
        self._adds_in_order = is_exact and group.size > 2
        self._rank = group.rank
        self._widths = [len(Shard(rank, group.size).part(vocab_size)) for rank in range(group.size)]
        join = _join_nccl if device.type == "cuda" else _join_gloo
        self._group: Any = join(links, group, timeout)
        links.on_leaving(self._abort)

    def all_reduce(self, values: Tensor) -> None:
        """Replaces `values` with their sum over all ranks."""
        if not self._adds_in_order:
            self._live().allreduce([values]).wait()
            return
        parts = [torch.empty_like(values) for _ in self._widths]
        self._live().allgather([parts], [values]).wait()
        values.copy_(parts[0])
        for part in parts[1:]:
            values.add_(part)

    def gather_columns(self, logits: Tensor) -> Tensor | None:
        """Joins the ranks' [rows, own part of the vocabulary] on rank 0. The others get None."""
        # A gather needs parts of one size, and the vocabulary may not divide evenly.
        part = functional.pad(logits, (0, max(self._widths) - logits.shape[1]))
        options = distributed.GatherOptions()
        options.rootRank = 0
        if self._rank:
            self._live().gather([], [part], options).wait()
            return None
        parts = [torch.empty_like(part) for _ in self._widths]
        self._live().gather([parts], [part], options).wait()
        return torch.cat([p[:, :width] for p, width in zip(parts, self._widths, strict=True)], 1)

    def all_to_all(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Tensor:
        """Sends each rank its run of `rows`. Returns the runs that they sent, in rank order."""
        received = rows.new_empty((sum(num_received), rows.shape[1]))
        group = self._live()
        try:
            work = group.alltoall_base(received, rows, num_received, num_sent)
            if not rows.is_cuda:
                self._await_gloo(group, work)
            work.wait()
        except RuntimeError as error:  # which is all that torch says of a connection that broke
            raise RankLostError from error
        if rows.is_cuda:  # NCCL's `wait` does not wait, and an aborted call leaves any bytes.
            torch.cuda.current_stream().synchronize()
            self._live()
        return received

    def _await_gloo(self, group: Any, work: Any) -> None:
        """Returns once `work` has ended in any way, or raises `RankLostError` if the group has.

        Gloo's `abort` interrupts nothing, and a node that vanishes closes no connection. The
        group's destructor waits for the collective too, so a thread keeps it until that times out.
        """
        while not work.is_completed():
            if self._group is None:
                threading.Thread(target=_outlast, args=(group, work), daemon=True).start()
                raise RankLostError
            with contextlib.suppress(RuntimeError):  # for a timeout too, after which it goes on
                work.wait(_POLL)

    def _abort(self) -> None:
        """Drops the connections, which fails any collective that a peer waits in."""
        group = self._group
        self._group = None
        if group is not None:
            group.abort()

    def _live(self) -> Any:
        """Returns the process group, or raises `RankLostError` if it has been aborted."""
        if self._group is None:
            raise RankLostError
        return self._group


class ArrayPeers:
    """Offers `Collectives` for NumPy arrays, without copying them."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def all_reduce(self, values: Floats) -> None:
        """Replaces `values` with their sum over all ranks."""
        self._collectives.all_reduce(torch.from_numpy(values))

    def gather_columns(self, logits: Floats) -> Floats | None:
        """Returns the logits of the whole vocabulary on rank 0, and None on the others."""
        whole = self._collectives.gather_columns(torch.from_numpy(logits))
        return None if whole is None else whole.numpy()


def _outlast(_group: Any, work: Any) -> None:
    """Holds a reference to a gloo group until the collective that was left in it has ended."""
    with contextlib.suppress(RuntimeError):
        work.wait()


def _tcp_store(links: Links, group: RankGroup) -> Store:
    """Returns the store in which ranks on several machines find each other. Rank 0 serves it."""
    if group.rank:
        leader_port = links.share(None)[0]
        return TCPStore(group.leader, leader_port, timeout=_TIMEOUT)
    server = listen(group.host, 0)  # Left to itself, the store listens on every interface.
    port = server.getsockname()[1]
    store = TCPStore(
        group.host, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=server.detach()
    )
    links.share(port)
    return store


def _join_gloo(links: Links, group: RankGroup, timeout: timedelta) -> Any:
    """Returns a gloo process group that is bound to this rank's address alone."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=group.host)]
    options._timeout = timeout
    # Ranks on one machine meet in a file: a TCP store looks each client up in DNS, and can stall.
    with tempfile.TemporaryDirectory(prefix="warmfleet-ranks-") as own:
        folder = links.share(own)[0]
        is_one_machine = all(links.share(os.path.isdir(folder)))
        store: Store
        if is_one_machine:
            store = FileStore(f"{folder}/store", group.size)
        else:
            store = _tcp_store(links, group)
        joined = gloo(store, group.rank, group.size, options)
        links.share("joined")  # The folder is needed until then.
    return joined


def _join_nccl(links: Links, group: RankGroup, timeout: timedelta) -> Any:
    """Returns an NCCL process group of the worker's ranks."""
    # Keep NCCL to the interface that has this rank's address, unless the user has named one.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == group.host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(_tcp_store(links, group), group.rank, group.size, options)
