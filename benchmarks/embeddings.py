"""Races `LLM.embed` and `LLM.score` against sentence-transformers, on the CPU and in float32.

The texts are runs of words from Python's own documentation. Their lengths are log-normal, from a
few words to past the model's limit, where both sides cut them. Each side gets all texts in one
call, with tokenising included, and the two take turns. sentence-transformers sorts by length, and
runs at the best of several batch sizes.
"""

import argparse
import functools
import random
import time
from pydoc_data.topics import topics

import numpy as np
import reporting
from sentence_transformers import CrossEncoder, SentenceTransformer

from warmfleet import LLM

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does Python look up an attribute that the instance does not have?"
BATCH_SIZES = (4, 8, 16, 32)  # Its default is 32.
NUM_TRIAL_TEXTS = 200
OURS = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def mixed_texts(count):
    words = [word for text in topics.values() for word in text.split() if word[0].isalnum()]
    rng = random.Random(0)
    lengths = [min(2 + int(rng.lognormvariate(3.3, 0.9)), 400) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def timed(clock, work, *arguments):
    began = clock()
    result = work(*arguments)
    return clock() - began, result


def race(name, ours, theirs, texts, arguments, table):
    """`ours` takes texts, and `theirs` texts and a batch size. The best round of each counts."""
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    trial = texts[:NUM_TRIAL_TEXTS]
    ours(trial[:32])
    theirs(trial[:32], 32)
    batch_size = min(BATCH_SIZES, key=lambda size: timed(clock, theirs, trial, size)[0])
    our_times, their_times = [], []
    for _ in range(arguments.rounds):
        seconds, (found, num_tokens) = timed(clock, ours, texts)
        our_times.append(seconds)
        seconds, expected = timed(clock, theirs, texts, batch_size)
        their_times.append(seconds)
    table.row(
        name,
        num_tokens,
        f"{len(texts) / min(our_times):.0f}",
        f"{len(texts) / min(their_times):.0f} (batches of {batch_size})",
        f"{min(their_times) / min(our_times):.2f}",
        f"{np.abs(np.array(found) - expected).max():.1e}",
    )


def count_tokens(results):
    return sum(len(result.prompt_token_ids) for result in results)


def embed(llm, texts):
    results = llm.embed(texts, **OURS)
    return [result.outputs.embedding for result in results], count_tokens(results)


def score(llm, texts):
    results = llm.score(QUERY, texts, **OURS)
    return [result.outputs.score for result in results], count_tokens(results)


def their_embedder():
    model = SentenceTransformer(EMBEDDER, device="cpu")
    return lambda texts, size: model.encode(texts, batch_size=size)


def their_reranker():
    model = CrossEncoder(RERANKER, device="cpu")
    return lambda texts, size: model.predict([(QUERY, text) for text in texts], batch_size=size)


TASKS = {"embed": (EMBEDDER, embed, their_embedder), "rerank": (RERANKER, score, their_reranker)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    texts = mixed_texts(arguments.texts)
    reporting.heading(f"{len(texts):,} texts of mixed length, in texts a second")
    table = reporting.Table(
        "model", "tokens", "warmfleet", "sentence-transformers", "ratio", "largest difference"
    )
    for task in arguments.tasks:
        name, ours, open_theirs = TASKS[task]
        with LLM(name, device="cpu", dtype="float32") as llm:
            race(name, functools.partial(ours, llm), open_theirs(), texts, arguments, table)


if __name__ == "__main__":
    main()
