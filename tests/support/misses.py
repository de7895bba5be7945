"""Generates series of prompts whose last loses reuse to a known change, or to none, and judges the
advice for it. The text is Python's own manual, whose phrases recur as those of real prompts do."""

import functools
import json
import random
import re
import uuid
from collections import Counter
from dataclasses import dataclass, field, replace
from pydoc_data.topics import topics

import numpy as np

from warmfleet.advice.table import PromptTable, answer_note
from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.core.options import DEFAULT_MODEL
from warmfleet.frontend.advising import prompt_note
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint

BLOCK_SIZE = 16
_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
_HOW_TO_CALL = (
    "{% if tools %}Each tool is described by one line of JSON. To use one, write its name and its "
    "arguments as a JSON object between <tool_call> and </tool_call>, and then wait for the "
    "result. Use a tool only when the question cannot be answered without it.\n{% endif %}"
)
_DOCUMENTS = "{% for d in documents or [] %}# {{ d.title }}\n{{ d.text }}\n{% endfor %}"
_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_THOUGHT = (
    "{% if m.reasoning and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}"
)


def _template(head, after_system):
    return (
        head
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + f"{_THOUGHT}{{{{ m.content | trim }}}}{_CALLS}"
        + f"{{% if loop.first %}}{after_system}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        + "<|im_start|>assistant{{ '\n' }}"
    )


# Both drop the reasoning that came before a user's last message, as Qwen's do.
TEMPLATES = [
    _template("", f"\n\n{_HOW_TO_CALL}{_TOOLS}{_DOCUMENTS}"),
    _template(_TOOLS + _DOCUMENTS + _HOW_TO_CALL, ""),
]


@functools.cache
def _sentences():
    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][^.*=|+>]{50,160}\.", text)
    return list({sentence[:30]: sentence for sentence in found}.values())


class Writer:
    """Never writes one sentence twice."""

    def __init__(self, rng):
        self.rng = rng
        self._unused = rng.sample(_sentences(), 250)
        self.template = rng.choice(TEMPLATES)

    def text(self, low=1, high=3):
        return " ".join(self._unused.pop() for _ in range(self.rng.randint(low, high)))

    def say(self, role, low=1, high=3):
        return {"role": role, "content": self.text(low, high)}

    def system(self):
        return self.say("system", 4, 12)

    def turns(self, low, high):
        count = self.rng.randint(low, high)
        return [self.say(role, 2, 3) for _ in range(count) for role in ("user", "assistant")]

    def name(self):
        return "_".join(re.findall("[a-z]{3,}", self.text(1, 1))[-2:]) + str(len(self._unused))

    def tools(self):
        return [self._tool() for _ in range(self.rng.randint(3, 6))]

    def _tool(self):
        properties = {
            self.name(): {"type": "string", "description": self.text(1, 1)[:40]}
            for _ in range(self.rng.randint(1, 3))
        }
        schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        function = {"name": self.name(), "description": self.text(1, 2), "parameters": schema}
        return {"type": "function", "function": function}

    def documents(self):
        count = self.rng.randint(3, 5)
        return [{"title": self.name(), "text": self.text(3, 6)} for _ in range(count)]

    def stamp(self):
        if self.rng.random() < 0.5:
            return f"Request {uuid.UUID(int=self.rng.getrandbits(128))}."
        return "It is 2026-03-14 09:{:02}:{:02}.{:03}.".format(*self.rng.sample(range(60), 3))

    def shuffled(self, items):
        """With the first position that differs."""
        while (other := self.rng.sample(items, len(items))) == items:
            pass
        return other, next(i for i, item in enumerate(items) if item != other[i])

    def chat(self, *messages, **settings):
        return Chat(list(messages), template=self.template, **settings)


@dataclass
class Case:
    prompts: list  # each alone, or with the text of its answer
    where: str | None = None
    kind: str | None = None


def stamp_in_system_prompt(w):
    head, rest = w.rng.choice(["", w.text()]), w.text(4, 12)
    stamped = [{"role": "system", "content": f"{head} {w.stamp()} {rest}"} for _ in range(3)]
    return Case([w.chat(system, w.say("user")) for system in stamped], "messages[0]", "changed")


