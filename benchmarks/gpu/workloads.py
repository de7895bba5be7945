"""The GPU benchmarks' models and workloads, and the least time in which a card could do each."""

import json
import math
import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

SHAPES = {
    "llama-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, False),
    "rehearsal": ("qwen3", 2, 64, 128, 4, 2, 32, 2048, True),  # for a CPU, with less work
    "rehearsal-experts": ("qwen3_moe", 2, 64, 128, 4, 2, 32, 2048, False),
}
EXPERTS = {"qwen3-30b-a3b": (128, 8, 768), "rehearsal-experts": (8, 2, 64)}  # in place of each MLP
_EXPERT_KEYS = "num_experts num_experts_per_tok moe_intermediate_size"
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
    if shape in EXPERTS:
        fixed |= dict(zip(_EXPERT_KEYS.split(), EXPERTS[shape], strict=True), norm_topk_prob=True)
    return dict(zip(_KEYS.split(), SHAPES[shape], strict=True), **fixed)


def write_description(shape, folder):
    """The config, and a tokenizer whose every token is a word."""
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model(**config_of(shape), dtype="bfloat16")
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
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


def tensors_of(shape):
    """For each file, its tensors' shapes by the names that published checkpoints give them."""
    family, layers, hidden, mlp, heads, kv_heads, size, vocab_size, is_tied = SHAPES[shape]
    tables = ["model.embed_tokens", "lm_head"][: 2 - is_tied]
    yield {"model.norm": (hidden,), **dict.fromkeys(tables, (vocab_size, hidden))}
    layer = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,))
    for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True):
        layer[f"self_attn.{name}_proj"] = (count * size, hidden)
    layer["self_attn.o_proj"], mlps = (hidden, heads * size), ["mlp"]
    if family != "llama":
        layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = (size,)
    if shape in EXPERTS:
        count, _, mlp = EXPERTS[shape]
        layer["mlp.gate"], mlps = (count, hidden), [f"mlp.experts.{n}" for n in range(count)]
    for name in mlps:
        layer[f"{name}.gate_proj"] = layer[f"{name}.up_proj"] = (mlp, hidden)
        layer[f"{name}.down_proj"] = (hidden, mlp)
    for index in range(layers):
        yield {f"model.layers.{index}.{name}": sizes for name, sizes in layer.items()}


def write_model(shape, folder):
    """With random weights, made a layer at a time on any GPU. A whole one is left as it is."""
    import torch
    from safetensors.torch import save_file

    def random_tensor(sizes):
        tensor = torch.ones(sizes, dtype=torch.bfloat16, device=device)
        return (tensor.normal_(0, 0.02) if len(sizes) > 1 else tensor).cpu()

    if (done := (folder := Path(folder)) / "whole").exists():
        return
    write_description(shape, folder)
    files, places = list(tensors_of(shape)), {}
    needed = 2 * sum(math.prod(sizes) for tensors in files for sizes in tensors.values())
    written = sum(path.stat().st_size for path in folder.iterdir())
    if needed > shutil.disk_usage(folder).free + written:
        sys.exit(f"{shape} needs {needed / 1e9:.0f} GB in {folder}; name another with --models.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for index, shapes in enumerate(files):
        tensors = {f"{name}.weight": random_tensor(sizes) for name, sizes in shapes.items()}
        file_name = f"model-{index + 1:05}-of-{len(files):05}.safetensors"
        save_file(tensors, folder / file_name, metadata={"format": "pt"})
        places |= dict.fromkeys(tensors, file_name)
    listing = {"metadata": {"total_size": needed}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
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
    if shape.startswith("rehearsal"):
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
        `num_pairs` of a query and a key are scored. Tokens choose their experts at random.
        """
        _, layers, hidden, mlp, heads, kv_heads, size, vocab_size, _ = SHAPES[shape]
        count, per_token, mlp = EXPERTS.get(shape, (1, 1, mlp))
        num_read = count * (1 - (1 - per_token / count) ** num_tokens)
        read, used = (
            layers * hidden * (2 * (heads + kv_heads) * size + 3 * mlp * num_mlps)
            for num_mlps in (num_read, per_token)
        )
        head = hidden * vocab_size
        parts = [
            (2 * (read + head), 2 * (used * num_tokens + head * num_sampled)),
            (4 * layers * kv_heads * size * num_keys, 4 * layers * heads * size * num_pairs),
        ]
        return sum(max(moved / self.bytes_per_s, work / self.flops) for moved, work in parts)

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
