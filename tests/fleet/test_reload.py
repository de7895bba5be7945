"""SIGHUP to a real `warmfleet serve`. tests/gateway/test_reload.py has the rules of a reload."""

import signal

import httpx
import psutil
import pytest

from support.served import Served, eventually
from warmfleet import Client


def logged(served, message):
    return [record for record in served.records() if record["message"] == message]


def test_sighup_does_not_end_a_plain_serve(fleet):
    with Client(fleet.address) as client:
        before = {worker.pid for worker in client.status().workers}
        fleet.process.send_signal(signal.SIGHUP)
        eventually(lambda: logged(fleet, "Reloaded."))
        assert {worker.pid for worker in client.status().workers} == before


@pytest.mark.ray
@pytest.mark.slow
def test_every_gateway_process_and_a_replacement_take_the_new_keys(tiny_model, tmp_path):
    def accepted():
        """Each request is a new connection, so both processes are all but sure to be asked."""
        with httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), timeout=60) as http:
            return {
                key
                for key in ["old", "new"] * 20
                if http.get(url, headers={"authorization": f"Bearer {key}"}).is_success
            }

    config = tmp_path / "keys.yaml"
    config.write_text("api-key: old")
    flags = ["--config", config, "--gateways", 2, "--num-blocks", 64, "--hang-timeout", 60]
    with Served("serve", tiny_model, *flags) as served:
        url = f"{served.url}/v1/models"
        assert accepted() == {"old"}
        config.write_text("api-key: new")
        served.process.send_signal(signal.SIGHUP)
        eventually(lambda: logged(served, "Reloaded."))
        assert accepted() == {"new"}
        eventually(lambda: len(logged(served, "Serving.")) >= 2)  # Ray forwards lines late.
        assert len(logged(served, "Serving.")) == 2  # Neither had to be replaced.

        def is_gateway(process):
            try:
                return process.name().startswith("ray::_GatewayP")
            except psutil.NoSuchProcess:
                return False

        next(filter(is_gateway, served.descendants())).kill()
        eventually(lambda: len(logged(served, "Serving.")) == 3, 120)
        assert accepted() == {"new"}