def stamp_at_the_end_of_a_system_prompt(w):
    rules, turns = w.text(4, 12), w.turns(2, 4)
    old, new = ({"role": "system", "content": f"{rules} {w.stamp()}"} for _ in range(2))
    other = [w.chat(new, w.say("user"))] * w.rng.randint(0, 1)  # someone else, in the same instant
    prompts = [w.chat(old, *turns[:-1]), *other, w.chat(new, *turns, w.say("user"))]
    return Case(prompts, "messages[0]", "changed")


def stamp_in_a_later_message(w):
    head, document = [w.system(), *w.turns(0, 2)], w.text(4, 10)
    asked = [{"role": "user", "content": f"{w.stamp()} {document} {w.text()}"} for _ in range(2)]
    return Case([w.chat(*head, last) for last in asked], f"messages[{len(head)}]", "changed")


def stamp_in_a_text(w):
    head, rest = w.rng.choice(["", w.text()]), w.text(4, 12)
    return Case([f"{head} {w.stamp()} {rest} {w.text()}" for _ in range(2)], "prompt", "changed")


def stamp_before_a_repeated_phrase(w):
    phrase = " ".join(w.text().split()[: w.rng.randint(1, 8)]) + " "
    stamped = [{"role": "system", "content": f"{w.stamp()} {phrase * 100}"} for _ in range(2)]
    return Case([w.chat(system, w.say("user")) for system in stamped], "messages[0]", "changed")


def _listed(w, name, old, new, index, kind):
    system = w.system()
    prompts = [w.chat(system, w.say("user"), **{name: each}) for each in (old, new)]
    return Case(prompts, f"{name}[{index}]", kind)


def reordered_tools(w):
    return _listed(w, "tools", tools := w.tools(), *w.shuffled(tools), "reordered")


def reordered_documents(w):
    return _listed(w, "documents", documents := w.documents(), *w.shuffled(documents), "reordered")


def inserted_tool(w):
    tools = w.tools()
    index = w.rng.randrange(len(tools) - 1)
    return _listed(w, "tools", tools[:index] + tools[index + 1 :], tools, index, "inserted")


def reordered_documents_in_a_message(w):
    system, texts = w.system(), [each["text"] for each in w.documents()]
    contents = ["\n\n".join([*order, w.text()]) for order in (texts, w.shuffled(texts)[0])]
    prompts = [w.chat(system, {"role": "user", "content": content}) for content in contents]
    return Case(prompts, "messages[1]", "reordered")


def sorted_keys_of_tools(w):
    tools = w.tools()
    index = w.rng.randrange(len(tools) - 1)
    resorted = tools[:index] + json.loads(json.dumps(tools[index:], sort_keys=True))
    return _listed(w, "tools", tools, resorted, index, "reordered")


def _terse(w):
    """Tools that are nearly all syntax."""
    tools = w.tools()
    for function in (tool["function"] for tool in tools):
        function["description"] = " ".join(function["description"].split()[:3])
        for each in function["parameters"]["properties"].values():
            del each["description"]
    return tools


def reordered_terse_tools(w):
    return _listed(w, "tools", tools := _terse(w), *w.shuffled(tools), "reordered")


def sorted_keys_of_terse_tools(w):
    resorted = json.loads(json.dumps(tools := _terse(w), sort_keys=True))
    return _listed(w, "tools", tools, resorted, 0, "reordered")


def reordered_keys_of_a_record(w):
    system, items = w.system(), [(w.name(), w.rng.randrange(1000)) for _ in range(30)]
    records = [json.dumps(dict(order)) for order in (items, sorted(items))]
    prompts = [w.chat(system, {"role": "user", "content": each}) for each in records]
    return Case(prompts, "messages[1]", "reordered")


def reordered_keys_of_a_result(w):
    head, turns = [w.system(), w.say("user"), w.say("assistant")], w.turns(0, 2)
    items = [(w.name(), w.text(1, 2)) for _ in range(5)]
    results = [json.dumps(dict(order)) for order in (items, w.shuffled(items)[0])]
    turns = [w.say("assistant", 2, 3), *turns, w.say("user")]
    prompts = [w.chat(*head, {"role": "tool", "content": each}, *turns) for each in results]
    return Case(prompts, "messages[3]", "reordered")


