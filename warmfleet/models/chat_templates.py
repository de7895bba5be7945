"""Chat templates for the models that are published without one: DeepSeek V3.2 and V4.

DeepSeek gives Python code that writes a prompt, and we run no model's code. These templates lay out
turns, reasoning, calls and results as that code does. The instructions on tools are in our words.
"""
# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars.)

# Each model's part sets `thinks_by_default` and `keeps_reasoning`, and defines the macros `user`,
# `result` and `answer_start`. They are given the roles of the messages before and after.
_DEEPSEEK = r"""
{%- set chosen = thinking if thinking is defined else enable_thinking -%}
{%- set thinks = chosen if chosen is defined else thinks_by_default -%}
{%- set roles = messages | map(attribute='role') | list -%}

{%- macro invoke(name, arguments) -%}
  {{- '<｜DSML｜invoke name="' ~ name ~ '">\n' -}}
  {%- for key, value in arguments.items() -%}
    {{- '<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' -}}
    {{- value if value is string else value | tojson -}}
    {{- '</｜DSML｜parameter>' ~ ('' if loop.last else '\n') -}}
  {%- endfor -%}
  {{- '\n</｜DSML｜invoke>\n' -}}
{%- endmacro -%}

{{- '<｜begin▁of▁sentence｜>' ~ (messages[0].content if roles[0] == 'system' else '') -}}
{%- if tools -%}
  {{- '\n\n## Tools\n\nTo call tools, end your reply with a block of this form, which has ' -}}
  {{- 'one invoke for each call:\n\n<｜DSML｜GROUP>\n' -}}
  {{- invoke('NAME', {'TEXT_KEY': 'text, with no quotes or escapes', 'OTHER_KEY': [1, 2]}) -}}
  {{- '</｜DSML｜GROUP>\n\nA value that is not a string is written in JSON. ' -}}
  {{- 'These are the tools, with the schemas that their parameters must fit:\n\n' -}}
  {%- for tool in tools -%}
    {{- (tool.function or tool) | tojson ~ '\n' -}}
  {%- endfor -%}
{%- endif -%}

{%- set last = namespace(user=-1) -%}
{%- for role in roles -%}
  {%- if role == 'user' -%}{%- set last.user = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- set before = '' if loop.first else roles[loop.index0 - 1] -%}
  {%- if message.role == 'system' and not loop.first -%}
    {{- message.content -}}
  {%- elif message.role == 'user' -%}
    {{- user(message.content, before) -}}
  {%- elif message.role == 'tool' -%}
    {{- result(message.content, before, roles[loop.index]) -}}
  {%- elif message.role == 'assistant' -%}
    {{- answer_start(before) -}}
    {%- if thinks and (keeps_reasoning or loop.index0 > last.user) -%}
      {{- '<think>' ~ (message.reasoning_content or '') -}}
    {%- endif -%}
    {{- '</think>' ~ (message.content or '') -}}
    {%- if message.tool_calls -%}
      {{- '\n\n<｜DSML｜GROUP>\n' -}}
      {%- for call in message.tool_calls -%}
        {{- invoke(call.function.name, call.function.arguments) -}}
      {%- endfor -%}
      {{- '</｜DSML｜GROUP>' -}}
    {%- endif -%}
    {{- '<｜end▁of▁sentence｜>' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- answer_start(roles[-1]) ~ ('<think>' if thinks else '</think>') -}}
{%- endif -%}
"""

# Results stand inside the assistant's turn, which then goes on.
_DEEPSEEK_V3_2 = r"""
{%- set thinks_by_default = false -%}
{%- set keeps_reasoning = false -%}
{%- macro user(text, before) -%}{{- '<｜User｜>' ~ text -}}{%- endmacro -%}
{%- macro result(text, before, after) -%}
  {{- '' if before == 'tool' else '\n\n<function_results>' -}}
  {{- '\n<result>' ~ text ~ '</result>' -}}
  {{- '' if after == 'tool' else '\n</function_results>' -}}
{%- endmacro -%}
{%- macro answer_start(before) -%}
  {{- '\n\n' if before == 'tool' else '<｜Assistant｜>' -}}
{%- endmacro -%}
"""

# Results are part of the user's turn, and a chat with tools keeps all of its reasoning.
_DEEPSEEK_V4 = r"""
{%- set thinks_by_default = true -%}
{%- set keeps_reasoning = tools -%}
{%- macro user(text, before) -%}
  {{- ('\n\n' if before in ('user', 'tool') else '<｜User｜>') ~ text -}}
{%- endmacro -%}
{%- macro result(text, before, after) -%}
  {{- user('<tool_result>' ~ text ~ '</tool_result>', before) -}}
{%- endmacro -%}
{%- macro answer_start(before) -%}<｜Assistant｜>{%- endmacro -%}
"""

# By `model_type`. One is used only if the model has no template of its own.
SUPPLIED_TEMPLATES = {
    "deepseek_v32": _DEEPSEEK_V3_2 + _DEEPSEEK.replace("GROUP", "function_calls"),
    "deepseek_v4": _DEEPSEEK_V4 + _DEEPSEEK.replace("GROUP", "tool_calls"),
}
