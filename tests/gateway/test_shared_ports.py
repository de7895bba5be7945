"""What gateway processes share, without Ray: their ports and their counts."""

import socket

import pytest

from support.monitoring import request_record, values
from warmfleet.core.errors import StartupError, UnavailableError
from warmfleet.gateway.metrics.counters import SharedCounts, share_counts
from warmfleet.gateway.metrics.exporter import Metrics, render_metrics
from warmfleet.gateway.sockets import listen, reserve

HOST = "127.0.0.1"


def assert_taken(port):
    for claim in (listen, reserve):
        with pytest.raises(StartupError, match="already in use"), claim(HOST, port, "HTTP"):
            pass


def test_a_reserved_port_is_taken_before_between_and_while_processes_listen():
    with reserve(HOST, 0, "HTTP") as port:
        assert_taken(port)
        with listen(HOST, port, "HTTP", is_shared=True), listen(HOST, port, "HTTP", is_shared=True):
            assert_taken(port)
        assert_taken(port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))


@pytest.mark.parametrize("shared", [False, True])
def test_a_port_with_a_listener_cannot_be_reserved(shared):
    with listen(HOST, 0, "HTTP", is_shared=shared) as listener:
        assert_taken(listener.getsockname()[1])


def test_a_port_can_be_reserved_again_while_its_old_connections_linger():
    with (
        reserve(HOST, 0, "HTTP") as port,
        listen(HOST, port, "HTTP", is_shared=True) as listener,
        socket.create_connection((HOST, port)),
    ):
        listener.accept()[0].close()
    with reserve(HOST, port, "HTTP") as again:
        assert again == port


async def no_status():
    raise UnavailableError("No answer.")


async def test_processes_show_what_one_would_that_had_seen_all_their_requests():
    alone = Metrics("default", no_status)
    with share_counts(3) as counts:
        for number, row in enumerate([0, 1, 2, 1]):  # The last replaces the second.
            process = Metrics("default", no_status, counts.open(row))
            for metrics in (process, alone):
                metrics.on_token(2.0**-number)
                metrics.on_placed(2.0**-number)
                metrics.on_failover()
                metrics.on_finished(request_record(tenant=f"team {number % 3}"))
            text = (await render_metrics([process])).decode()
            expected = (await render_metrics([alone])).decode()
            assert sorted(text.splitlines()) == sorted(expected.splitlines())
    assert values(text, "generated_tokens_total") == 4
    by_tenant = values(text, "tenant_requests_total", "tenant", outcome="completed")
    assert by_tenant == {"team 0": 2, "team 1": 1, "team 2": 1}


def test_another_file_at_the_path_of_the_counts_is_not_written():
    with share_counts(1) as ours, share_counts(1) as other, pytest.raises(StartupError):
        SharedCounts(other.path, ours.name).open(0)
