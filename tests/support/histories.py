"""Generates histories as agents send them: trimmed, interrupted, and with results in any order."""

import itertools
import json
import random
from dataclasses import dataclass, field

SCHEMAS = [
    {"type": "string"},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": ["string", "null"], "default": None},
    {"anyOf": [{"type": "number"}, {"type": "null"}]},
    {"oneOf": [{"type": "boolean"}, {"type": "object"}], "default": False},
    {"type": "array", "items": {"type": "object", "properties": {"a": {}}}},
    {"type": "array"},
    {"type": "object", "additionalProperties": True},
    {"$ref": "#/$defs/place"},
    True,
]


@dataclass
class History:
    messages: list = field(default_factory=list)
    tools: list | None = None
    texts: list = field(default_factory=list)  # each is in some message, call or tool
    pairs: list = field(default_factory=list)  # of a call's text and its result's


class _Writer:
    """The same seed gives the same history, whatever `payload` adds to the caller's texts."""

    def __init__(self, seed, payload):
        self.rng = random.Random(seed)
        self.history = History()
        self._payload = payload
        self._numbers = itertools.count()

    def word(self):
        self.history.texts.append(f"w{next(self._numbers)}w")
        return self.history.texts[-1]

    def text(self):
        return f"{self.word()} {self._payload}."

    def chance(self, probability):
        return self.rng.random() < probability

    def add(self, role, content, **keys):
        self.history.messages.append({"role": role, "content": content, **keys})

    def tool(self, name):
        function = {"name": name}
        if self.chance(0.8):
            function["description"] = self.text()
        if self.chance(0.8):
            schemas = self.rng.sample(SCHEMAS, self.rng.randint(0, 3))
            properties = {f"p{i}": schema for i, schema in enumerate(schemas)}
            properties["query"] = {"type": "string", "description": f"A {self._payload}."}
            function["parameters"] = {"type": "object", "properties": properties}
        return {"type": "function", "function": function}

    def user(self):
        content = self.text()
        if self.chance(0.2):
            content = [{"type": "text", "text": content}, {"type": "text", "text": self.text()}]
        self.add("user", content)

    def answer(self):
        self.add("assistant", self.word() if self.chance(0.9) else "")

    def reminder(self):
        self.add(self.rng.choice(["system", "developer"]), self.text())

    def stray_result(self):
        self.add("tool", self.text(), tool_call_id=f"gone_{next(self._numbers)}")

    def calls(self):
        has_ids = self.chance(0.85)
        calls, results = [], []
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            arguments = json.dumps({"query": self.text(), "limit": 3, "tags": [None, {"a": 1.5}]})
            asked = self.history.texts[-1]
            if self.chance(0.15):  # cut short
                arguments = arguments[:-3]
            function = {"name": self.rng.choice(["find", "read"]), "arguments": arguments}
            call_id = f"call_{next(self._numbers):024}" if has_ids else None
            calls.append({"id": call_id, "type": "function", "function": function})
            if has_ids and self.chance(0.15):  # interrupted
                continue
            content = [{"type": "text", "text": self.text()}]
            self.history.pairs.append((asked, self.history.texts[-1]))
            if self.chance(0.1):
                content.append({"type": "image_url", "image_url": {"url": "data:,"}})
            results.append({"role": "tool", "tool_call_id": call_id, "content": content})
        said = self.word() if self.chance(0.4) else self.rng.choice([None, ""])
        self.add("assistant", said, tool_calls=calls)
        if self.chance(0.1):
            self.rng.choice([self.user, self.reminder])()
        if has_ids:
            self.rng.shuffle(results)
        self.history.messages += results


def agent_history(seed, payload="and"):
    writer = _Writer(seed, payload)
    rng = writer.rng
    if writer.chance(0.7):
        writer.history.tools = [writer.tool("find"), writer.tool("read")]
    for _ in range(rng.choice([0, 1, 1, 2])):
        writer.reminder()
    if writer.chance(0.85):
        writer.user()
    steps = [writer.calls, writer.user, writer.answer, writer.reminder, writer.stray_result]
    for step in rng.choices(steps, [5, 3, 3, 1, 1], k=rng.randint(1, 7)):
        step()
    return writer.history


def ordinary_chat(seed, has_system):
    """Users and assistants take turns, in text that has brackets and spaces of every kind."""
    rng = random.Random(seed)
    pieces = [
        "a<b",
        "x[0]",
        "<td>",
        " ",
        "   ",
        "\n",
        "größe",
        "北京",
        "@^1",
        "{{ 1 }}",
        "<|",
        "word",
    ]

    def message(role):
        return {"role": role, "content": "".join(rng.choices(pieces, k=rng.randint(1, 8))) + "."}

    roles = ["system"] * has_system + ["user", "assistant"] * rng.randint(0, 3) + ["user"]
    return [message(role) for role in roles]
