"""Five workloads on warmfleet, vLLM and llama.cpp's server, in turns, beside the machine's limit.

    python benchmarks/peers.py --vllm ENV/bin/python --llama-server BINARY --gguf MODEL-f16.gguf

All get the same cores and token ids, and are greedy. Each round has new prompts, so it is cold. A
peer's settings may be given several times; its fastest then counts, for each workload.

The long context takes minutes a round. To run it briefly, on 2 of its 8 sequences:

    python benchmarks/peers.py --workloads long-context --max-prompts 2 --rounds 1

`--generated latent` races on a model with random weights, of a kind that has no small checkpoint.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import reporting
from fleets import random_tokens
from generated_models import GENERATED, generated_folder
from machine_limits import Limits
from peer_engines import CORES, VLLM_ENVIRONMENT, EngineError, LlamaServer, OfflineLlm

from warmfleet.core.options import DEFAULT_MODEL
from warmfleet.models import open_checkpoint
from warmfleet.workers.cpu import sizing

BLOCK_SIZE = 16


def vllm_settings(config):
    """vLLM sets the size of a block itself for latent attention and for recurrent states."""
    settings = {"dtype": sizing.preferred_dtype()}
    if config.recurrents or any(each.latent for each in config.attentions.values()):
        return [json.dumps(settings)]
    return [json.dumps(settings | {"block_size": size}) for size in (32, 128)]


@dataclass(frozen=True)
class Room:
    """How large the engines' caches are. Workloads with the same room share their engines."""

    num_blocks: int
    max_model_len: int
    vllm_cache_gib: int
    llama_flags: tuple[str, ...]

    def blocks_for(self, config):
        """A recurrent state takes hundreds of blocks, so such a model gets vLLM's bytes."""
        if not config.recurrents:
            return self.num_blocks
        layout = sizing.pool_layout(config, BLOCK_SIZE, sizing.preferred_dtype())
        return (self.vllm_cache_gib << 30) // layout.block_bytes


SHORT = Room(
    num_blocks=1200,
    max_model_len=1024,
    vllm_cache_gib=2,
    llama_flags=(
        "-np 32 -c 16384 --kv-unified -fa on",
        "-np 32 -c 32768 --no-kv-unified -fa on -ub 2048",
    ),
)
LONG = Room(
    num_blocks=4200,
    max_model_len=8192,
    vllm_cache_gib=4,
    llama_flags=("-np 8 -c 65536 --no-kv-unified -fa on -ub 2048",),
)


def stored_items(shape):
    """Counts the items that a token has in one attention layer's cache."""
    return shape.num_kv_parts * shape.num_stored_heads * shape.head_size


def pair_flops(shape, is_decoding):
    """Counts the operations of a token's queries on one key and its value, in one layer.

    A latent is cheapest folded into the queries of a decoding token, and unfolded for a prompt's.
    """
    sizes = shape.head_size + shape.value_size
    if shape.latent and not is_decoding:
        sizes = shape.latent.key_size + shape.head_size - shape.latent.size + shape.output_size
    return 2 * shape.num_heads * sizes


def active_weights(layer, hidden_size):
    """Counts the weights of a layer that one token is multiplied by."""
    num_experts = layer.experts.per_token if layer.experts else 0
    return layer.num_dense_weights(hidden_size) + num_experts * layer.num_expert_weights(
        hidden_size
    )