def _growing(w, messages):
    """Each turn of a conversation, with its answer."""
    ends = range(2, len(messages), 2)
    return [(w.chat(*messages[:end]), messages[end]["content"]) for end in ends]


def edited_turn(w):
    messages = [w.system(), *w.turns(2, 4)]
    index = w.rng.randrange(1, len(messages) - 2)
    words = messages[index]["content"].split()
    words[w.rng.randrange(len(words))] = "hedgehog"
    edited = list(messages)
    edited[index] = messages[index] | {"content": w.rng.choice([" ".join(words), w.text()])}
    prompts = [*_growing(w, messages), w.chat(*edited, w.say("user"))]
    return Case(prompts, f"messages[{index}]", "changed")


def dropped_turn(w):
    messages = [w.system(), *w.turns(2, 4)]
    index = w.rng.randrange(1, len(messages) - 2, 2)
    last = w.chat(*messages[:index], *messages[index + 2 :], w.say("user"))
    return Case([*_growing(w, messages), last], f"messages[{index}]", "removed")


def reasoning_dropped_from_an_answer(w):
    head = [w.system(), *w.turns(0, 2), w.say("user")]
    answer = w.say("assistant", 4, 8) | {"reasoning": w.text(1, 6)}
    said = f"<think>\n{answer['reasoning']}\n</think>\n\n{answer['content']}"
    prompts = [(w.chat(*head), said), w.chat(*head, answer, w.say("user"))]
    return Case(prompts, f"messages[{len(head)}]", "removed")


def _step(w, result=None):
    call = {"id": "1", "function": {"name": w.name(), "arguments": json.dumps({"q": w.name()})}}
    said = {"role": "assistant", "reasoning": w.text(), "tool_calls": [call]}
    return [said, {"role": "tool", "content": result or w.text(4, 6)}]


def reasoning_dropped_from_tool_calls(w):
    head, tools = [w.system(), w.say("user")], w.tools()
    steps = [message for _ in range(w.rng.randint(1, 3)) for message in _step(w)]
    later = [w.say("assistant"), w.say("user")]
    prompts = [w.chat(*head, *steps, *more, tools=tools) for more in ([], later)]
    return Case(prompts, "messages[2]", "removed")


def new_question(w):
    system, settings = w.system(), w.rng.choice([{}, {"tools": w.tools()}])
    ending = w.rng.choice(["", " Answer in one short sentence, and say so if you do not know."])
    asked = [{"role": "user", "content": w.text(1, 6) + ending} for _ in range(4)]
    return Case([(w.chat(system, last, **settings), w.text()) for last in asked])


def new_question_on_a_text(w):
    document = w.text(5, 12)
    return Case([f"{document}\n\nQuestion: {w.text()}\nAnswer:" for _ in range(3)])


def question_that_quotes_the_prefix(w):
    system = w.system()
    asked = [w.text(), f"{w.text()} {system['content'][:400]}"]
    return Case([w.chat(system, {"role": "user", "content": each}) for each in asked])


def same_question_on_a_new_document(w):
    system, question = w.system(), w.text(1, 2)
    asked = [{"role": "user", "content": f"{w.text(12, 20)}\n\n{question}"} for _ in range(3)]
    return Case([w.chat(system, last) for last in asked])


def new_record_of_one_shape(w):
    system, keys = w.system(), [w.name() for _ in range(6)]
    records = [json.dumps({key: w.text(1, 1)[:40] for key in keys}) for _ in range(3)]
    return Case([w.chat(system, {"role": "user", "content": record}) for record in records])


def new_question_after_a_repeated_phrase(w):
    phrase = " ".join(w.text().split()[: w.rng.randint(1, 8)]) + " "
    system = {"role": "system", "content": phrase * 100}
    return Case([w.chat(system, w.say("user", 2, 4)) for _ in range(3)])


def other_terse_tools(w):
    system, w.template = w.system(), TEMPLATES[0]  # The other shows them before it.
    return Case([w.chat(system, w.say("user"), tools=_terse(w)) for _ in range(2)])


def next_turn(w):
    return Case(_growing(w, [w.system(), *w.turns(2, 5)]))


