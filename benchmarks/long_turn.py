"""How long a cached turn of a long chat takes, from its HTTP request to the end of its reply.

The command, Ray and HTTP are real. The model is a toy of one layer, so the time is nearly all ours.
Each turn adds about 40 tokens to the one before, and asks for one token.

To measure another release, put the absolute path of its checkout in PYTHONPATH.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import reporting
from safetensors.numpy import save_file
from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.checkpoints import real_model
from support.served import Served

WIDTH, MAX_TOKENS = 32, 2**17
TOKENS_A_MESSAGE = 250
NUM_WORDS = 400  # the commonest, which gives a token about as many characters as real text has

# ChatML with tools and reasoning, which does for each message about what Qwen 3's template does.
TEMPLATE = """
{%- set state = namespace(last_question=0) %}
{%- for message in messages %}
  {%- if message.role == 'user' and not message.content.startswith('<tool_response>') %}
    {%- set state.last_question = loop.index0 %}
  {%- endif %}
{%- endfor %}
{%- if tools %}
  {{- '<|im_start|>system\\nYou may call these tools, each in <tool_call></tool_call>:' }}
  {%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
  {%- if message.role == 'tool' %}
    {{- '<|im_start|>user\\n<tool_response>\\n' + message.content + '\\n</tool_response>' }}
  {%- elif message.role == 'assistant' %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if message.reasoning_content and loop.index0 > state.last_question %}
      {{- '<think>\\n' + message.reasoning_content.strip() + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- message.content.split('</think>')[-1].lstrip('\\n') }}
    {%- for call in message.tool_calls or [] %}
      {{- '\\n<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
      {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
    {%- endfor %}
  {%- else %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content }}
  {%- endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def write_toy(folder):
    real = Path(real_model())
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(real / name, folder / name)
    config = json.loads((real / "config.json").read_text())
    config.update(
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=WIDTH,
        max_position_embeddings=MAX_TOKENS,
        torch_dtype="float32",
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat.jinja").write_text(TEMPLATE)
    shapes = {"model.embed_tokens": (config["vocab_size"], WIDTH), "model.norm": (WIDTH,)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"model.layers.0.{name}"] = (WIDTH,)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        shapes[f"model.layers.0.{name}_proj"] = (WIDTH, WIDTH)
    rng = np.random.default_rng(0)
    weights = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


class Chats:
    """Writes chats from words of one token each."""

    def __init__(self):
        vocabulary = Tokenizer.from_file(f"{real_model()}/tokenizer.json").get_vocab()
        by_id = sorted(vocabulary, key=vocabulary.get)
        pieces = [piece for piece in by_id if piece[0] == "Ġ" and piece[1:].isascii()]
        self._words = [piece[1:] for piece in pieces if piece[1:].isalpha()][:NUM_WORDS]
        self._rng = random.Random(0)

    def prose(self, num_tokens):
        return " ".join(self._rng.choices(self._words, k=num_tokens))

    def code(self, num_tokens):
        """It has brackets, as most results of tools do. Each line is about 12 tokens."""
        lines = range(num_tokens // 12)
        return "".join(f"if {self.prose(2)} < {self.prose(2)}: [ {self.prose(2)}]\n" for _ in lines)

    def talk(self, num_tokens):
        """Returns an answer, and the user's next message."""
        answer = {"role": "assistant", "content": self.prose(num_tokens // 2 - 6)}
        return [answer, {"role": "user", "content": self.prose(num_tokens // 2 - 6)}]

    def work(self, num_tokens):
        """Returns a call to a tool, and its result."""
        call_id = f"call_{self._rng.getrandbits(48):x}"
        function = {"name": "read", "arguments": json.dumps({"path": self.prose(3)})}
        call = {"id": call_id, "type": "function", "function": function}
        asking = {"role": "assistant", "content": self.prose(5), "tool_calls": [call]}
        result = self.code(max(num_tokens - 60, 12))
        return [asking, {"role": "tool", "tool_call_id": call_id, "content": result}]

    def body(self, kind, num_tokens):
        """Returns a chat of about so many tokens, and the function that writes its next turns."""
        body = {"messages": [{"role": "user", "content": self.prose(50)}], "max_tokens": 1}
        if kind == "agent":
            schema = {"type": "object", "properties": {"path": {"type": "string"}}}
            names = ["read", *(f"tool_{number}" for number in range(15))]
            described = [{"name": name, "description": self.prose(40)} for name in names]
            functions = [each | {"parameters": schema} for each in described]
            body["tools"] = [{"type": "function", "function": each} for each in functions]
            body["cache_salt"] = "one team"  # So its prompts are compared, for advice.
        next_turn = self.work if kind == "agent" else self.talk
        for _ in range(num_tokens // (2 * TOKENS_A_MESSAGE)):
            body["messages"] += next_turn(2 * TOKENS_A_MESSAGE)
        return body, next_turn


def cpu_s(served):
    return np.array([sum(each.cpu_times()[:2]) for each in served.processes])


def measure(served, client, body, next_turn, num_turns):
    """Returns the tokens of the last turn, a turn's median time, and its CPU time in all."""
    times_s = []
    for turn in range(-2, num_turns):  # The first is cold.
        if turn == 0:
            before_s = cpu_s(served)
        body["messages"] += next_turn(40)
        data = json.dumps(body).encode()
        began_s = time.perf_counter()
        reply = client.post("/v1/chat/completions", content=data)
        times_s.append(time.perf_counter() - began_s)
        usage = reply.raise_for_status().json()["usage"]
        num_new = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        assert turn < 0 or num_new < 128, usage
    spent_s = (cpu_s(served) - before_s) / num_turns
    return usage["prompt_tokens"], statistics.median(times_s[2:]), spent_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sizes", type=int, nargs="*", default=[11_000, 105_000], help="in tokens")
    parser.add_argument("--turns", type=int, default=30)
    arguments = parser.parse_args()
    chats = Chats()
    with tempfile.TemporaryDirectory() as folder:
        write_toy(Path(folder))
        flags = ["--chat-template", f"{folder}/chat.jinja", "--num-blocks", 2 * MAX_TOKENS // 16]
        with (
            # Ray's actors import from the working directory first, so it must be no checkout.
            Served("serve", folder, "--gateways", 1, *flags, cwd=folder) as served,
            httpx.Client(base_url=served.url, timeout=600) as client,
        ):
            served.processes = [psutil.Process(served.process.pid), *served.descendants()]
            table = reporting.Table("chat", "tokens", "a turn, ms", "gateway's CPU", "all CPU")
            for kind in ("prose", "agent"):
                for size in arguments.sizes:
                    body, next_turn = chats.body(kind, size)
                    measured = measure(served, client, body, next_turn, arguments.turns)
                    num_tokens, turn_s, spent_s = measured
                    times_s = (turn_s, spent_s[0], spent_s.sum())
                    table.row(kind, num_tokens, *(f"{each * 1e3:.1f}" for each in times_s))


if __name__ == "__main__":
    main()