@dataclass(frozen=True)
class Workload:
    num_prompts: int
    num_prefixes: int
    prefix_tokens: int
    tail_tokens: int
    max_tokens: int
    room: Room = field(default=SHORT, repr=False)

    def with_at_most(self, num_prompts):
        count = min(self.num_prompts, num_prompts or self.num_prompts)
        return replace(self, num_prompts=count, num_prefixes=min(self.num_prefixes, count))

    def prompts(self, seed):
        return [
            random_tokens(self.prefix_tokens, (self, seed, index % self.num_prefixes))
            + random_tokens(self.tail_tokens, (self, seed, "tail", index))
            for index in range(self.num_prompts)
        ]

    def least_seconds(self, config, flops_per_s, bytes_per_s, token_bytes):
        """Each distinct token is computed once, and each decoding step takes at least as long as it
        takes to read one token's 16-bit weights, and `token_bytes` for each distinct token so far.

        For a model whose attention has no windows.
        """
        hidden = config.hidden_size
        body = sum(active_weights(layer, hidden) for layer in config.layers)
        head = hidden * config.vocab_size
        state_floats = sum(each.num_matrices * each.row_size for each in config.recurrents.values())

        def flops(start, stop, is_decoding=False):
            per_key = sum(pair_flops(each, is_decoding) for each in config.attentions.values())
            return sum(2 * body + 5 * state_floats + per_key * at for at in range(start, stop))

        length = self.prefix_tokens + self.tail_tokens
        prefill = self.num_prefixes * flops(0, self.prefix_tokens)
        prefill += self.num_prompts * flops(self.prefix_tokens, length)
        # Past its keys and values, the last layer is needed only where a token is sampled.
        last = config.layers[-1]
        unskipped = last.mixer.num_weights(hidden) if last.mixer else 0
        if config.num_layers - 1 in config.attentions:
            unskipped = hidden * stored_items(last.mixer)
        prefill *= 1 - (active_weights(last, hidden) - unskipped) / body
        prefill += self.num_prompts * 2 * head
        seconds = prefill / flops_per_s
        for at in range(length, length + self.max_tokens - 1):
            step_flops = self.num_prompts * (flops(at, at + 1, is_decoding=True) + 2 * head)
            num_tokens = self.num_prefixes * self.prefix_tokens
            num_tokens += self.num_prompts * (at - self.prefix_tokens)
            step_bytes = 2 * (body + head) + num_tokens * token_bytes
            step_bytes += self.num_prompts * 8 * state_floats  # It is read and written.
            seconds += max(step_flops / flops_per_s, step_bytes / bytes_per_s)
        return seconds


WORKLOADS = {
    "classify": Workload(256, 8, 512, 48, 1),
    "fan-out": Workload(32, 1, 640, 0, 64),
    "no-sharing": Workload(16, 16, 256, 0, 64),
    "one-stream": Workload(1, 1, 128, 0, 128),
    "long-context": Workload(8, 8, 8000, 0, 64, LONG),
}
WARM_UP = Workload(4, 2, 64, 16, 4)


def start_engines(stack, arguments, room, checkpoint, log):
    folder, config = str(checkpoint.folder), checkpoint.config

    def started(engine):
        stack.enter_context(contextlib.closing(engine)).run(WARM_UP.prompts(0), WARM_UP.max_tokens)
        return engine

    def ours(checkout):
        # Forced lengths make a small model loop, which would flatter drafts.
        settings = {"num_blocks": room.blocks_for(config)}
        if "speculation" in (checkout / "warmfleet/core/options.py").read_text():
            settings["speculation"] = "off"
        variables = {"PYTHONPATH": str(checkout.resolve())}
        return started(OfflineLlm(sys.executable, "warmfleet", folder, settings, log, variables))

    engines = {"warmfleet": ours(Path(__file__).resolve().parent.parent)}
    engines |= {f"warmfleet in {checkout}": ours(checkout) for checkout in arguments.checkout}
    for text in (arguments.vllm_settings or vllm_settings(config)) if arguments.vllm else ():
        settings = {"max_model_len": room.max_model_len} | json.loads(text)
        variables = VLLM_ENVIRONMENT | {"LD_PRELOAD": settings.pop("LD_PRELOAD", arguments.preload)}
        variables["VLLM_CPU_KVCACHE_SPACE"] = str(room.vllm_cache_gib)
        try:
            vllm = OfflineLlm(arguments.vllm, "vllm", folder, settings, log, variables)
            engines[f"vLLM {text}"] = started(vllm)
        except EngineError as error:  # Its CPU build lacks the kernels of some models.
            reporting.figure(f"vLLM {text} is left out: {error}")
    for gguf in arguments.gguf if arguments.llama_server else ():
        for flags in arguments.llama_flags or room.llama_flags:
            server = LlamaServer(arguments.llama_server, gguf, flags, log)
            engines[f"llama.cpp {Path(gguf).name} {flags}"] = started(server)
    return engines


