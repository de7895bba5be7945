"""Small chat templates in each family's format, and a model of bytes that speaks through them."""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars.)

import json
import random
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.api.results import CompletionOutput
from warmfleet.frontend.answer import Answer
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint
from warmfleet.wire.generation import Choice, Submission
from warmfleet.workers.engine.grammar import Grammars

HELLO = [{"role": "user", "content": "Hello"}]
END = "<|done|>"
MARKERS = """<think> </think> <tool_call> </tool_call> <|python_tag|> <|tool_call|> [THINK] [/THINK]
[TOOL_CALLS] [ARGS] [CALL_ID] <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|channel|>
<|message|> <|start|> <|end|> <|call|> <|constrain|> <escape> <start_function_call>
<end_function_call> <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>
<minimax:tool_call> </minimax:tool_call> ｜DSML｜ <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜>
<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <|tool_calls_section_begin|>
<|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>
<|tool_call_argument_begin|> <seed:think> </seed:think>
<seed:tool_call> </seed:tool_call> <|tool_call_start|> <|python_start|> <|python_end|> <|eom|>
<TOOLCALL> </TOOLCALL>""".split()  # noqa: SIM905


def _template(call, before="", gap="", after="", thought="", prompt="", head=""):
    """`call` sees `f`, the function, and `c`, the whole call."""
    calls = (
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{{{ {gap!r} if not loop.first }}}}{call}{{% endfor %}}{after}{{% endif %}}"
    )
    return (
        f"{head}{{{{ tools | length if tools }}}}{{% for m in messages %}}|{{{{ m.role }}}}:"
        f"{thought}{{{{ m.content }}}}{calls}{END}{{% endfor %}}|assistant:{prompt}"
    )


def _thought(key, opener, closer):
    return f"{{% if m.{key} %}}{opener}{{{{ m.{key} }}}}{closer}{{% endif %}}"


