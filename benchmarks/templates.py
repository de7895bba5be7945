"""Checks published chat templates, with a stand-in tokenizer and no model.

Two things are asked of each template. Does every text of an agent's history reach the prompt? And
is a call, as the template writes it, allowed by the grammar of a strict tool, and read back to the
same arguments? The second is not asked where the template shows no calls of its own.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import reporting

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.arguments import random_call
from support.checkpoints import write_tiny_llama
from support.histories import agent_history
from support.speakers import END, HELLO, Speaker, calls_of, tool, turn
from warmfleet import InvalidRequestError
from warmfleet.chat.template_traits import learn_traits

SEEDS = range(60)
REASONING = "Hm."


def keeps_texts(speaker, source, seed):
    history = agent_history(seed)
    prepared = speaker.prepare(source, history.messages, tools=history.tools, tool_choice="none")
    return all(text in prepared.prompt_text for text in history.texts)


def round_trips_call(speaker, source, seed):
    arguments, schema = random_call(random.Random(seed), num_arguments=3)
    tools = [tool("f", True, **schema)]
    calls = [("f", arguments)] * (1 + seed % 2)
    formats = learn_traits(source).formats
    if formats.calls.gap is None:
        calls = calls[:1]
    message = turn(calls, reasoning=REASONING)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
        for call in message["tool_calls"]
    ]
    first = speaker.prepare(source, tools=tools, tool_choice="required")
    second = speaker.prepare(source, [*HELLO, message, *results], tools=tools, tool_choice="none")
    rest = from_answer_on(first.prompt_text, second.prompt_text, formats)
    answer = longest_answer(speaker, first, rest)
    return json.dumps(calls_of(speaker.read(first, answer))) == json.dumps(calls)


def from_answer_on(prompt, next_prompt, formats):
    """Returns the next turn's prompt, from where the model began to write."""
    if next_prompt.startswith(prompt):
        return next_prompt.removeprefix(prompt)
    # The template has rewritten the start of the answer, as it does when it drops the reasoning.
    after_question = next_prompt.partition(HELLO[0]["content"])[2]
    _, opener, calls = after_question.partition(formats.calls.opener or " to=")
    is_thinking = prompt.rstrip().endswith(formats.thinking.opener)
    return formats.thinking.closer * is_thinking + opener + calls


def longest_answer(speaker, prepared, text):
    """Returns the longest start of `text` that a worker would allow as a whole answer."""
    state = speaker.state(prepared)
    token_ids = speaker.encode(text)
    num_tokens = 0
    for index, token_id in enumerate(token_ids):
        if token_id not in speaker.allowed(state):
            break
        if state.advance(token_id):
            return token_ids[: index + 1]
        if speaker.end in speaker.allowed(state):
            num_tokens = index + 1
    return token_ids[:num_tokens]


def count(check, speaker, source):
    """Returns for how many seeds a check holds."""
    num_passed = 0
    for seed in SEEDS:
        try:
            num_passed += check(speaker, source, seed)
        except InvalidRequestError:
            continue
    return num_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="+", help="files of Jinja")
    paths = parser.parse_args().templates
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as folder:
        settings = {"bos_token": END, "eos_token": END, "tokenizer_class": "TokenizersBackend"}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        speaker = Speaker(Path(folder), write_tiny_llama(Path(model)), special=True)
        table = reporting.Table("template", "histories kept whole", "calls enforced and read back")
        num_whole = 0
        for path in paths:
            source = path.read_text()
            num_calls = "shows none"
            if "calls_as_text" not in learn_traits(source).tools_fitter.needed:
                num_calls = count(round_trips_call, speaker, source)
            num_histories = count(keeps_texts, speaker, source)
            num_whole += num_histories == len(SEEDS)
            table.row(path.stem, num_histories, num_calls)
    print()
    reporting.figure(f"{num_whole} of {len(paths)} templates kept all {len(SEEDS)} histories whole")


if __name__ == "__main__":
    main()
