"""A real Prometheus, the dashboards' queries, and a fleet's numbers made up for the exporter."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.served import eventually
from warmfleet.core.ownership import number_of
from warmfleet.frontend.observer import RequestRecord
from warmfleet.gateway.metrics.exporter import Metrics, render_metrics
from warmfleet.wire.advice import CacheAdvice, MissCause
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Priority, Start
from warmfleet.wire.reports import WorkerStats
from warmfleet.wire.status import ControllerStatus, FleetStatus, IndexStats, WorkerStatus
from warmfleet.wire.timeline import Marks

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
NO_HASHES = np.empty((0, 2), np.uint64)
REPORT = CacheReport(48, 16, 32, 64, 80, 96, 7, 11)
STAMP = CacheAdvice("messages[0]", "changed", 3, 90, "Move the time.")
KEYS = CacheAdvice("tools[1]", "reordered", 50, 35, "Keep the keys' order.")


def needs(program, source):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is missing: {source}")


needs_prometheus = needs("prometheus", "install Debian's package `prometheus`")
needs_promtool = needs("promtool", "install Debian's package `prometheus`")


def check(*command, **popen):
    """The output of a checker, which must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **popen)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dashboards():
    folder = DEPLOY / "grafana" / "dashboards"
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def panel_queries(fleet, window):
    """Each query by (panel, legend), with Grafana's variables filled in."""
    return {
        (panel["title"], target["legendFormat"]): re.sub(
            r"\$__(rate_interval|range)",
            window,
            target["expr"].replace("$fleet", fleet).replace("$tenant", ".*"),
        )
        for board in dashboards().values()
        for panel in board["panels"]
        for target in panel.get("targets", [])
    }


def samples(text):
    return [s for family in text_string_to_metric_families(text) for s in family.samples]


def values(text, name, label=None, **where):
    """One metric's values by `label`, or its one value."""
    found = [
        sample
        for sample in samples(text)
        if sample.name == f"warmfleet_{name}" and where.items() <= sample.labels.items()
    ]
    if label is not None:
        return {sample.labels[label]: sample.value for sample in found}
    (only,) = found
    return only.value


class Prometheus:
    """Scrapes `target` four times a second. A context manager."""

    def __init__(self, folder, target):
        config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._log = folder / "prometheus.log"
        command = [
            "prometheus",
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            "--web.listen-address=127.0.0.1:0",
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stderr=log)

    def __enter__(self):
        try:
            self._url = f"http://{eventually(self._address)}/api/v1/query"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def query(self, query, at=None):
        """Its series at a time, or now, as (labels, value)."""
        params = {"query": query} | ({"time": at} if at else {})
        answer = httpx.get(self._url, params=params, timeout=60, trust_env=False).json()
        assert answer["status"] == "success", answer
        return [(item["metric"], float(item["value"][1])) for item in answer["data"]["result"]]

    def wait_for(self, *conditions):
        """The time of a scrape at which all hold. On a busy machine, later ones may time out."""
        query = " and on () ".join(["timestamp(warmfleet_status_up)", *conditions])
        ((_, time),) = eventually(lambda: self.query(query))
        return time

    def _address(self):
        log = self._log.read_text()
        assert self._process.poll() is None, log
        found = re.search(r'"Listening on" .*address=(\S+)', log)
        return "ready to receive" in log and found and found[1]


def worker_stats(steps):
    """A worker's numbers after `steps` equal stretches of work."""
    return WorkerStats(
        num_waiting=3,
        num_running=5,
        queued_tokens=700,
        running_blocks=10,
        cached_blocks=70,
        free_blocks=20,
        host_cached_blocks=30,
        host_free_blocks=90,
        prompt_tokens=CacheReport(hit_local=300 * steps, miss_new=100 * steps),
        generated_tokens=50 * steps,
        computed_prompt_tokens=110 * steps,
        evictions=6 * steps,
        host_evictions=2 * steps,
        eviction_ages=(steps, 0, 2 * steps, 0, 0, 0, 0, 3 * steps, 0),
        eviction_age_sum_s=20000.0 * steps,
        preemptions=4 * steps,
        pulls=9 * steps,
        failed_pulls=steps,
        pulled_blocks=40 * steps,
        adopted_blocks=3 * steps,
        disk_used_bytes=2**20,
        disk_read_blocks=7 * steps,
        disk_written_blocks=8 * steps,
        failed_disk_reads=steps,
        prefetched_blocks=5 * steps,
        prefetch_hit_blocks=4 * steps,
        prepared_tokens=60 * steps,
        blocks_by_tenant={number_of(""): 50, number_of("search"): 30},
    )


def fleet_status(steps, name="default", restarts=0):
    """Two workers and a controller that have all run for `steps`."""
    index = IndexStats(
        entries=200,
        lag_s=0.004,
        events=500 * steps,
        gap_repairs=steps,
        drift_repairs=2 * steps,
        curve_prompt_tokens=1000 * steps,
        curve_hit_tokens=tuple(hits * steps for hits in (400, 500, 600, 700, 800)),
    )
    workers = tuple(
        WorkerStatus(
            slot,
            "ready",
            epoch=2 * restarts + slot,
            restarts=restarts,
            stats=worker_stats(steps * (slot + 1)),
        )
        for slot in range(2)
    )
    causes = (
        MissCause("changed", "messages[0]", steps, 90 * steps, STAMP),
        MissCause("key_order", "tools", 2 * steps, 70 * steps, KEYS),
    )
    controller = ControllerStatus("ready", 1, restarts, index)
    return FleetStatus(name, "a/model", 16, 2, controller, workers, causes if steps else ())


def request_record(outcome="completed", **changes):
    fields = {
        "request_id": "r",
        "outcome": outcome,
        "priority": Priority.ONLINE,
        "arrived_s": 0.0,
        "duration_s": 0.3,
        "hashes": NO_HASHES,
        "hash_with_answer": lambda: NO_HASHES,
        "num_prompt_tokens": 354,
        "num_generated_tokens": 3,
        "num_choices": 1,
        "report": REPORT,
        "marks": Marks(started_s=0.1, first_token_s=0.1, ended_s=0.3),
    }
    return RequestRecord(**fields | changes)


async def scrape(status, num_requests=0):
    """The `/metrics` of a gateway that has seen `num_requests` equal requests."""

    async def read_status():
        return status

    metrics = Metrics(status.name, read_status, model_name="chat")
    for _ in range(num_requests):
        metrics.on_placed(0.0003)
        metrics.on_failover()
        metrics.on_refused("invalid")
        metrics.on_started(Start(1, REPORT, queued_s=0.02, saved_s=0.5), NO_HASHES, 354)
        metrics.on_first_token(0.1)
        for gap_s in (None, 0.012, 0.03):
            metrics.on_token(gap_s)
        metrics.on_finished(request_record())
    return (await render_metrics([metrics])).decode()
