"""Time and peak memory to plan a shuffled batch file, as its size grows.

Planning is all that `warmfleet batch` does with a file apart from running it: read, check, sort by
prefix, and hand every line back. Each size runs in a process of its own.
"""

import argparse
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import orjson
import reporting

from warmfleet.batch.location import Location
from warmfleet.batch.plan import Plan

QUESTIONS_PER_DOCUMENT = 10
SYSTEM = {"role": "system", "content": "Answer from the document alone, in one sentence. " * 4}


def write_file(path, num_lines, document_chars):
    order = list(range(num_lines))
    random.Random(0).shuffle(order)
    with path.open("wb") as file:
        for number in order:
            seed = number // QUESTIONS_PER_DOCUMENT
            document = random.Random(seed).randbytes(document_chars // 2).hex()
            user = {"role": "user", "content": f"{document}\nQuestion {number}?"}
            body = {"messages": [SYSTEM, user], "max_tokens": 32}
            entry = {"custom_id": f"q{number}", "url": "/v1/chat/completions", "body": body}
            file.write(orjson.dumps(entry) + b"\n")


def plan_file(path):
    started_s, started_cpu_s = time.perf_counter(), time.process_time()
    with Plan({}) as plan:
        plan.read(Location(str(path)).lines())
        first_s, switches, last = None, 0, None
        for item in plan.items():
            first_s = first_s or time.perf_counter() - started_s
            document = int(item.place.custom_id[1:]) // QUESTIONS_PER_DOCUMENT
            switches, last = switches + (document != last), document
    assert switches * QUESTIONS_PER_DOCUMENT == plan.num_rows, "a document's lines are apart"
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return first_s, time.perf_counter() - started_s, time.process_time() - started_cpu_s, peak_mib


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--document-chars", type=int, default=600)
    arguments = parser.parse_args()
    table = reporting.Table(
        "lines", "file", "first request after", "all lines", "a line (CPU)", "peak memory"
    )
    for num_lines in arguments.lines:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "in.jsonl")
            write_file(path, num_lines, arguments.document_chars)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                first_s, total_s, cpu_s, peak_mib = process.submit(plan_file, path).result()
            table.row(
                num_lines,
                f"{path.stat().st_size / 2**20:,.0f} MiB",
                f"{first_s:.1f} s",
                f"{total_s:.1f} s",
                f"{cpu_s / num_lines * 1e6:.0f} µs",
                f"{peak_mib:.0f} MiB",
            )


if __name__ == "__main__":
    main()
