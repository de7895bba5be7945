"""How long `LLM` and a two-worker fleet take to be ready, with weights and kernels on disk.

A first request that is as quick as the second has waited for no compilation.
"""

import subprocess
import sys
import time

import reporting
from fleets import Served

from warmfleet import Client, SamplingParams

OFFLINE = "from warmfleet import LLM; llm = LLM(); print(flush=True)"


def main():
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", OFFLINE], stdout=subprocess.PIPE) as script:
        assert script.stdout.readline() == b"\n"
        reporting.figure(f"LLM: {time.perf_counter() - began:.1f} s")

    began = time.perf_counter()
    with Served("serve", "--workers", 2) as served, Client(served.address) as client:
        reporting.figure(f"two workers: {time.perf_counter() - began:.1f} s")
        client.model_info()
        params = SamplingParams(max_tokens=4, top_p=0.9, logprobs=2, repetition_penalty=1.1, n=2)
        for name in ("first", "second", "third"):
            began = time.perf_counter()
            client.generate(f"{name} word " * 10, params)
            reporting.figure(f"{name} request: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
