"""An embedded fleet's start, size and end, with a tiny model."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from support.adapters import adapter_folder, assert_greedy_with, write_adapter
from support.checkpoints import write_tiny_llama
from support.reference import assert_greedy
from support.served import FREE_PORTS, Served, assert_one_sentence, eventually, is_alive, warmfleet
from support.wired import prompt_of
from warmfleet import LLM, Client, InvalidRequestError, SamplingParams
from warmfleet.api.request import Request
from warmfleet.core.errors import ModelError

FLOAT32 = ["--dtype", "float32"]
SMALL = ["--num-blocks", 600, *FLOAT32]


def long_stream(client, prompt="Hello"):
    """A stream that has begun, and its first tokens."""
    params = SamplingParams(temperature=0, max_tokens=600, ignore_eos=True)
    chunks = client.stream(prompt, params)
    return chunks, list(next(chunks).token_ids)


def finish(chunks, token_ids):
    return token_ids + [token_id for chunk in chunks for token_id in chunk.token_ids]


def is_head(process):
    return any(word.endswith("head.py") for word in process.cmdline())


def test_a_missing_model_is_one_sentence(tmp_path):
    done = warmfleet("serve", tmp_path / "nothing", *FREE_PORTS, check=False)
    assert_one_sentence(done, "nothing")


@pytest.mark.ray
@pytest.mark.slow
def test_a_workers_own_error_is_one_sentence(tiny_model):
    done = warmfleet("serve", tiny_model, "--num-blocks", 2**31 - 1, *FREE_PORTS, check=False)
    assert_one_sentence(done, "Worker 0", "GiB")


@pytest.mark.skipif(shutil.which("nvidia-smi"), reason="needs a machine with no GPU")
@pytest.mark.ray
@pytest.mark.slow
def test_more_gpus_than_the_machine_has_is_an_error_with_both_counts(tiny_model):
    flags = ["--device", "cuda", "--workers", 3, *FREE_PORTS]
    assert_one_sentence(warmfleet("serve", tiny_model, *flags, check=False), "3 GPUs", "has 0")


def test_detaching_needs_a_cluster(tiny_model):
    assert_one_sentence(warmfleet("serve", tiny_model, "--detach", check=False), "--ray-address")


@pytest.mark.ray
@pytest.mark.slow
def test_a_failed_start_of_ray_is_repeated_and_ctrl_c_then_leaves_no_process(tiny_model):
    with Served("serve", tiny_model, *SMALL, wait=False, start_new_session=True) as served:
        eventually(lambda: "Starting Ray" in served.log, 120)
        (head,) = eventually(lambda: [p for p in served.descendants() if is_head(p)])
        head.kill()
        eventually(lambda: "Loading the model" in served.log, 120)
        processes = served.descendants()
        os.killpg(served.process.pid, signal.SIGINT)  # as a terminal does
        assert served.process.wait(60) == 130
        assert not list(filter(is_alive, processes))
        assert "Traceback" not in served.log


@pytest.mark.ray
@pytest.mark.slow
def test_a_fleet_scales_under_traffic_and_sigterm_drains_it_to_disk(tiny_model, tmp_path):
    flags = ["--drain-timeout", 120, "--disk-cache-dir", "blocks"]
    with (
        Served("serve", tiny_model, *SMALL, *flags, cwd=tmp_path) as served,
        Client(served.address) as client,
    ):
        warmfleet("scale", 2, "--address", served.address)
        assert [worker.state for worker in client.status().workers] == ["ready"] * 2
        both = [psutil.Process(worker.pid) for worker in client.status().workers]
        streams = [long_stream(client, prompt=f"Story {number}") for number in range(4)]
        eventually(lambda: all(w.stats.generated_tokens for w in client.status().workers))
        client.scale(1)
        assert [len(finish(*stream)) for stream in streams] == [600] * 4
        eventually(lambda: len(client.status().workers) == sum(map(is_alive, both)) == 1)
        eventually(lambda: client.status().workers[0].stats.adopted_blocks >= 600 // 16)
        assert "Moving a request" not in served.log

        processes = served.descendants()
        history = client.tokenize("Hello")
        stream = long_stream(client)
        worker = psutil.Process(client.status().workers[0].pid)
        worker.suspend()  # so that the stream is sure to outlast the signal
        served.process.terminate()
        eventually(lambda: httpx.get(f"{served.url}/health").status_code == 503)
        time.sleep(4)  # longer than Ray's own handler of SIGTERM would let the process live
        worker.resume()
        history += finish(*stream)
        assert len(history) == 601 and served.process.wait(60) == 0
        assert not list(filter(is_alive, processes))
        assert "Traceback" not in served.log

    with LLM(tiny_model, dtype="float32", num_blocks=64, disk_cache_dir=tmp_path / "blocks") as llm:
        (result,) = llm.generate({"prompt_token_ids": history}, SamplingParams(temperature=0))
    assert result.cache_report.hit_disk == 592
    assert_greedy(tiny_model, history, result.outputs[0].token_ids)


def update_under_traffic(served, client, old, folder):
    """Returns the new model, which has no tokenizer."""
    new, first = write_tiny_llama(folder, seed=1), client.model_info().weights_version
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "empty").mkdir()
    (folder / "empty" / "model.safetensors").touch()
    with pytest.raises(InvalidRequestError, match=r"no config\.json"):
        client.update_weights(folder / "empty")
    with pytest.raises(InvalidRequestError, match="allowed-model-dirs"):
        client.update_weights(old)

    def ask_until_it_changes():
        params, results = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True), []
        while not results or results[-1].weights_version == first:
            results += client.generate("Hello", params, use_tqdm=False)
        return results

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask_until_it_changes) for _ in range(3)]
        done = warmfleet("update-weights", new, "--address", served.address, "--admin-key", "admin")
    second = client.status().weights_version
    assert second in done.stdout and second == client.model_info().weights_version != first
    answers = {
        (result.weights_version, tuple(result.outputs[0].token_ids))
        for asker in askers
        for result in asker.result()
    }
    for version, token_ids in answers:
        assert_greedy({first: old, second: new}[version], client.tokenize("Hello"), list(token_ids))
    body = httpx.post(f"{served.url}/v1/completions", json={"prompt": "Hi"}, timeout=60).json()
    assert body["weights_version"] == second and body["system_fingerprint"].startswith(second)
    return new


@pytest.mark.ray
@pytest.mark.slow
def test_ranks_pull_take_weights_and_adapters_and_restart_as_a_group(tiny_model, tmp_path):
    flags = ["--tensor-parallel-size", 2, "--workers", 2, "--host-cache-gb", 0.01, "--internal-tls"]
    flags += ["--admin-key", "admin", "--allowed-model-dirs", tmp_path, "--drain-timeout", 300]
    flags += ["--enable-lora", "--lora-modules", f"first={adapter_folder(tiny_model, 0)}"]
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with Served("serve", tiny_model, *flags, "--num-blocks", 200, *FLOAT32) as served:
        client, model = Client(served.address, api_key="admin"), tiny_model

        def generate(prompts):
            results = client.generate(prompt_token_ids=prompts, sampling_params=params)
            for result in results:
                assert_greedy(model, result.prompt_token_ids, result.outputs[0].token_ids)
            return [result.cache_report for result in results]

        prefix = prompt_of(1024)
        generate([prefix])
        tails = [prefix + prompt_of(400, seed + 1) for seed in range(16)]
        assert any(report.hit_peer for report in generate(tails))
        # The two pools hold ten tails at most. Which ten depends on placement and on eviction.
        assert any(report.hit_host for tail in tails for report in generate([tail]))

        pinned = client.pin_requests([Request(prompt_of(170, 99))])
        live = shutil.copytree(adapter_folder(tiny_model, 1), tmp_path / "adapter")
        client.load_lora_adapter("live", live)
        shutil.rmtree(live)
        model = update_under_traffic(served, client, tiny_model, tmp_path)
        assert generate([prefix])[0].num_cached_tokens == 0
        eventually(lambda: 10 in [w.stats.running_blocks for w in client.status().workers])
        stream = long_stream(client)
        workers = client.status().workers
        ranks = [psutil.Process(pid) for worker in workers for pid in worker.rank_pids]
        ranks[1].kill()
        ranks[3].kill()
        assert_greedy(model, client.tokenize("Hello"), finish(*stream))
        eventually(lambda: not any(map(is_alive, ranks)))
        eventually(
            lambda: [(w.state, w.restarts) for w in client.status().workers] == [("ready", 1)] * 2
        )
        eventually(lambda: 10 in [w.stats.running_blocks for w in client.status().workers])
        assert generate([prompt_of(170, 99)])[0].num_cached_tokens == 160
        eventually(lambda: client.pins() == [pinned])
        for seed, name in enumerate(["first", "live"]):
            judge = write_adapter(model, seed)  # the same factors, over the new weights
            for result in client.generate(["Hello", "Hi"], params, model=name):
                assert_greedy_with(judge, result.prompt_token_ids, result.outputs[0].token_ids)

        processes = served.descendants()
        served.process.kill()
        eventually(lambda: not any(map(is_alive, processes)))


@pytest.mark.ray
@pytest.mark.slow
def test_llm_with_two_workers_starts_a_fleet_updates_rescues_and_ends_it(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.delenv("RAY_worker_niceness", raising=False)
    first = shutil.copytree(tiny_model, tmp_path / "first")
    second, third, damaged = (tmp_path / name for name in ("second", "third", "damaged"))
    for seed, folder in enumerate((second, third, damaged), start=1):
        folder.mkdir()
        write_tiny_llama(folder, seed=seed)
    config = json.loads((damaged / "config.json").read_text())
    (damaged / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    before = set(psutil.Process().children(recursive=True))

    def worker_processes():
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                if "WorkerActor" in "".join(process.cmdline()):
                    yield process

    def assert_serves(folder, version):
        (result,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))
        assert_greedy(folder, result.prompt_token_ids, result.outputs[0].token_ids)
        assert result.weights_version == version

    with LLM(first, workers=2, num_blocks=64, dtype="float32") as llm:
        started = set(psutil.Process().children(recursive=True)) - before
        workers = list(worker_processes())
        assert [worker.nice() for worker in workers] == [psutil.Process().nice()] * 2
        assert_serves(second, llm.update_weights(second))

        # A trainer deletes its old checkpoints, and then the workers die.
        shutil.rmtree(first)
        shutil.rmtree(second)
        for worker in workers:
            worker.kill()
        eventually(lambda: len(set(worker_processes()) - set(workers)) == 2, 120)
        with pytest.raises(ModelError, match="differs in rms_norm_eps"):
            llm.update_weights(damaged)
        version = llm.update_weights(third)
        assert version.startswith("2-")
        assert_serves(third, version)
    assert len(started) >= 4
    assert not list(filter(is_alive, started))


@pytest.mark.ray
@pytest.mark.slow
def test_a_short_chaos_run_on_the_real_model_loses_nothing(real_model):
    script = Path(__file__).parents[2] / "benchmarks" / "chaos.py"
    arguments = ["--model", real_model, "--streams", "40", "--faults", "5", "--hang-timeout", "5"]
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = re.findall(r"^- (\w+): (.*)", done.stdout, re.MULTILINE)
    results = {name: json.loads(value) for name, value in figures}
    assert (results["streams"], results["failed"], results["different"]) == (40, 0, 0)
    assert results["failovers"] >= 3
