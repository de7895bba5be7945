"""Starts warmfleet, vLLM or llama.cpp's server in a process of its own, and times a batch on it.

As a script it is the child that holds an `LLM`, so it imports nothing that vLLM's Python lacks.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

CORES = sorted(os.sched_getaffinity(0))
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",  # Otherwise it looks for "cpu" in its own version.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",  # Its clock runs on while it is stopped.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


class EngineError(RuntimeError):
    """An engine's process ended. Its log says why."""


class Process:
    """Stopped between its turns, so that its idle threads take nothing from the others."""

    def __init__(self, command, **options):
        self._process = subprocess.Popen(command, start_new_session=True, text=True, **options)
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)

    def run(self, prompts, max_tokens, **ending):
        """Returns the seconds taken, and each prompt's new tokens."""
        self._signal(signal.SIGCONT)
        try:
            began = time.perf_counter()
            outputs = self._generate(prompts, max_tokens, **ending)
            seconds = time.perf_counter() - began
        finally:
            self._signal(signal.SIGSTOP)
        assert ending or [len(output) for output in outputs] == [max_tokens] * len(prompts)
        return seconds, outputs

    def close(self):
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


class OfflineLlm(Process):
    """`package` is warmfleet or vllm: they have the same offline API."""

    def __init__(self, python, package, model, settings, log, variables=()):
        command = [python, __file__, package, model, json.dumps(settings)]
        environment = os.environ | dict(variables)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        super().__init__(command, env=environment, **pipes)

    def _wait_until_ready(self):
        self._answer()

    def _answer(self):
        if line := self._process.stdout.readline():
            return line
        raise EngineError(f"{self._process.args} has ended; see the log.")

    def _generate(self, prompts, max_tokens, may_end=False):
        print(json.dumps([prompts, max_tokens, may_end]), file=self._process.stdin, flush=True)
        outputs, self.peak_bytes = json.loads(self._answer())
        return outputs


class LlamaServer(Process):
    """The client helps it: equal prompts go as one request, and a prefix keeps to one slot."""

    def __init__(self, binary, gguf, flags, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        common = f"--host 127.0.0.1 --port {port} --offline --cache-ram 0 -t {len(CORES)}"
        super().__init__([binary, "-m", gguf, *f"{common} {flags}".split()], stdout=log, stderr=log)

    def _wait_until_ready(self):
        while self._process.poll() is None:
            with contextlib.suppress(OSError), self._opener.open(f"{self._url}/health"):
                return
            time.sleep(0.1)
        raise EngineError(f"{self._process.args} did not start; see the log.")

    def _generate(self, prompts, max_tokens):
        def complete(**fields):
            greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
            body = json.dumps(fields | greedy | {"n_predict": max_tokens, "return_tokens": True})
            with self._opener.open(f"{self._url}/completion", body.encode()) as response:
                answer = json.load(response)
            return [one["tokens"] for one in (answer if isinstance(answer, list) else [answer])]

        if all(prompt == prompts[0] for prompt in prompts):
            return complete(prompt=prompts[0], n_cmpl=len(prompts))
        by_prefix, outputs = {}, [None] * len(prompts)
        for index, prompt in enumerate(prompts):
            by_prefix.setdefault(tuple(prompt[:16]), []).append(index)

        def serve(slot, indices):
            for index in indices:
                [outputs[index]] = complete(prompt=prompts[index], id_slot=slot)

        with ThreadPoolExecutor(len(by_prefix)) as pool:
            list(pool.map(serve, range(len(by_prefix)), by_prefix.values()))
        return outputs


def hold_llm(package, model, settings):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    api = __import__(package)
    llm = api.LLM(model, **json.loads(settings))
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        prompts, max_tokens, may_end = json.loads(line)
        params = api.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=not may_end)
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        outputs = [list(result.outputs[0].token_ids) for result in results]
        print(json.dumps([outputs, peak_bytes()]), file=answers, flush=True)


def peak_bytes():
    """This process's peak memory. `getrusage` would give its parent's, if that is more."""
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+) kB", status.read())[1]) * 1024


if __name__ == "__main__":
    hold_llm(*sys.argv[1:])