def other_agent(w):
    return Case([w.chat(w.system(), w.say("user"), tools=w.tools()) for _ in range(2)])


def file_that_another_agent_read(w):
    system, file, prompts = w.system(), w.text(8, 20), []
    for _ in range(2):
        task = w.say("user")
        prompts += [w.chat(system, task), w.chat(system, task, *_step(w, file))]
    return Case(prompts)


MISTAKES = [
    stamp_in_system_prompt,
    stamp_at_the_end_of_a_system_prompt,
    stamp_in_a_later_message,
    stamp_in_a_text,
    stamp_before_a_repeated_phrase,
    reordered_tools,
    reordered_documents,
    inserted_tool,
    reordered_documents_in_a_message,
    sorted_keys_of_tools,
    reordered_terse_tools,
    sorted_keys_of_terse_tools,
    reordered_keys_of_a_record,
    reordered_keys_of_a_result,
    edited_turn,
    dropped_turn,
    reasoning_dropped_from_an_answer,
    reasoning_dropped_from_tool_calls,
]
INNOCENT = [
    new_question,
    new_question_on_a_text,
    question_that_quotes_the_prefix,
    same_question_on_a_new_document,
    new_record_of_one_shape,
    new_question_after_a_repeated_phrase,
    other_terse_tools,
    next_turn,
    other_agent,
    file_that_another_agent_read,
]


@dataclass
class Sender:
    """Sends prompts to a table, past a cache that never forgets."""

    preparer: object
    table: PromptTable = field(default_factory=PromptTable)
    cached: set = field(default_factory=set)
    num_sent: int = 0

    def send(self, prompt, answer="", tenant="", salt=""):
        self.num_sent += 1
        prepared = self.preparer.prepare(Request(prompt, SamplingParams(max_tokens=1)))
        tokens, root = prepared.tokens, chain_root(b"", tenant, salt)
        said = self.preparer.tokenizer.encode(answer, False)
        whole = hash_blocks(root, np.concatenate([tokens, said]), BLOCK_SIZE)
        hashes = [each.tobytes() for each in whole]
        num_known = BLOCK_SIZE * len(self.cached.intersection(hashes[: len(tokens) // BLOCK_SIZE]))
        self.cached.update(hashes)
        advice = self.table.add(prompt_note(self.num_sent, root, prepared, num_known))
        if note := answer_note(self.num_sent, tokens, said.tolist()):
            self.table.add(note)
        assert advice is None or advice.lost_tokens <= len(tokens) - num_known
        return advice


def _others(w, sent, count):
    """Chats of other users in between, with the same system prompt and tools."""
    chat = sent[0] if isinstance(sent, tuple) else sent
    if not isinstance(chat, Chat):
        return [w.text(3, 6) for _ in range(count)]
    return [replace(chat, messages=[chat.messages[0], w.say("user", 2, 4)]) for _ in range(count)]


def judge(preparer, kinds, seeds):
    """For each kind: its `cases`, and those with `advice`, the `right part` and `right kind`."""
    sender, scores = Sender(preparer), {kind.__name__: Counter() for kind in kinds}
    for kind in kinds:
        for seed in seeds:
            salt = f"{kind.__name__} {seed}"
            case = kind(w := Writer(random.Random(salt)))
            *earlier, last = case.prompts
            for sent in [*earlier, *_others(w, earlier[-1], seed % 3), last]:
                advice = sender.send(*sent if isinstance(sent, tuple) else [sent], salt=salt)
            is_right = advice is not None and advice.where == case.where
            scores[kind.__name__].update(
                {
                    "cases": 1,
                    "advice": advice is not None,
                    "right part": is_right,
                    "right kind": is_right and advice.kind == case.kind,
                }
            )
    return scores


if __name__ == "__main__":  # With other seeds than the tests have.
    for kinds in (MISTAKES, INNOCENT):
        scores = judge(Preparer(open_checkpoint(DEFAULT_MODEL)), kinds, range(1000, 1100))
        for name, score in {**scores, "all": sum(scores.values(), Counter())}.items():
            print(f"{name:40}", *(f"{key}: {score[key]:<5}" for key in scores[kinds[0].__name__]))
