"""`kubectl delete` of the serving manifest stops each pod once those that need it have ended."""

import contextlib
import os
import socket
import subprocess

import psutil
import pytest

from support.http_gateway import Engine
from support.kubernetes import LOOPBACK
from support.manifests import resources
from support.monitoring import needs
from support.served import eventually
from warmfleet.cli import await_drain as hook
from warmfleet.core.options import FleetOptions, GatewayOptions

GATEWAY_HOST = "127.0.0.2"  # another machine, as the hook sees it


def pod_of(kind):
    (resource,) = resources(kind)
    return resource["spec"]["template"]["spec"]


def pre_stop(pod):
    return pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]


def test_kuberay_does_not_wait_for_a_redis_that_is_deleted_with_it():
    (cluster,), (redis,) = resources("RayCluster"), resources("StatefulSet")
    assert cluster["metadata"]["annotations"]["ray.io/gcs-ft-deletion-timeout"] == "1"
    # So nothing cleans Redis, and its volume must not stay behind with users' prompts on it.
    assert redis["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"


def test_rays_pods_outlast_a_gateways_drain_and_redis_outlasts_them():
    (cluster,), gateway = resources("RayCluster"), pod_of("Deployment")
    _, pause_s = pre_stop(gateway)
    assert int(pause_s) < hook.PAUSE_S and GatewayOptions().http_port == hook.GATEWAY_PORT
    for group in [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        assert pre_stop(pod) == ["python", "-m", hook.__name__]
        grace_s = pod["terminationGracePeriodSeconds"]
        assert hook.PAUSE_S + FleetOptions().drain_timeout < grace_s
        assert grace_s < pod_of("StatefulSet")["terminationGracePeriodSeconds"]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with contextlib.closing(Engine(tiny_model, num_blocks=16)) as engine:
        yield engine


@pytest.fixture
def connected_gateway(monkeypatch):
    """Connects `GATEWAY_HOST` to a server here. The hook sees the sockets of this process alone."""
    monkeypatch.setattr(psutil, "net_connections", psutil.Process().net_connections)
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        socket.create_connection(server.getsockname(), source_address=(GATEWAY_HOST, 0)),
        server.accept()[0],
    ):
        yield


def test_the_hook_waits_until_a_draining_gateway_has_ended(engine, connected_gateway):
    sleeps = []
    with contextlib.ExitStack() as running:
        gateway = running.enter_context(engine.gateway(host=GATEWAY_HOST))

        def sleep(seconds):
            sleeps.append(seconds)
            gateway.frontend.draining = True  # It begins during the hook's pause.
            if len(sleeps) == 4:
                running.close()

        hook.await_drain(gateway.http.port, sleep)
    assert len(sleeps) == 4


@pytest.mark.parametrize("has_workers", [True, False])
def test_the_hook_only_pauses_for_a_gateway_that_stays(engine, connected_gateway, has_workers):
    sleeps = []
    with engine.gateway(host=GATEWAY_HOST) as gateway:
        gateway.ready = has_workers
        hook.await_drain(gateway.http.port, sleeps.append)
    assert sleeps == [hook.PAUSE_S]


def test_the_hook_ends_at_once_if_what_is_connected_is_no_gateway(connected_gateway):
    assert hook.connected_hosts() == {GATEWAY_HOST}
    with socket.socket() as refusing:  # It is bound, but does not listen.
        refusing.bind((GATEWAY_HOST, 0))
        sleeps = []
        hook.await_drain(refusing.getsockname()[1], sleeps.append)
    assert sleeps == []


@needs("redis-cli", "install Debian's package `redis-server`")
def test_rediss_hook_waits_until_the_head_has_left(tmp_path):
    path = tmp_path / "redis.sock"
    flags = ["--port", "0", "--unixsocket", path, "--requirepass", "secret", "--dir", tmp_path]
    *shell, script = pre_stop(pod_of("StatefulSet"))
    # The hook reaches this test's Redis, and says each time that it has to wait.
    doubles = f'redis_cli() {{ redis-cli -s {path} "$@"; }}; sleep() {{ echo waiting; }}\n'
    command = [*shell, doubles + script.replace("redis-cli", "redis_cli")]
    environment = {"PATH": os.environ["PATH"], "REDIS_PASSWORD": "secret"}

    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(subprocess.Popen(["redis-server", *flags], cwd=tmp_path))
        stack.callback(redis.kill)
        eventually(path.exists)
        head = stack.enter_context(socket.socket(socket.AF_UNIX))
        head.connect(str(path))
        waiting = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        )
        stack.callback(waiting.kill)
        assert [waiting.stdout.readline() for _ in range(2)] == ["waiting\n"] * 2
        head.close()
        waiting.communicate(timeout=60)
        assert waiting.returncode == 0