def _quoted(opener, closer, quote, thought=""):
    macro = (
        "{% macro v(x) %}{% if x is string %}QUOTE{{ x }}QUOTE{% elif x is mapping %}{{ '{' }}"
        "{% for k, y in x | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ v(y) }}{% endfor %}}"
        "{% elif x is sequence %}[{% for y in x %}{{ ',' if not loop.first }}{{ v(y) }}"
        "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    ).replace("QUOTE", quote)
    call = opener + "call:{{ f.name }}{{ v(f.arguments) }}" + closer
    return _template(call, thought=thought, head=macro)


def _each_argument(text):
    """`text` sees `k`, the key, and `x`, the value. VALUE is that value, raw if it is a string."""
    text = text.replace("VALUE", "{{ x if x is string else x | tojson }}")
    return f"{{% for k, x in f.arguments.items() %}}{text}{{% endfor %}}"


def _dsml(group):
    argument = '<｜DSML｜parameter name="{{ k }}" string="{{ (x is string) | tojson }}">'
    arguments = _each_argument(argument + "VALUE</｜DSML｜parameter>\n")
    return _template(
        f'<｜DSML｜invoke name="{{{{ f.name }}}}">\n{arguments}</｜DSML｜invoke>\n',
        before=f"{{{{ '\n\n' }}}}<｜DSML｜{group}>{{{{ '\n' }}}}",
        after=f"</｜DSML｜{group}>",
        thought=_TIGHT_THINK,
        prompt="<think>",
    )


def _lfm2(value):
    """`value` spells `x`, an argument."""
    arguments = _each_argument("{{ ', ' if not loop.first }}{{ k }}=" + value)
    return _template(
        "{{ f.name }}(" + arguments + ")",
        before="<|tool_call_start|>[",
        gap=", ",
        after="]<|tool_call_end|>",
        thought=_TIGHT_THINK,
        head="{# <|im_start|>List of tools: #}",
    )


def _unescaped(quote):
    """A string stands raw in its quotes, a dict is JSON, and the rest is as Python prints it."""
    other = "{{ x | tojson if x is mapping else x }}"
    return f"{{% if x is string %}}{quote}{{{{ x }}}}{quote}{{% else %}}{other}{{% endif %}}"


def _deepseek(call, gap=""):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return _template(call, "<｜tool▁calls▁begin｜>", gap, "<｜tool▁calls▁end｜>", _TIGHT_THINK)


_TIGHT_THINK = _thought("reasoning_content", "<think>", "</think>")
_OBJECT, _ARGUMENTS = "{{ f | tojson }}", "{{ f.arguments | tojson }}"
_WITH_ID = "{{ dict(f, id=c.id) | tojson }}"
_PYTHON = (
    "{{ f.name }}(" + _each_argument("{{ ', ' if not loop.first }}{{ k }}={{ x | tojson }}") + ")"
)
_THINK = _thought("reasoning_content", "<think>\n", "\n</think>\n\n")
_OFF = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
TEMPLATES = {
    "tagged": _template(
        f"<tool_call>\n{_OBJECT}\n</tool_call>", gap="\n", thought=_THINK, prompt=_OFF
    ),
    "xml": _template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, x in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ x if x is string else x | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        gap="\n",
        thought=_THINK,
        prompt="{{ '<think>\n' }}",
    ),
    "nemotron 3": _template(  # Python prints its scalars.
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument(
            "<parameter={{ k }}>\n{{ x | tojson if x is iterable and x is not string else x }}\n"
            "</parameter>\n"
        )
        + "</function>\n</tool_call>\n",
        thought=_thought("reasoning_content", "<think>\n", "\n</think>\n"),
        prompt="{{ '<think>\n' }}",
    ),
    "llama": _template("{{ dict(name=f.name, parameters=f.arguments) | tojson }}{# ipython #}"),
    "mistral list": _template(_WITH_ID, "[TOOL_CALLS][", ", ", "]"),
    "mistral ids": _template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS),
    "mistral": _template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS,
        thought=_thought("reasoning", "[THINK]", "[/THINK]"),
    ),
    "granite 3": _template(_OBJECT, "<|tool_call|>[", ", ", "]"),
    "gemma": _quoted(
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        _thought("reasoning", "<|channel>thought\n", "\n<channel|>"),
    ),
    "function gemma": _quoted("<start_function_call>", "<end_function_call>", "<escape>"),
    "channels": _template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _ARGUMENTS,
        thought=_thought("thinking", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ),
    "glm 4.5": _template(
        "{{ '\n' }}<tool_call>{{ f.name }}\n"
        + _each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>VALUE</arg_value>\n")
        + "</tool_call>",
        thought=_thought("reasoning_content", "{{ '\n' }}<think>", "</think>"),
    ),
    "glm 4.7": _template(
        "<tool_call>{{ f.name }}"
        + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
        + "</tool_call>",
        thought=_TIGHT_THINK,
        prompt="<think>",
    ),
    "seed": _template(
        "{{ '\n' }}<seed:tool_call>\n<function={{ f.name }}>\n"
        + _each_argument("<parameter={{ k }}>{{ x }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        thought=_thought("reasoning_content", "<seed:think>", "</seed:think>"),
    ),
    "minimax": _template(
        '<invoke name="{{ f.name }}">\n'
        + _each_argument('<parameter name="{{ k }}">VALUE</parameter>\n')
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
        thought=_THINK,
        prompt="{{ '<think>\n' }}",
    ),
    "deepseek 3": _deepseek(
        "function<｜tool▁sep｜>{{ f.name }}\n```json\n" + _ARGUMENTS + "\n```", gap="\n"
    ),
    "deepseek 3.1": _deepseek("{{ f.name }}<｜tool▁sep｜>" + _ARGUMENTS),
    "deepseek 3.2": _dsml("function_calls"),
    "deepseek 4": _dsml("tool_calls"),
    "nemotron 2": _template(_OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>", _THINK),
    "lfm2": _lfm2("{{ x | tojson }}"),
    "lfm2.5": _lfm2(_unescaped("'")),
    "lfm2.5 vl": _lfm2(_unescaped('"')),
    "llama 4 json": _template(
        "{{ dict(name=f.name, parameters=f.arguments) | tojson }}",
        before="<|python_start|><|python_end|>",
    ),
    "llama 4": _template(_PYTHON, "[", ", ", "]", head="{# <|header_start|> #}"),
    "kimi": _template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + _ARGUMENTS
        + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
        thought=_TIGHT_THINK,
    ),
}


