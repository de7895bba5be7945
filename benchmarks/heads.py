"""Tokens a second with a model's MTP head and without, on a CPU.

    python benchmarks/heads.py

The model is generated, in about the shape of Qwen3.5-0.8B, and its head is built to agree with it
as often as the table says. So this measures what a head costs and gains at that rate, and not how
often a trained head is right. Sampling is at temperature 1, where n-grams draft nothing.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import reporting
import torch
import transformers
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.engines import Driver
from warmfleet.core.options import EngineOptions
from warmfleet.workers.start.build import build_runner

SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": False,
}
TINY = SHAPE | {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 4}
# Sequences, and each one's tokens in and out.
WORKLOADS = {"one stream": (1, 16, 64), "8 streams": (8, 16, 32), "a prompt": (1, 512, 1)}
# How much of the state a head mixes into the embedding that decides the model's next token.
NOISES = {"good head": 0.1, "fair head": 0.25, "useless head": 30.0}
ENGINE = {"max_num_seqs": 8}


def random_tensors(keys):
    """A model's tensors, with layers that add little to the embedding."""
    config = transformers.AutoConfig.for_model("qwen3_5_text", **keys)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    noise = torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))[3:]
    tensors = {}
    for name, each in shapes.items():
        is_quiet = "norm" in name or name.endswith(("o_proj.weight", "out_proj.weight"))
        scale = 0.0 if is_quiet or "down_proj" in name else 2 / keys["hidden_size"] ** 0.5
        values = (noise.roll(len(tensors) * 1001) * (scale + 1e-6)).bfloat16()
        tiled = values.repeat(-(-each.numel() // len(values)))
        tensors[name] = tiled[: each.numel()].view(each.shape).clone()
    return tensors


def write_models(root, keys):
    """Writes a folder for each head. They share the file of the model's own weights."""
    hidden = keys["hidden_size"]
    tensors = random_tensors(keys)
    save_file(tensors, root / "model.safetensors")
    last = f"model.layers.{keys['num_hidden_layers'] - 1}."
    head = {
        name.replace(last, "mtp.layers.0."): each for name, each in tensors.items() if last in name
    }
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{name}.weight"] = torch.zeros(hidden)
    for label, noise in NOISES.items():
        (folder := root / label).mkdir()
        joiner = torch.cat([torch.eye(hidden), noise * torch.eye(hidden)], 1)
        head["mtp.fc.weight"] = joiner.bfloat16()
        save_file(head, folder / "head.safetensors")
        (folder / "own.safetensors").hardlink_to(root / "model.safetensors")
        files = dict.fromkeys(tensors, "own.safetensors") | dict.fromkeys(head, "head.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        (folder / "config.json").write_text(json.dumps(keys | {"model_type": "qwen3_5_text"}))


class TimedDriver(Driver):
    """Runs an engine by the real clock, with none of the tests' checks between its steps."""

    now_s = property(lambda _: time.perf_counter(), lambda *_: None)

    def step(self):
        self._read(self.engine.step())

    def run_batch(self, prompts, num_tokens):
        """Returns the seconds taken, and the answers' tokens."""
        began_s = self.now_s
        answers = [self.submit(p, num_tokens, temperature=1.0, seed=p[0]) for p in prompts]
        self.run()
        return self.now_s - began_s, [answer.tokens[0] for answer in answers]


def start(folder, speculation):
    sizes = {"max_model_len": 1024, "num_blocks": 2000, "device": "cpu"}
    options = EngineOptions(model=str(folder), speculation=speculation, **sizes, **ENGINE)
    runner = build_runner(options)
    # A pool's pages are mapped at their first write. A worker that has run for a while has them.
    runner.blocks.in_host.fill(0)
    driver = TimedDriver(runner, speculation=speculation, **ENGINE)
    driver.run_batch([[1, 2, 3]], 24)
    return driver


def compare(name, drivers, rounds, rng):
    count, num_in, num_out = WORKLOADS[name]
    before = {label: driver.stats for label, driver in drivers.items()}
    seconds = {label: [] for label in drivers}
    for _ in range(rounds):
        prompts = rng.integers(0, TINY["vocab_size"], (count, num_in)).tolist()
        outputs = []
        for label, driver in drivers.items():
            taken_s, answers = driver.run_batch(prompts, num_out)
            seconds[label].append(taken_s)
            outputs.append(answers)
        assert all(each == outputs[0] for each in outputs), "a head has changed an answer"
    reporting.heading(name)
    table = reporting.Table("drafts", "tokens a second", "times as fast", "range", "accepted")
    num_tokens = count * num_out if num_out > 1 else num_in
    for label, found in seconds.items():
        ratios = [off / ours for ours, off in zip(found, seconds["off"], strict=True)]
        stats = drivers[label].stats
        accepted = stats.accepted_tokens - before[label].accepted_tokens
        drafted = stats.drafted_tokens - before[label].drafted_tokens
        table.row(
            label,
            f"{num_tokens / statistics.median(found):.1f}",
            statistics.median(ratios),
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{accepted} of {drafted}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tiny", action="store_true", help="only try the script out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_models(root, TINY if arguments.tiny else SHAPE)
        drivers = {"off": start(root / "good head", "off")}
        drivers |= {label: start(root / label, "auto") for label in NOISES}
    rng = np.random.default_rng(0)
    for name in WORKLOADS:
        compare(name, drivers, arguments.rounds, rng)


if __name__ == "__main__":
    main()
