"""Four workloads on warmfleet, vLLM and llama.cpp's server, in turns, beside the machine's limit.

    python benchmarks/peers.py --vllm ENV/bin/python --llama-server BINARY --gguf MODEL-f16.gguf

All get the same cores and token ids, and are greedy. Each round has new prompts, so it is cold. A
peer's settings may be given several times; its fastest then counts, for each workload.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import reporting
from fleets import random_tokens
from machine_limits import Limits
from peer_engines import CORES, VLLM_ENVIRONMENT, LlamaServer, OfflineLlm

from warmfleet.core.options import DEFAULT_MODEL
from warmfleet.models import open_checkpoint
from warmfleet.workers.cpu import sizing

NUM_BLOCKS = 1200
VLLM_SETTINGS = [
    json.dumps({"dtype": sizing.preferred_dtype(), "block_size": size}) for size in (32, 128)
]
LLAMA_FLAGS = [
    "-np 32 -c 16384 --kv-unified -fa on",
    "-np 32 -c 32768 --no-kv-unified -fa on -ub 2048",
]


@dataclass(frozen=True)
class Workload:
    num_prompts: int
    num_prefixes: int
    prefix_tokens: int
    tail_tokens: int
    max_tokens: int

    def prompts(self, seed):
        return [
            random_tokens(self.prefix_tokens, (self, seed, index % self.num_prefixes))
            + random_tokens(self.tail_tokens, (self, seed, "tail", index))
            for index in range(self.num_prompts)
        ]

    def least_seconds(self, config, flops_per_s, bytes_per_s):
        """Each distinct token is computed once, and each step reads one token's 16-bit weights.

        For a model whose layers are alike, and attend to every token.
        """
        attention, layer = config.attentions[0], config.layers[0]
        heads = attention.num_heads * attention.head_size
        keys = 2 * attention.num_kv_heads * attention.head_size
        inner = layer.mlp_size + (
            layer.experts.per_token * layer.experts.size if layer.experts else 0
        )
        rest = config.hidden_size * (2 * heads + 3 * inner)
        body = config.num_layers * (config.hidden_size * keys + rest)
        head = config.hidden_size * config.vocab_size

        def flops(start, stop):
            return sum(2 * body + 4 * config.num_layers * heads * at for at in range(start, stop))

        length = self.prefix_tokens + self.tail_tokens
        prefill = self.num_prefixes * flops(0, self.prefix_tokens)
        prefill += self.num_prompts * flops(self.prefix_tokens, length)
        # Past its keys and values, the last layer is needed only where a token is sampled.
        prefill *= 1 - rest / body
        steps = (self.num_prompts * (flops(at, at + 1) + 2 * head) for at in self._decoded(length))
        read_s = 2 * (body + head) / bytes_per_s
        prefill += self.num_prompts * 2 * head
        return prefill / flops_per_s + sum(max(step / flops_per_s, read_s) for step in steps)

    def _decoded(self, length):
        return range(length, length + self.max_tokens - 1)


WORKLOADS = {
    "classify": Workload(256, 8, 512, 48, 1),
    "fan-out": Workload(32, 1, 640, 0, 64),
    "no-sharing": Workload(16, 16, 256, 0, 64),
    "one-stream": Workload(1, 1, 128, 0, 128),
}
WARM_UP = Workload(4, 2, 64, 16, 4)


def start_engines(stack, arguments, folder, log):
    def started(engine):
        stack.enter_context(contextlib.closing(engine)).run(WARM_UP.prompts(0), WARM_UP.max_tokens)
        return engine

    def ours(checkout):
        # Forced lengths make a small model loop, which would flatter drafts.
        settings = {"num_blocks": NUM_BLOCKS}
        if "speculation" in (checkout / "warmfleet/core/options.py").read_text():
            settings["speculation"] = "off"
        variables = {"PYTHONPATH": str(checkout.resolve())}
        return started(OfflineLlm(sys.executable, "warmfleet", folder, settings, log, variables))

    engines = {"warmfleet": ours(Path(__file__).resolve().parent.parent)}
    engines |= {f"warmfleet in {checkout}": ours(checkout) for checkout in arguments.checkout}
    for text in (arguments.vllm_settings or VLLM_SETTINGS) if arguments.vllm else ():
        settings = {"max_model_len": 1024} | json.loads(text)
        variables = VLLM_ENVIRONMENT | {"LD_PRELOAD": settings.pop("LD_PRELOAD", arguments.preload)}
        vllm = OfflineLlm(arguments.vllm, "vllm", folder, settings, log, variables)
        engines[f"vLLM {text}"] = started(vllm)
    for gguf in arguments.gguf if arguments.llama_server else ():
        for flags in arguments.llama_flags or LLAMA_FLAGS:
            server = LlamaServer(arguments.llama_server, gguf, flags, log)
            engines[f"llama.cpp {Path(gguf).name} {flags}"] = started(server)
    return engines


def compare(name, engines, rounds, limits, config):
    workload, seconds, agreed, rates = WORKLOADS[name], {}, {}, []
    for seed in range(rounds):
        prompts, firsts = workload.prompts(seed), None
        rates.append(limits.measure())
        for label, engine in engines.items():
            elapsed_s, outputs = engine.run(prompts, workload.max_tokens)
            firsts = firsts or [output[0] for output in outputs]
            seconds.setdefault(label, []).append(elapsed_s)
            same = (output[0] == first for output, first in zip(outputs, firsts, strict=True))
            agreed.setdefault(label, []).extend(same)
    flops_per_s, bytes_per_s = map(max, zip(*rates, strict=True))
    limit_s = workload.least_seconds(config, flops_per_s, bytes_per_s)
    reporting.heading(name)
    rates_text = f"{flops_per_s / 1e9:.0f} GFLOPS, {bytes_per_s / 1e9:.1f} GB/s"
    reporting.figure(f"the limit is {limit_s:.2f} s ({rates_text})")
    table = reporting.Table("engine", "seconds", "range", "times ours", "first tokens as ours")
    for label, times in seconds.items():
        median_s = statistics.median(times)
        ratio = median_s / statistics.median(seconds["warmfleet"])
        spread = f"{min(times):.2f} to {max(times):.2f}"
        table.row(label, median_s, spread, ratio, f"{statistics.mean(agreed[label]):.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--checkout", action="append", type=Path, default=[], help="another version of warmfleet"
    )
    parser.add_argument("--vllm", help="the Python of an environment with vLLM")
    parser.add_argument("--vllm-settings", action="append", help="keywords of its LLM, as JSON")
    parser.add_argument(
        "--preload", default="", help="vLLM's LD_PRELOAD, if its settings name none"
    )
    parser.add_argument("--llama-server")
    parser.add_argument("--llama-flags", action="append", help="give as --llama-flags='...'")
    parser.add_argument(
        "--gguf", action="append", help="the model, converted by llama.cpp's own script"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.llama_server and not arguments.gguf:
        parser.error("--llama-server needs --gguf")
    for checkout in arguments.checkout:
        if not (checkout / "warmfleet" / "__init__.py").is_file():
            parser.error(f"--checkout {checkout} has no warmfleet package")
    checkpoint, limits = open_checkpoint(arguments.model), Limits(len(CORES))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".log", delete=False))
        print(f"The engines log to {log.name}", flush=True)
        engines = start_engines(stack, arguments, str(checkpoint.folder), log)
        for name in arguments.workloads:
            compare(name, engines, arguments.rounds, limits, checkpoint.config)
    weights = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    pool = (
        NUM_BLOCKS * sizing.pool_layout(checkpoint.config, 16, sizing.preferred_dtype()).block_bytes
    )
    peak = engines["warmfleet"].peak_bytes
    reporting.figure(
        f"warmfleet's peak memory: {peak >> 20} MiB; weights {weights >> 20}, pool {pool >> 20}"
    )


if __name__ == "__main__":
    main()
