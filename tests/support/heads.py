"""Generated models with prediction heads, and the heads as their papers give them.

In these models a token's own embedding outweighs what the layers add, and each head passes that
embedding on. So a head agrees with its model most of the time, while each of its weights still
moves its logits by far more than the tests allow.
"""

import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.engines import Driver
from support.families import FAMILIES, SHAPE, VOCAB_SIZE, edit_tensors, write_family
from support.gpu_doubles import HAS_GPU, pretend_gpu
from support.stepping import random_prompts, small_options
from warmfleet.workers.start.build import build_runner

SEQS = {"max_num_seqs": 8}
HIDDEN = SHAPE["hidden_size"]
_OUTWARD = re.compile(r"(o_proj|out_proj|down_proj|wo_b|w2)(\.weight|[._]bias)?$")


def _noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _is_qwen_hybrid(name):
    return FAMILIES[name][0].startswith(("qwen3_5", "qwen3_next"))


def write_quiet(folder, name, **changes):
    """A model whose layers add little to the embedding."""
    loudness = 0.0007 if _is_qwen_hybrid(name) else 0.006  # Its norms' gains are twice as large.

    def quieten(tensors):
        for key in filter(_OUTWARD.search, tensors):
            tensors[key] *= loudness

    write_family(folder, name, **changes)
    edit_tensors(folder, quieten)
    return str(folder)


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _norm(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class _PlainHead:
    """Entry `i` takes the state at `i` and the token at `i + 1`, and predicts that at `i + 2`."""

    @torch.inference_mode()
    def logprobs(self, tokens, guesses):
        """Those of the token after `tokens`, and of the one after each of `guesses`."""
        states = self.states(torch.tensor(tokens[:-1]))
        following = list(tokens[1:])
        found = []
        for guess in [*guesses, None]:
            logits, state = self.last(torch.tensor(following), states)
            found.append(logits.log_softmax(0).numpy())
            states = torch.cat([states, state[None]])
            following.append(guess)
        return found


class Mtp(_PlainHead):
    """Writes a model with an MTP head (DeepSeek-V3, section 2.2). Its layer is transformers'."""

    def __init__(self, folder, name, seed=2, **changes):
        self.folder = write_quiet(folder, name, **changes)
        self.options = {}
        self._model = _load(folder)
        layer_keys, layer_name, names = self._published_layout(name)
        stored = load_file(folder / "model.safetensors")
        (norm_name,) = filter(re.compile(r"\w+\.norm(_f)?\.weight").fullmatch, stored)
        final_norm = stored[norm_name] + (0.03 * _noise(1, HIDDEN)).bfloat16()
        with tempfile.TemporaryDirectory() as own:
            write_quiet(Path(own), name, **changes | layer_keys)
            edit_tensors(Path(own), lambda each: each.update({norm_name: final_norm}))
            self._layer = _load(own).model
            layer = load_file(Path(own) / "model.safetensors")

        self._offset = float(_is_qwen_hybrid(name))
        self._joiner = 0.2 * torch.eye(HIDDEN, 2 * HIDDEN)
        self._joiner += 0.002 * _noise(seed, HIDDEN, 2 * HIDDEN)
        self._norms = 1 - self._offset + torch.tensor([[0.05], [0.3]]) * _noise(3, 2, HIDDEN)
        values = [self._joiner, *self._norms, final_norm]
        head = {f"{key}.weight": each.clone() for key, each in zip(names, values, strict=True)}
        for key, each in layer.items():
            if found := re.fullmatch(r"\w+\.layers\.(\d)\.(.*)", key):
                head[f"{layer_name.format(found[1])}.{found[2]}"] = each
        edit_tensors(folder, lambda tensors: tensors.update(head))

    def _published_layout(self, name):
        """The config of the head's layer, its name, and those of the matrix and norms around it."""
        if _is_qwen_hybrid(name):
            names = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
            keys = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
            return keys, "mtp.layers.0", names
        if FAMILIES[name][0] == "nemotron_h":
            names = ["0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"]
            keys = {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}
            return keys, "mtp.layers.{}", [f"mtp.layers.{each}" for each in names]
        layer = f"model.layers.{self._model.config.num_hidden_layers}"
        names = [f"{layer}.{each}" for each in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        keys = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
        if FAMILIES[name][0] == "glm_moe_dsa":
            keys["indexer_types"] = ["full"]
        return keys, layer, names

    def states(self, tokens):
        return self._model.model(tokens[None]).last_hidden_state[0]

    def last(self, tokens, states):
        config = self._model.config
        eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        inputs = self._model.get_input_embeddings()(tokens), states
        normed = [_norm(x, self._offset + w, eps) for x, w in zip(inputs, self._norms, strict=True)]
        joined = torch.cat(normed, 1) @ self._joiner.T
        state = self._layer(inputs_embeds=joined[None]).last_hidden_state[0, -1]
        return self._model.lm_head(state), state


class StreamsMtp(_PlainHead):
    """Writes a DeepSeek V4 with its MTP head, whose state is all the residual streams."""

    def __init__(self, folder, seed=2, **changes):
        self.folder = write_quiet(folder, "deepseek-v4", **changes)
        self.options = {}
        self._model = _load(folder)
        stored = load_file(folder / "model.safetensors")
        final_norm = stored["model.norm.weight"] + (0.03 * _noise(1, HIDDEN)).bfloat16()
        layer_keys = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        with tempfile.TemporaryDirectory() as own:
            write_quiet(Path(own), "deepseek-v4", **changes | layer_keys)
            edit_tensors(Path(own), lambda each: each.update({"model.norm.weight": final_norm}))
            self._layer = _load(own).model
            layer = load_file(Path(own) / "model.safetensors")

        self._weights = {
            "e_proj": 0.2 * torch.eye(HIDDEN) + 0.002 * _noise(seed, HIDDEN, HIDDEN),
            "h_proj": 0.003 * _noise(seed + 1, HIDDEN, HIDDEN),
            "enorm": 1 + 0.05 * _noise(4, HIDDEN),
            "hnorm": 1 + 0.3 * _noise(5, HIDDEN),
        }
        head = {f"mtp.0.{key}.weight": each.clone() for key, each in self._weights.items()}
        for key, each in layer.items():
            name = key.removeprefix("model.").removeprefix("layers.0.")
            name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
            if not name.startswith(("embed", "head.")):
                head[f"mtp.0.{name}"] = each
        edit_tensors(folder, lambda tensors: tensors.update(head))

    @staticmethod
    def _run(model, tokens):
        """Returns a model's normed output, and the streams that its last layer left."""
        left = []
        with model.hc_head.register_forward_pre_hook(lambda _, inputs: left.extend(inputs)):
            return model(tokens[None]).last_hidden_state[0], left[0][0]

    def states(self, tokens):
        return self._run(self._model.model, tokens)[1]

    def last(self, tokens, states):
        eps = self._model.config.rms_norm_eps
        weights = self._weights
        embedded = _norm(self._model.get_input_embeddings()(tokens), weights["enorm"], eps)
        streams = _norm(states, weights["hnorm"], eps) @ weights["h_proj"].T
        streams += (embedded @ weights["e_proj"].T)[:, None]
        with self._layer.layers[0].register_forward_pre_hook(lambda *_: (streams[None],)):
            normed, left = self._run(self._layer, tokens)
        return self._model.lm_head(normed[-1]), left[-1]


class Eagle(_PlainHead):
    """Writes a model, and an EAGLE-3 head for it in one of the published layouts."""

    EPS = 1e-4
    THETA = 3000.0
    NUM_HEADS = 2

    def __init__(self, folder, name, layout, **changes):
        self.folder = write_quiet(folder / "model", name, **{"num_hidden_layers": 6} | changes)
        self.head = folder / "head"
        self.options = {"speculative_config": {"method": "eagle3", "model": str(self.head)}}
        self._model = _load(self.folder)
        self._is_speculators = layout == "speculators"
        num_layers = self._model.config.num_hidden_layers
        self._taps = [2, num_layers // 2, num_layers - 3] if layout == "original" else [1, 0, 4]
        self._weights = self._make_weights(load_file(folder / "model" / "model.safetensors"))

        llama = SHAPE | {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": self.EPS}
        llama |= {"num_attention_heads": self.NUM_HEADS, "rope_theta": self.THETA}
        own = {"draft_vocab_size": len(self._weights["d2t"])}
        taps = {"eagle_aux_hidden_state_layer_ids": self._taps}
        configs = {
            "original": llama | own,
            "specforge": llama | own | {"eagle_config": taps},
            "speculators": own
            | taps
            | {"speculators_model_type": "eagle3", "transformer_layer_config": llama}
            | {"norm_before_fc": True, "fc_norm": True},
        }
        layer = "layers.0." if self._is_speculators else "midlayer."
        self.head.mkdir()
        (self.head / "config.json").write_text(json.dumps(configs[layout]))
        named = {key.replace("layer.", layer, 1): each for key, each in self._weights.items()}
        save_file(named, self.head / "model.safetensors")

    def _make_weights(self, stored):
        """Attention finds a token's own entry, and gives its embedding."""
        inner = SHAPE["intermediate_size"]
        passing = torch.eye(HIDDEN, 2 * HIDDEN)
        token_ids = torch.arange(VOCAB_SIZE)[torch.arange(VOCAB_SIZE) % 11 != 3]
        embedding = stored["model.embed_tokens.weight"].float()
        weights = {
            "fc": 0.01 * _noise(0, HIDDEN, 3 * HIDDEN),
            "layer.input_layernorm": 1 + 0.05 * _noise(1, HIDDEN),
            "layer.hidden_norm": 0.03 + 0.01 * _noise(2, HIDDEN),
            "layer.self_attn.q_proj": 1.2 * passing + 0.02 * _noise(3, HIDDEN, 2 * HIDDEN),
            "layer.self_attn.k_proj": 1.2 * passing + 0.02 * _noise(4, HIDDEN, 2 * HIDDEN),
            "layer.self_attn.v_proj": passing + 0.01 * _noise(5, HIDDEN, 2 * HIDDEN),
            "layer.self_attn.o_proj": 0.5 * torch.eye(HIDDEN),
            "layer.post_attention_layernorm": 1 + 0.2 * _noise(6, HIDDEN),
            "layer.mlp.gate_proj": 0.2 * _noise(7, inner, HIDDEN),
            "layer.mlp.up_proj": 0.2 * _noise(8, inner, HIDDEN),
            "layer.mlp.down_proj": 0.002 * _noise(9, HIDDEN, inner),
            "norm": stored["model.norm.weight"].float(),
            "lm_head": stored.get("lm_head.weight", embedding).float()[token_ids],
        }
        if self._is_speculators:
            weights["embed_tokens"] = embedding + 0.01 * _noise(10, VOCAB_SIZE, HIDDEN)
            weights["input_norm"] = 1 + 0.2 * _noise(11, 3 * HIDDEN)
            weights |= {f"fc_norm.{i}": 1 + 0.2 * _noise(12 + i, HIDDEN) for i in range(3)}
        weights = {f"{key}.weight": each for key, each in weights.items()}
        is_predicted = torch.isin(torch.arange(VOCAB_SIZE), token_ids)
        return weights | {"d2t": token_ids - torch.arange(len(token_ids)), "t2d": is_predicted}

    def _linear(self, x, name):
        return x @ self._weights[f"{name}.weight"].T

    def _normed(self, x, name):
        return _norm(x, self._weights[f"{name}.weight"], self.EPS)

    def states(self, tokens):
        streams = self._model.model(tokens[None], output_hidden_states=True).hidden_states
        x = torch.cat([streams[layer][0] for layer in self._taps], 1)
        if self._is_speculators:
            parts = enumerate(self._normed(x, "input_norm").chunk(3, 1))
            x = torch.cat([self._normed(part, f"fc_norm.{i}") for i, part in parts], 1)
        return self._linear(x, "fc")

    def _heads(self, x, name, turns=True):
        heads = self._linear(x, f"layer.self_attn.{name}").unflatten(1, (self.NUM_HEADS, -1))
        low, high = heads.transpose(0, 1).chunk(2, -1)
        pairs = low.shape[-1]
        angles = torch.arange(len(x))[:, None] * self.THETA ** (-torch.arange(pairs) / pairs)
        cos, sin = (angles * turns).cos(), (angles * turns).sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def last(self, tokens, states):
        table = self._weights.get("embed_tokens.weight", self._model.get_input_embeddings().weight)
        normed = self._normed(states, "layer.hidden_norm")
        both = torch.cat([self._normed(table[tokens], "layer.input_layernorm"), normed], 1)
        q, k = self._heads(both, "q_proj")[:, -1:], self._heads(both, "k_proj")
        attended = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ self._heads(both, "v_proj", False)
        x = (normed if self._is_speculators else states)[-1]
        x = x + self._linear(attended.flatten(), "layer.self_attn.o_proj")
        inner = self._normed(x, "layer.post_attention_layernorm")
        gates = torch.nn.functional.silu(self._linear(inner, "layer.mlp.gate_proj"))
        x = x + self._linear(
            gates * self._linear(inner, "layer.mlp.up_proj"), "layer.mlp.down_proj"
        )
        logits = torch.full((VOCAB_SIZE,), -torch.inf)
        token_ids = self._weights["d2t"] + torch.arange(len(self._weights["d2t"]))
        logits[token_ids] = self._linear(self._normed(x, "norm"), "lm_head")
        return logits, x


class WatchedDriver(Driver):
    """Notes every guess that the head makes, with the log-probability that it gave it."""

    def __init__(self, runner, **options):
        self._chains = defaultdict(list)  # by request, choice and count of known tokens
        self.num_passes = 0
        super().__init__(_Watched(runner, self._note), **options)

    def _note(self, plan, result):
        self.num_passes += 1
        records = self.engine._scheduler._table.records[plan.head.rows]
        guesses = zip(result.token_ids.tolist(), result.logprobs.chosen, strict=True)
        for record, position, guess in zip(records, plan.positions, guesses, strict=True):
            chain = self._chains[record["key"], record["choice"], record["num_tokens"]]
            del chain[position + 1 - record["num_tokens"] :]  # It may guess again, once preempted.
            chain.append(guess)

    def guesses(self):
        """Each guess and its log-probability, in the order in which they were made."""
        return [guess for chain in self._chains.values() for guess in chain]

    def worst_error(self, plain, most=1000):
        """How far the guesses' log-probabilities are from those of the plain head."""
        chains = list(self._chains.items())
        assert any(len(chain) > 1 for _, chain in chains)
        errors = []
        for (key, choice, count), chain in chains[:: -(-len(chains) // most)]:
            answer = self.answers[key]
            tokens = [*answer.submission.prompt.tolist(), *answer.tokens[choice]][:count]
            expected = plain.logprobs(tokens, [token for token, _ in chain[:-1]])
            errors += [each[token] - found for each, (token, found) in zip(expected, chain)]  # noqa: B905
        return np.abs(errors).max()


class _Watched:
    def __init__(self, runner, note):
        self._runner, self._note = runner, note

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, plan):
        launch = self._runner.launch(plan)
        if plan.is_draft:
            wait = launch.result

            def result():
                self._note(plan, found := wait())
                return found

            return type("Launch", (), {"sample": launch.sample, "result": staticmethod(result)})
        return launch


def options_of(head, **changes):
    values = {"device": "cpu", "num_blocks": 400, "max_num_batched_tokens": 28} | SEQS
    asked = {} if changes.get("speculation") == "off" else head.options
    return small_options(changes.pop("model", head.folder), **values | asked | changes)


def use_plain_torch(monkeypatch):
    """Makes the device `cuda` run with no kernels of ours, on a GPU or a stand-in for one."""
    if not HAS_GPU:
        pretend_gpu(monkeypatch)
    monkeypatch.setattr("warmfleet.workers.gpu.start._tune", lambda *_: None)


def drop_head(tensors):
    """Does to a GLM or DeepSeek of two layers, or to a DeepSeek V4, what a trainer would."""
    start = "mtp." if "mtp.0.norm.weight" in tensors else "model.layers.2."
    for name in [name for name in tensors if name.startswith(start)]:
        del tensors[name]


def with_head(head, **changes):
    return WatchedDriver(build_runner(options_of(head, **changes)), **SEQS)


def without_head(head, **changes):
    runner = build_runner(options_of(head, speculation="off", **changes))
    assert runner.info.spec.head_bytes == 0
    return Driver(runner, speculation="off", **SEQS)


def assert_drafts_well(driver):
    stats = driver.stats
    assert stats.generated_tokens / 4 < stats.accepted_tokens < stats.drafted_tokens


def converse(driver, num_tokens=20, **more):
    """Runs chunks, shared pending blocks, forks, a wholly cached prompt and a second turn."""
    first, second, short = *random_prompts(16, 7, shared=32), [5]
    settings = {"temperature": 1.0, "logprobs": 2} | more
    answers = [
        driver.submit(first, num_tokens, seed=1, **settings),
        driver.submit(second, num_tokens, seed=2, n=3, **settings),
        driver.submit(short, num_tokens, seed=3, **settings | {"temperature": 0.0}),
    ]
    driver.run()
    turn = [*second, *answers[1].tokens[2], 9, 8]
    answers.append(driver.submit(first, num_tokens, seed=4, n=2, top_k=5, **settings))
    answers.append(driver.submit(turn, num_tokens, seed=5, **settings))
    driver.run()
    return answers


def assert_same_answers(found, expected):
    """The same tokens and log-probabilities, bit for bit."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens
        for choice, logprobs in theirs.logprobs.items():
            tops = ([each.top for each in one] for one in (ours.logprobs[choice], logprobs))
            np.testing.assert_array_equal(*tops)
