"""Batch files, and jobs over them."""

import json
import random

from warmfleet.batch.job import check_job, run_job
from warmfleet.batch.options import BatchOptions


class Job:
    def __init__(self, folder, **options):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.options = {"max_tokens": 3, "temperature": 0, **options}

    def write(self, entries):
        lines = (entry if isinstance(entry, str) else json.dumps(entry) for entry in entries)
        self.input.write_text("".join(f"{line}\n" for line in lines))
        return self

    def run(self, overwrite=False, **options):
        run_job(
            str(self.input), str(self.output), BatchOptions(**self.options | options), overwrite
        )
        return self.records()

    def check(self, **options):
        check_job(str(self.input), str(self.output), BatchOptions(**self.options | options))

    def records(self):
        return parse_records(self.output.read_bytes())


def parse_records(data):
    """In the input's order."""
    records = [json.loads(line) for line in data.decode().splitlines()]
    return sorted(records, key=lambda record: int(record["id"].removeprefix("batch_req_")))


def choices(records):
    return {r["custom_id"]: r["response"]["body"]["choices"] for r in records if r["response"]}


def questions(count):
    return [{"custom_id": f"q{i}", "prompt": f"Question {i}:"} for i in range(count)]


def shuffled_documents(num_documents, num_questions, num_words=100):
    """Chats with one system prompt, and several questions about each of some documents."""
    rng = random.Random(0)
    words = ["press", "book", "city", "river", "trade", "glass", "map", "ship", "salt", "ink"]
    system = {"role": "system", "content": "Answer from the document alone. " * 4}
    documents = [" ".join(rng.choices(words, k=num_words)) for _ in range(num_documents)]
    entries = [
        {"messages": [system, {"role": "user", "content": f"{document}\nQuestion {number}?"}]}
        for document in documents
        for number in range(num_questions)
    ]
    rng.shuffle(entries)
    return entries