class Speaker:
    """Its tokens are bytes, and `MARKERS` if those are `special`. The rest is the real thing."""

    def __init__(self, folder, tiny_model, special):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([END, *(MARKERS if special else ())])
        tokenizer.save(str(folder / "tokenizer.json"))
        size, self.end = tokenizer.get_vocab_size(), tokenizer.token_to_id(END)
        config = json.loads(Path(tiny_model, "config.json").read_text())
        config |= {"vocab_size": size, "eos_token_id": self.end}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").symlink_to(Path(tiny_model, "model.safetensors"))
        self.preparer = Preparer(open_checkpoint(str(folder)), max_model_len=2**16)
        self.grammars = Grammars(folder, size, [self.end])
        self.tokenizer = self.preparer.tokenizer

    def prepare(self, template, messages=HELLO, params=(), **settings):
        chat = Chat(messages, template=TEMPLATES.get(template, template), **settings)
        return self.preparer.prepare(Request(chat, SamplingParams(max_tokens=None, **dict(params))))

    def encode(self, text):
        return self.tokenizer.encode(text, False).tolist()

    def state(self, prepared, generated=()):
        """A worker's, after these tokens."""
        choices = (Choice(0, tuple(generated)),)
        submission = Submission(1, "", prepared.tokens, b"", None, prepared.sampling, choices)
        return self.grammars.compile(submission)[0]

    def allowed(self, state):
        return np.flatnonzero(np.unpackbits(state.mask.view(np.uint8), bitorder="little")).tolist()

    def accepts(self, prepared, text):
        """Whether a worker would let the model write all of this, and end there."""
        state, is_complete = self.state(prepared), False
        for token_id in self.encode(text):
            if is_complete or token_id not in self.allowed(state):
                return False
            is_complete = state.advance(token_id)
        return is_complete or self.end in self.allowed(state)

    def ramble(self, prepared, seed):
        """A random answer that a worker allows. It likes markers, and so gets to an end."""
        rng, state = random.Random(seed), self.state(prepared)
        closers = ["\n</parameter>", "</parameter>", "</｜DSML｜parameter>"]
        liked = [self.encode(text) for text in [*MARKERS, *closers, END, *"\"]},\n')"]]
        token_ids, wish = [], []
        while len(token_ids) < 20_000:
            allowed = self.allowed(state)
            if not wish and rng.random() < 0.5:
                wish = list(rng.choice([each for each in liked if each[0] in allowed] or [[]]))
            if not (wish and wish[0] in allowed):
                wish = [rng.choice(allowed)]
            token_ids.append(wish.pop(0))
            if state.advance(token_ids[-1]):
                return token_ids
        raise AssertionError(self.tokenizer.decode(token_ids))

    def read(self, prepared, said, finish_reason="stop"):
        """What a client gets for this text, or these tokens."""
        answer = Answer(0, prepared, self.tokenizer, frozenset(prepared.sampling.stop_token_ids))
        for token_id in self.encode(said) if isinstance(said, str) else said:
            if answer.add(token_id):
                break
        answer.finish(finish_reason)
        return answer.take(CompletionOutput)


def written(speaker, name, message, tools):
    """The part of the next turn's prompt that the model would have written."""
    before = speaker.prepare(name, tools=tools, tool_choice="none").prompt_text
    after = speaker.prepare(name, [*HELLO, message], tools=tools, tool_choice="none").prompt_text
    assert after.startswith(before)
    return after.removeprefix(before).rpartition(END)[0]


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def tool(name, strict=False, **parameters):
    function = {"name": name, "description": "", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def turn(calls, content="", reasoning=None):
    """An assistant's message, as a client sends it back."""
    listed = [
        {"id": f"call_{i:024}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": listed}
