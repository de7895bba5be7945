"""Waits while a gateway that uses this Ray node is draining. It is the pods' `preStop` hook.

`kubectl delete` stops gateways and workers at the same moment, and a gateway can finish its
requests only while their workers run. By then the Services are gone, and with them the gateways'
names, so the gateways are found among the machines that are connected to this one.

Run it as `python -m warmfleet.cli.await_drain`. The pod's grace period bounds the wait.
"""

import http.client
import time
from collections.abc import Callable

import psutil

GATEWAY_PORT = 8000
# A gateway's pod pauses before it drains, and Kubernetes stops it a moment later than Ray's pods.
PAUSE_S = 10.0

_POLL_S = 0.5
_TIMEOUT_S = 3.0


def await_drain(port: int = GATEWAY_PORT, sleep: Callable[[float], None] = time.sleep) -> None:
    """Returns once no connected gateway is draining, and at once if none is connected."""
    gateways = [host for host in connected_hosts() if _health_of(host, port) is not None]
    if not gateways:
        return
    sleep(PAUSE_S)
    # If only this pod is stopping, the gateways stay healthy and move its requests to another.
    while any("draining" in (_health_of(host, port) or "") for host in gateways):
        sleep(_POLL_S)


def connected_hosts() -> set[str]:
    """Returns the addresses of the other machines that are connected to a server on this one."""
    sockets = psutil.net_connections("tcp")
    listeners = [each for each in sockets if each.status == psutil.CONN_LISTEN]
    ports = {each.laddr.port for each in listeners if each.laddr}
    hosts = set()
    for each in sockets:
        if each.status != psutil.CONN_ESTABLISHED or not each.laddr or not each.raddr:
            continue
        if each.laddr.port in ports and each.raddr.ip != each.laddr.ip:
            # gRPC listens on IPv6 sockets, which show an IPv4 peer with this prefix.
            hosts.add(each.raddr.ip.removeprefix("::ffff:"))
    return hosts


def _health_of(host: str, port: int) -> str | None:
    """Returns the body of the host's `/health`, or None if no gateway answers there."""
    connection = http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().read(1024).decode(errors="replace")
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


if __name__ == "__main__":
    await_drain()
