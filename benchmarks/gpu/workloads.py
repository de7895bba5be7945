"""The GPU benchmarks' workloads, and the least time in which a card could do each."""

import random
from dataclasses import dataclass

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


def workloads_of(is_rehearsal):
    """A rehearsal has a few of the requests, at a fraction of their lengths."""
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
    if is_rehearsal:
        settings = [
            (
                [(0, -(-own // 64), -(-out // 128)) for _, own, out in rows[:4]],
                shared // 64,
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
        layers, hidden, size = shape.num_layers, shape.hidden_size, shape.head_size
        heads, kv_heads = shape.num_heads, shape.num_kv_heads
        count, per_token, mlp = shape.experts or (1, 1, shape.mlp_size)
        num_read = count * (1 - (1 - per_token / count) ** num_tokens)
        read, used = (
            layers * hidden * (2 * (heads + kv_heads) * size + 3 * mlp * num_mlps)
            for num_mlps in (num_read, per_token)
        )
        head = hidden * shape.vocab_size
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
