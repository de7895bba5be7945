"""Runs Claude Code, Codex and the Open Responses suite against a gateway whose model is a script.

No model that a small machine can run calls these clients' tools. So the gateway, SmolVLM's
tokenizer and its image processor are real, and a script says the tokens. Give any of:

    npm install @anthropic-ai/claude-code    --claude node_modules/.bin/claude
    npm install @openai/codex                --codex node_modules/.bin/codex
    Open Responses' repository, and bun      --open-responses FOLDER --bun PATH

Each agent is given an image, runs a shell command, reads a second image with a tool, and is then
resumed with another question. It gets an empty home folder and none of the caller's variables.
"""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import operator
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fleets  # noqa: F401  It puts the tests' support on the path.
import reporting
from huggingface_hub import snapshot_download

from support.http_gateway import Site
from support.pictures import picture, saved
from support.scripted import ScriptedBackend
from warmfleet.wire.generation import EndReason

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTEXT = 65536
# SmolVLM's own template has no tools. As in Qwen's, they follow the system prompt here.
TEMPLATE = """\
{%- macro shown(content) %}{% if content is string %}{{ content }}{% else %}
{%- for part in content or [] %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}{% endmacro %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ shown(m.content) }}
{%- if tools and loop.first %} Call these in <tool_call></tool_call>: {{ tools | tojson }}
{%- endif %}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<end_of_utterance>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CODEX_CONFIG = """\
model = "coder"
model_provider = "warmfleet"
model_context_window = {context}
web_search = "disabled"
check_for_update_on_startup = false

[analytics]
enabled = false

