"""The GPU benchmarks' models and workloads, and the least time in which a card could do each."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

SHAPES = {
    "llama-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "rehearsal": ("qwen3", 2, 64, 128, 4, 2, 32, 2048, True),  # for a CPU, with less work
}
_KEYS = (
    "model_type num_hidden_layers hidden_size intermediate_size num_attention_heads "
    "num_key_value_heads head_dim vocab_size tie_word_embeddings"
)
NAMES = (
    "one-stream",
    "long-stream",
    "no-sharing",
    "sampled",
    "classify",
    "fan-out",
    "agents",
    "mixed",
)
ENGINE_OPTIONS = {"max_num_seqs": 512, "gpu_memory_utilization": 0.9}


def config_of(shape):
    fixed = {"max_position_embeddings": 32768, "bos_token_id": 0, "eos_token_id": 1}
    return dict(zip(_KEYS.split(), SHAPES[shape], strict=True), **fixed)


def write_description(shape, folder):
    """The config, and a tokenizer whose every token is a word."""
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model(**config_of(shape))
    config.save_pretrained(folder)
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = ["<s>", "</s>", *sorted(level.alphabet())]
    words += [f"Ġ{number}x" for number in range(config.vocab_size - len(words))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = level, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return config


def write_model(shape, folder):
    """With random weights, which take seconds to make on a GPU. A whole one is left as it is."""
    import torch
    import transformers

    if not (done := Path(folder) / "whole").exists():
        config = write_description(shape, Path(folder))
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        done.touch()


@dataclass(frozen=True)
class Workload:
    rows: list[tuple[int, int, int]]  # each prompt's prefix, own tokens, and tokens to generate
    prefix_len: int
    sampling: dict[str, float]

    def prompts(self, vocab_size, seed):
        """Another seed gives other tokens, and so a cold cache."""
        rng, token_ids = random.Random(seed), range(300, min(100_000, vocab_size))
        prefixes = [
            rng.choices(token_ids, k=self.prefix_len) for _ in {row[0] for row in self.rows}
        ]
        return [prefixes[prefix] + rng.choices(token_ids, k=own) for prefix, own, _ in self.rows]

    @property
    def output_lens(self):
        return [row[2] for row in self.rows]


def workloads_of(shape):
    rng, greedy = random.Random(0), {"temperature": 0}

    def shuffled(count, num_prefixes, own, output):
        rows = [(index % num_prefixes, own, output) for index in range(count)]
        rng.shuffle(rows)
        return rows

    classify, agents = shuffled(3510, 57, 96, 1), shuffled(256, 4, 64, 128)
    lengths = [rng.randint(100, 1024) for _ in range(512)]
    mixed = [(0, *pair) for pair in zip(lengths[:256], lengths[256:], strict=True)]
    settings = [
        ([(0, 128, 256)], 0, greedy),
        ([(0, 16_000, 256)], 0, greedy),
        ([(0, 1024, 256)] * 128, 0, greedy),
        ([(0, 128, 128)] * 256, 0, {"temperature": 0.7, "top_p": 0.9, "top_k": 50}),
        (classify, 608, {"temperature": 1.0}),
        ([(0, 0, 200)] * 100, 640, greedy),
        (agents, 8192, greedy),
        (mixed, 0, {"temperature": 0.6}),
    ]
    if shape == "rehearsal":
        settings = [
            (
                [(0, -(-own // 16), -(-out // 16)) for _, own, out in rows[:8]],
                shared // 16,
                sampling,
            )
            for rows, shared, sampling in settings
        ]
    return {name: Workload(*each) for name, each in zip(NAMES, settings, strict=True)}


@dataclass(frozen=True)
class Card:
    bytes_per_s: float
    flops: float

    def step_s(self, shape, num_tokens, num_sampled, num_keys, num_pairs):
        """Products, then attention, each bound by memory or arithmetic. `num_keys` are read, and
        `num_pairs` of a query and a key are scored.
        """
        _, layers, hidden, mlp, heads, kv_heads, size, vocab_size, _ = SHAPES[shape]
        body, head = (
            layers * hidden * (2 * (heads + kv_heads) * size + 3 * mlp),
            hidden * vocab_size,
        )
        parts = [
            (2 * (body + head), 2 * (body * num_tokens + head * num_sampled)),
            (4 * layers * kv_heads * size * num_keys, 4 * layers * heads * size * num_pairs),
        ]
        return sum(max(read / self.bytes_per_s, work / self.flops) for read, work in parts)

    def floor_s(self, shape, workload):
        """All prompts in one step, with each prefix once, and then a step for each token."""
        rows, shared = workload.rows, workload.prefix_len
        num_prefixes = len({row[0] for row in rows})
        num_tokens = num_prefixes * shared + sum(own for _, own, _ in rows)
        pairs = num_prefixes * shared**2 / 2 + sum(own * (shared + own / 2) for _, own, _ in rows)
        total = self.step_s(shape, num_tokens, len(rows), num_tokens, pairs)
        for done in range(1, max(workload.output_lens)):
            left = [(prefix, own + done) for prefix, own, output in rows if output > done]
            own_keys = sum(own for _, own in left)
            num_keys = own_keys + shared * len({prefix for prefix, _ in left})
            total += self.step_s(
                shape, len(left), len(left), num_keys, own_keys + shared * len(left)
            )
        return total
