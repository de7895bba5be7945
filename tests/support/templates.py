"""Small chat templates, one for each way in which published ones are particular about a history."""

import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint

END = "<|end|>"
_OPEN = "<|turn|>{{ m.role }}\n"
_PROMPT = "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
_JSON_TOOLS = "{% for t in tools or [] %}<|tool|>{{ t | tojson }}{% endfor %}"
_JSON_CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)


def _each(body, head="", of="messages"):
    return f"{head}{{% for m in {of} %}}{body}{{% endfor %}}{_PROMPT}"


def _refuse(condition):
    return f"{{{{ raise_exception('Refused') if {condition} }}}}"


_TAKE_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
)
_ALTERNATE = _refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")

KINDS = {
    # SmolLM2 and Llama 3.0: any role is printed, and there is no word of tools.
    "any role": _each(_OPEN + "{{ m.content }}" + END),
    # Qwen 3 and Granite 4: no ids, results inside a user's turn, and old reasoning cut off.
    "tagged": _each(
        "{% if m.role == 'tool' %}<|turn|>user\n<tool_response>{{ m.content }}</tool_response>"
        "{% elif m.role == 'assistant' %}" + _OPEN + "{{ m.content.split('</think>')[-1] }}"
        "{% elif m.role in ('user', 'system') %}" + _OPEN + "{{ m.content }}{% endif %}"
        f"{_JSON_CALLS}{END}",
        head=_JSON_TOOLS,
    ),
    # Qwen 3.5 and GLM: it walks the arguments, and takes a system message only at the start.
    "walks arguments": _each(
        _refuse("m.role == 'system' and not loop.first") + _OPEN + "{{ m.content | trim }}"
        "{% for c in m.tool_calls or [] %}<tool_call><{{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}"
        "</tool_call>{% endfor %}" + END,
        head=_refuse("not messages | selectattr('role', 'eq', 'user') | list") + _JSON_TOOLS,
    ),
    # Phi-3: other roles, and calls, are passed over.
    "three roles": _each(
        "{% if m.role in ('system', 'user', 'assistant') %}<|{{ m.role }}|>{{ m.content }}"
        + END
        + "{% endif %}"
    ),
    # Gemma 2: users and assistants take turns, and there is nobody else.
    "alternates": _each(_ALTERNATE + _OPEN + "{{ m.content | trim }}" + END),
    # Gemma 3: the same, with the system prompt inside the first turn.
    "alternates after system": _each(
        _ALTERNATE + _OPEN + "{{ system + '\n\n' if loop.first and system }}{{ m.content }}" + END,
        head=_TAKE_SYSTEM,
        of="rest",
    ),
    # Llama 3.1: one call and no text beside it, and tools in what it takes for a user's turn.
    "one call": _each(
        "{% if tools and loop.first %}<|turn|>user\n" + _JSON_TOOLS + "{{ m.content }}"
        "{% elif m.tool_calls %}" + _refuse("m.tool_calls | length > 1") + _OPEN
        + "{{ m.tool_calls[0].function | tojson }}"
        "{% elif m.role == 'tool' %}<|turn|>ipython\n{{ m.content | tojson }}"
        "{% else %}" + _OPEN + "{{ m.content }}{% endif %}" + END,
        head=_TAKE_SYSTEM + _refuse("tools and not rest") + "<|turn|>system\n{{ system }}" + END,
        of="rest",
    ),
    # Mistral: turns alternate around calls, ids have nine characters, and only a last user's
    # message shows the system prompt.
    "short ids": _each(
        "{% if m.role == 'tool' %}" + _refuse("m.tool_call_id | length != 9")
        + "[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
        + _refuse("c.id | length != 9") + "{{ c.id }} {{ c.function | tojson }}{% endfor %}" + END
        + "{% else %}" + _refuse("m.role != ['user', 'assistant'][ns.turn % 2]")
        + _refuse("m.role == 'assistant' and not m.content") + "{% set ns.turn = ns.turn + 1 %}"
        "{% if m.role == 'user' %}[INST]{{ system + '\n\n' if loop.last and system }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}" + END + "{% endif %}{% endif %}",
        head=_TAKE_SYSTEM + "{% set ns = namespace(turn=0) %}" + _JSON_TOOLS,
        of="rest",
    ),
    # gpt-oss: schemas are joined as strings, a result needs a call before it, the text beside a
    # call is dropped once an answer follows, and its own tokens in a text are an error.
    "channels": _each(
        "{% if m.tool_calls %}{% set ns.tool = m.tool_calls[0].function.name %}"
        + _refuse("m.content and m.thinking")
        + "{% set later = rest[loop.index:] | selectattr('role', 'eq', 'assistant') %}"
        "{% if m.content or m.thinking %}{% if not later | rejectattr('tool_calls') | list %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}" + END
        + "{% endif %}{% endif %}<|start|>assistant to={{ ns.tool }}<|message|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
        "{% elif m.role == 'tool' %}" + _refuse("not ns.tool")
        + "<|start|>{{ ns.tool }}<|message|>{{ m.content | tojson }}" + END
        + "{% elif m.role in ('user', 'assistant') %}{% set ns.tool = '' %}"
        + _refuse("m.role == 'assistant' and '<|message|>' in m.content")
        + "<|start|>{{ m.role }}<|message|>{{ m.content }}" + END + "{% endif %}",
        head=_TAKE_SYSTEM + "{% set ns = namespace(tool='') %}"
        "<|start|>system<|message|>{{ system }}"
        "{% for t in tools or [] %}{{ '// ' + t.function.description + t.function.name }}"
        "{% for k, p in (t.function.parameters or {}).get('properties', {}).items() %}"
        "{{ k }}: {{ p.get('type', 'any') + ' ' + p.get('description', '') }}"
        "{{ ' = ' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}" + END,
        of="rest",
    ),
    # DeepSeek: system messages move to the top, arguments are added to a string, and calls are
    # shown only in a message whose content is None.
    "string arguments": _each(
        "{% if m.role == 'assistant' and m.content is none %}<|assistant|>"
        "{% for c in m.tool_calls %}{{ c.type + ' ' + c.function.name + c.function.arguments }}"
        "{% endfor %}" + END + "{% elif m.role != 'system' %}<|{{ m.role }}|>{{ m.content }}" + END
        + "{% endif %}",
        head="{{ messages | selectattr('role', 'eq', 'system') | join('\n', 'content') }}",
    ),
    # Gemma 4: messages of one role run on, a result is looked up by its call's id, thoughts are cut
    # out of the middle of a text, and types are written in capitals.
    "runs on": _each(
        "{% if m.role != 'tool' %}"
        "{% if loop.first or loop.previtem.role != m.role %}" + END + _OPEN + "{% endif %}"
        "{{ m.content | replace('/no_think', '') }}" + _JSON_CALLS
        + "{% for c in m.tool_calls or [] %}{% for r in messages if r.role == 'tool' %}"
        "{{ '<tool_response>' + r.content if c.id and r.tool_call_id == c.id }}"
        "{% endfor %}{% endfor %}{% endif %}",
        head="{% for t in tools or [] %}<|tool|>{{ t.function | tojson | upper }}"
        "{{ t.function.name }} {{ t.function.description }}{% endfor %}",
    ),
    # Vision models: content must be a list of parts.
    "parts": _each(_OPEN + "{% for part in m.content %}{{ part.text }}{% endfor %}" + END),
}  # fmt: skip

# Qwen does not flag these as special, though its template gives them a meaning.
PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
SPECIAL_TOKENS = sorted(
    {"<|system|>", "<|user|>", "<|assistant|>", "<|unused|>"}
    | set(re.findall(r"<\|\w+\|>|\[/?[A-Z_]+\]", "".join(KINDS.values())))
)


def byte_tokenizer(special=SPECIAL_TOKENS, plain=PLAIN_MARKERS):
    """Its tokens are bytes, the control tokens, and two that only shorten text, as Gemma's do."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in [*plain, "<td>", "   "]])
    return tokenizer


def write_model(folder, tiny_model, tokenizer, eos=END):
    """Makes a checkpoint that has this tokenizer, and is good for preparing requests."""
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": eos, "bos_token": eos, "tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads(Path(tiny_model, "config.json").read_text())
    config |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(eos)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").symlink_to(Path(tiny_model, "model.safetensors"))
    return Preparer(open_checkpoint(str(folder)), max_model_len=2**17)