def compare(name, workload, engines, rounds, limits, config):
    seconds, agreed, rates = {}, {}, []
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
    limit_s = workload.least_seconds(config, flops_per_s, bytes_per_s, token_bytes(config))
    weights_only_s = workload.least_seconds(config, flops_per_s, bytes_per_s, 0)
    reporting.heading(f"{name}, {workload.num_prompts} prompts")
    rates_text = f"{flops_per_s / 1e9:.0f} GFLOPS, {bytes_per_s / 1e9:.1f} GB/s"
    reporting.figure(f"the limit is {limit_s:.2f} s ({rates_text})")
    reporting.figure(f"if keys and values took no time to read, it would be {weights_only_s:.2f} s")
    columns = ("seconds", "range", "times ours", "times the limit", "first tokens as ours")
    table = reporting.Table("engine", *columns)
    for label, times in seconds.items():
        median_s = statistics.median(times)
        ratio = median_s / statistics.median(seconds["warmfleet"])
        spread = f"{min(times):.2f} to {max(times):.2f}"
        agreement = f"{statistics.mean(agreed[label]):.0%}"
        table.row(label, median_s, spread, ratio, median_s / limit_s, agreement)


def token_bytes(config):
    """The size of one token's keys and values."""
    item_bytes = sizing.kv_type(sizing.preferred_dtype()).itemsize
    return item_bytes * sum(map(stored_items, config.attentions.values()))


def report_memory(engines, room, checkpoint):
    weights = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    layout = sizing.pool_layout(checkpoint.config, BLOCK_SIZE, sizing.preferred_dtype())
    pool = room.blocks_for(checkpoint.config) * layout.block_bytes
    sizes = f"weights {weights >> 20}, pool at most {pool >> 20}"
    for label, engine in engines.items():
        if label.startswith("warmfleet"):
            reporting.figure(f"peak memory of {label}: {engine.peak_bytes >> 20} MiB; {sizes}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", default=DEFAULT_MODEL)
    model.add_argument("--generated", choices=GENERATED, help="a model with random weights")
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
    parser.add_argument("--max-prompts", type=int, help="run only so many of each workload's")
    arguments = parser.parse_args()
    if arguments.llama_server and not arguments.gguf:
        parser.error("--llama-server needs --gguf")
    if arguments.max_prompts is not None and arguments.max_prompts < 1:
        parser.error("--max-prompts must be at least 1")
    for checkout in arguments.checkout:
        if not (checkout / "warmfleet" / "__init__.py").is_file():
            parser.error(f"--checkout {checkout} has no warmfleet package")
    source = generated_folder(arguments.generated) if arguments.generated else arguments.model
    checkpoint, limits = open_checkpoint(source), Limits(len(CORES))
    with tempfile.NamedTemporaryFile(suffix=".log", delete=False) as log:
        print(f"The engines log to {log.name}", flush=True)
        for room in dict.fromkeys(WORKLOADS[name].room for name in arguments.workloads):
            with contextlib.ExitStack() as stack:
                engines = start_engines(stack, arguments, room, checkpoint, log)
                for name in arguments.workloads:
                    workload = WORKLOADS[name].with_at_most(arguments.max_prompts)
                    if workload.room == room:
                        compare(
                            name, workload, engines, arguments.rounds, limits, checkpoint.config
                        )
            report_memory(engines, room, checkpoint)


if __name__ == "__main__":
    main()