[model_providers.warmfleet]
name = "warmfleet"
base_url = "{url}/v1"
env_key = "WARMFLEET_KEY"
"""
QUESTIONS = "What is in this picture?", "And which of the two is brighter?"
ANSWERS = "Both show noise.", "They are alike."
COMMAND, ITS_OUTPUT = "expr 123456 + 1", "123457"


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Script(ScriptedBackend):
    """Says `reply(prompt)` to each request, and keeps the submissions."""

    def __init__(self):
        super().__init__(max_model_len=CONTEXT)
        self.tokenizer = None
        self.reply = None

    def submit(self, submission, sink):
        call = super().submit(submission, sink)
        if call not in self.idle_calls:
            asyncio.get_running_loop().call_soon(self._speak, call)
        return call

    def _speak(self, call):
        call.answer = self.tokenizer.encode(self.reply(self.text_of(call)), False)
        call.say(call.answer)
        call.end(EndReason.STOP)

    def text_of(self, call):
        return self.tokenizer.decode(call.submission.prompt)


class Agent:
    """A coding agent's command, in a working folder that has two pictures."""

    def __init__(self, program, url, folder):
        self.program = program
        self.url = url
        self.home = folder / "home"
        self.work = folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        self.attached = self.work / "attached.png"
        self.read = self.work / "read.png"
        self.attached.write_bytes(saved(picture(1, 320, 200)))
        self.read.write_bytes(saved(picture(2, 320, 200)))
        self.variables = {"PATH": os.environ["PATH"], "HOME": str(self.home)}

    def run(self, *arguments, stdin=""):
        done = subprocess.run(
            [self.program, *arguments],
            cwd=self.work,
            env=self.variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout


class ClaudeCode(Agent):
    SHARING_FLAG = "--exclude-dynamic-system-prompt-sections"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.variables |= {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "any",
            "ANTHROPIC_MODEL": "coder",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "coder",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        self.calls = [call_of("Bash", command=COMMAND), call_of("Read", file_path=str(self.read))]
        self._flags = ["--print", self.SHARING_FLAG, f"--allowedTools=Read,Bash({COMMAND})"]

    def ask(self, question):
        data = base64.b64encode(self.attached.read_bytes()).decode()
        source = {"type": "base64", "media_type": "image/png", "data": data}
        content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
        line = json.dumps({"type": "user", "message": {"role": "user", "content": content}})
        as_json = ["--input-format=stream-json", "--output-format=stream-json", "--verbose"]
        return self.run(*self._flags, *as_json, stdin=line + "\n")

    def resume(self, question):
        return self.run(*self._flags, "--continue", stdin=question)


class Codex(Agent):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.variables["WARMFLEET_KEY"] = "any"
        (self.home / ".codex").mkdir()
        config = CODEX_CONFIG.format(context=CONTEXT, url=self.url)
        (self.home / ".codex" / "config.toml").write_text(config)
        self.calls = [
            call_of("exec_command", cmd=COMMAND),
            call_of("view_image", path=str(self.read)),
        ]

    def ask(self, question):
        return self.run("exec", "--skip-git-repo-check", f"--image={self.attached}", stdin=question)

    def resume(self, question):
        return self.run("exec", "--skip-git-repo-check", "resume", "--last", question)


def goes_on_from(before, call):
    """Says whether a prompt begins with the one before and its answer, with the same hashes."""
    earlier, later = before.submission, call.submission
    tokens = [*earlier.prompt.tolist(), *before.answer]
    hashes = earlier.hashes.tolist()
    keeps_tokens = later.prompt.tolist()[: len(tokens)] == tokens
    return keeps_tokens and later.hashes.tolist()[: len(hashes)] == hashes


def check_agent(agent, script):
    replies = iter([*agent.calls, *ANSWERS])
    script.reply = lambda _: next(replies, "That is more than the script has.")
    script.calls.clear()
    outputs = agent.ask(QUESTIONS[0]), agent.resume(QUESTIONS[1])

    calls = script.calls
    num_images = [len(call.submission.images) for call in calls]
    kept = [goes_on_from(*pair) for pair in itertools.pairwise(calls)]
    has_run = ITS_OUTPUT in script.text_of(calls[-1])
    has_answered = all(answer in output for answer, output in zip(ANSWERS, outputs, strict=True))
    first = calls[0].submission
    num_text_tokens = len(first.prompt) - sum(image.length for image in first.images)
    reporting.figure(
        f"{agent.run('--version').strip()}: a first prompt of {num_text_tokens:,} tokens of text; "
        f"images in each prompt: {num_images}; {sum(kept)} of {len(kept)} later prompts keep the "
        f"one before and its answer; ran the command: {has_run}; gave both answers: {has_answered}."
    )
    return num_images == [1, 1, 2, 2] and all(kept) and has_run and has_answered


def measure_sharing(new_agent, script):
    """Reports how much of their first prompts two sessions of Claude Code have in common."""
    script.reply = lambda _: ANSWERS[0]
    for flags in ([ClaudeCode.SHARING_FLAG], []):
        script.calls.clear()
        for _ in range(2):
            new_agent().run("--print", *flags, stdin=QUESTIONS[0])
        one, other = (call.submission.prompt.tolist() for call in script.calls)
        num_shared = sum(itertools.takewhile(bool, map(operator.eq, one, other)))
        reporting.figure(
            f"Claude Code {'with' if flags else 'without'} {ClaudeCode.SHARING_FLAG}: sessions in "
            f"two folders share {num_shared:,} tokens of {len(one):,}."
        )


def check_open_responses(bun, folder, url, script):
    weather = call_of("get_weather", location="San Francisco, CA")
    script.reply = lambda prompt: weather if "get_weather" in prompt else ANSWERS[0]
    command = [bun, "--no-install", "bin/compliance-test.ts", "--json", "--model", "coder"]
    command += ["--base-url", f"{url}/v1", "--api-key", "any"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    if not done.stdout:
        sys.exit(done.stderr)
    results = json.loads(done.stdout)["results"]
    others = [each for each in results if each["status"] != "passed"]
    reporting.figure(f"Open Responses: {len(results) - len(others)} of {len(results)} cases pass.")
    for each in others:
        reporting.figure(f"{each['id']} {each['status']}: {each.get('errors')}")
    return not others


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--claude", type=os.path.abspath)
    parser.add_argument("--codex", type=os.path.abspath)
    parser.add_argument("--open-responses", metavar="FOLDER", help="with its packages installed")
    parser.add_argument("--bun", default="bun", help="a name on PATH, or an absolute path")
    options = parser.parse_args()
    if not (options.claude or options.codex or options.open_responses):
        parser.error("give --claude, --codex or --open-responses")

    script = Script()
    passed = []
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        template = scratch / "chat.jinja"
        template.write_text(TEMPLATE)
        model = snapshot_download(MODEL, allow_patterns="*.json")
        site = stack.enter_context(contextlib.closing(Site(model, script)))
        gateway = stack.enter_context(
            site.gateway(served_model_name="coder", chat_template=template)
        )
        script.tokenizer = gateway.frontend.preparer.tokenizer

        def new_agent(kind, program):
            return kind(program, gateway.url, Path(tempfile.mkdtemp(dir=scratch)))

        reporting.heading("Clients against a scripted model")
        if options.claude:
            passed.append(check_agent(new_agent(ClaudeCode, options.claude), script))
            measure_sharing(lambda: new_agent(ClaudeCode, options.claude), script)
        if options.codex:
            passed.append(check_agent(new_agent(Codex, options.codex), script))
        if suite := options.open_responses:
            passed.append(check_open_responses(options.bun, suite, gateway.url, script))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
