import json

import pytest
from typer.testing import CliRunner

from warmfleet.cli.main import app
from warmfleet.core.errors import ConfigError
from warmfleet.simulator import workloads


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "[red]$\\trace$.jsonl"
    line = {"input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]}
    path.write_text("".join(json.dumps(line | {"timestamp": ms}) + "\n" for ms in (0, 9000)))
    return path


def simulate(*arguments):
    result = CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_json_has_hit_rate_time_and_balance(trace):
    result = json.loads(simulate(trace, "--json", "--workers", 2, "--prefill-tokens-per-s", 1000))
    assert result["hit_rate"] == 1024 / 2200
    assert result["mean_ttft_s"] == pytest.approx((1.1 + 0.076) / 2)
    assert (result["load_imbalance"], result["num_blocks"]) == (2, 2000)


def test_a_sweep_is_printed_and_drawn(trace, tmp_path):
    text = simulate(trace, "--sweep", "8, 4", "--plot", tmp_path / "plot.png")
    assert trace.name in text and "clairvoyant" in text and "46.5%" in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_with_no_trace_traffic_is_generated_to_suit_the_fleet(monkeypatch):
    monkeypatch.setattr(workloads, "NUM_REQUESTS", 300)
    result = json.loads(simulate("--json", "--workload", "agent", "--prefill-tokens-per-s", 250))
    assert result["num_requests"] == 300
    assert result["hit_rate"] > 0.5 > result["utilization"]


def test_a_model_and_a_gpu_size_the_pools(trace, tiny_model):
    sizes = [
        json.loads(simulate(trace, "--json", "--model", tiny_model, "--gpu-memory-gb", gb))
        for gb in (3, 4)
    ]
    assert sizes[1]["num_blocks"] / sizes[0]["num_blocks"] == pytest.approx(1.6 / 0.7, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "1,000"], "--sweep"),
        (["--sweep", ""], "--sweep"),
        (["--plot", "plot.txt"], r"\.png"),
        (["--plot", "missing/plot.png"], "folder"),
        (["--workload", "chat"], "not both"),
        (["--gpu-memory-gb", 80], "give both"),
        (["--workers", 0], "workers"),
        (["--prefill-workers", 8], "none to decode"),
        (["--min-workers", 3, "--max-workers", 2], "more than --max-workers"),
        (["--max-workers", 1000, "--num-blocks", 10**6], "1000 workers"),
        (["--block-size", 16], "line 1 .*--block-size"),
        (["--num-blocks", 10**9], "more than"),
        (["--sweep", 10**9], "more than"),
    ],
)
def test_a_mistake_is_named(trace, arguments, message):
    with pytest.raises(ConfigError, match=message):
        simulate(trace, *arguments)


def test_what_came_from_a_tier_is_printed(trace):
    fleet = "--workers", 2, "--routing", "round-robin", "--disk-blocks", 8
    assert "46.5% from disk" in simulate(trace, *fleet)
    assert json.loads(simulate(trace, *fleet, "--json"))["disk_hit_rate"] == 1024 / 2200


def test_an_autoscaled_fleet_with_a_prefill_worker_is_described(trace):
    fleet = "--min-workers", 2, "--max-workers", 3, "--prefill-workers", 1
    text = simulate(trace, *fleet, "--sweep", 8)
    assert all(words in text for words in ("Token gap", "1 prefill workers", "at most 3 workers"))
    result = json.loads(simulate(trace, *fleet, "--json", "--no-interference"))
    assert result["worker_hours"] == pytest.approx(3 * 9 / 3600, rel=0.02)
    assert (result["workers"], result["p99_gap_s"]) == (3, 0.02)
