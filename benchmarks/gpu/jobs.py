"""One job of the GPU benchmarks, in a process of its own. It prints a JSON line for each figure.

    python benchmarks/gpu/jobs.py JOB SHAPE FOLDER [WORKLOAD ...]

SHAPE is from `tests/support/shapes.py`, and its checkpoint is written to FOLDER if it is not there.
An engine's job answers some prompts first, and times nothing unless its log-probabilities agree
with those of every engine in `--others`. With `--profile`, it also prints the kernels that took a
workload's time.
"""

import argparse
import contextlib
import functools
import importlib
import json
import logging
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import agreement
from workloads import ENGINE_OPTIONS, NAMES, workloads_of

from support.shapes import shape_named, write_head, write_model

# What keeps a start in Triton's interpreter short.
REHEARSAL_OPTIONS = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "max_model_len": 256,
    "num_blocks": 64,
}
# Two prompts for a real model, with a prefix that is long enough to be read once for both.
_FACTS = (
    "The island ferry leaves the north harbour every morning at six. The crossing takes forty "
    "minutes in calm weather, and longer in winter. A ticket costs twelve pounds, and bicycles "
    "travel free. The captain is called Margaret Olsen, and she has worked on the ferry for "
    "twenty years. Dogs are welcome on the lower deck, where there is also a small cafe.\n"
)
_QUESTIONS = ("The captain is called", "A ticket costs")
_NEAR_TIE = 0.2  # between log-probabilities, in bfloat16


def tell(name, value):
    print(json.dumps({"figure": name, "value": value}), flush=True)


def tell_check(check):
    tell(check["name"], f"{'ok' if check['passed'] else 'FAILED'}: {check['detail']}")


def measure_card(arguments):
    import torch

    side, device = (256, "cpu") if arguments.rehearse else (8192, "cuda")
    dtype = torch.float32 if arguments.rehearse else torch.bfloat16
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source = matrix.repeat(16, 1)

    def seconds(work):
        times = []
        for _ in range(7):
            began = time.perf_counter()
            [work() for _ in range(4)][-1][0, 0].item()
            times.append((time.perf_counter() - began) / 4)
        return min(times)

    tell("name", "a CPU" if arguments.rehearse else torch.cuda.get_device_name())
    tell("bytes_per_s", 2 * source.nbytes / seconds(source.clone))
    tell("flops", 2 * side**3 / seconds(lambda: matrix @ matrix))


def run_doctor(arguments):
    """Runs `warmfleet doctor`, and tells each start-up check's verdict as soon as there is one."""
    from warmfleet.cli.main import app

    class Teller(logging.Handler):
        def emit(self, record):
            if check := getattr(record, "check", None):
                tell_check(check)

    logger = logging.getLogger("warmfleet.workers.runner.startup")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(Teller())
    app(["doctor", arguments.folder, *as_flags(options_of(arguments))], standalone_mode=False)


def options_of(arguments):
    options = (REHEARSAL_OPTIONS if arguments.rehearse else {}) | json.loads(arguments.options)
    return options | arguments.head_options


def as_flags(options):
    names = {f"--{key.replace('_', '-')}": value for key, value in options.items()}
    names |= {name: json.dumps(value) for name, value in names.items() if isinstance(value, dict)}
    return [name if value is True else f"{name}={value}" for name, value in names.items()]


@contextlib.contextmanager
def serving(folder, options, is_rehearsal):
    """Yields a client of `warmfleet serve`, having made sure that it runs the GPU's kernels."""
    from support.served import Served
    from warmfleet import Client

    flags = as_flags(options | ({"hang_timeout": 600} if is_rehearsal else {}))
    program = sys.executable, "-m", "warmfleet"
    with (
        Served("serve", folder, *flags, program=program, timeout_s=3600) as served,
        Client(served.address) as client,
    ):
        (description,) = (line for line in served.log.splitlines() if " is ready after " in line)
        tell("serve", description)
        checks = [record["check"] for record in served.records() if "check" in record]
        for check in checks:
            tell_check(check)
        assert "Triton" in description and all(check["passed"] for check in checks)
        yield client


@contextlib.contextmanager
def open_engine(arguments):
    """Yields something with vLLM's `generate`, and its `SamplingParams`."""
    if arguments.job == "vllm":
        library, options = importlib.import_module("vllm"), json.loads(arguments.options)
    else:
        # Random weights fall into loops, which would flatter drafts.
        library, options = importlib.import_module("warmfleet"), {"speculation": "off"}
        options |= options_of(arguments)
    options = ENGINE_OPTIONS | options
    if arguments.job == "served":
        options["max_queued_requests"] = 4096
        with serving(arguments.folder, options, arguments.rehearse) as client:
            yield client, library.SamplingParams
    else:
        yield library.LLM(arguments.folder, **options), library.SamplingParams


def tell_answers(arguments, answers):
    """Ends the job if they disagree with another engine's."""
    tell("answers", answers)
    others = json.loads(Path(arguments.others).read_text()) if arguments.others else {}
    verdicts = {name: agreement.compare(answers, theirs) for name, theirs in others.items()}
    for name, (agrees, detail) in verdicts.items():
        tell(f"against {name}", f"{'ok' if agrees else 'FAILED'}: {detail}")
    if not all(agrees for agrees, _ in verdicts.values()):
        sys.exit("The engines do not compute the same model, so nothing is timed.")


def check_exact(engine, prompts, answers):
    """Ends the job unless each prompt, alone and now cached, gets the bits that it got together."""
    alone = [agreement.answers_of(*engine, [prompt])[0] for prompt in prompts]
    num_equal = sum(ours == theirs for ours, theirs in zip(alone, answers, strict=True))
    detail = f"{num_equal} of {len(prompts)} answers are equal bit for bit"
    tell_check({"name": "alone and warm", "passed": alone == answers, "detail": detail})
    if alone != answers:
        sys.exit("The engine is not exact, so nothing is timed.")


def ask_transformers(arguments):
    prompts = agreement.probe_prompts(shape_named(arguments.shape).vocab_size, arguments.rehearse)
    tell_answers(arguments, agreement.answers_of_transformers(arguments.folder, prompts))


def seconds_for(engine, params_type, workload, prompts):
    lengths = workload.output_lens
    params = [params_type(max_tokens=n, ignore_eos=True, **workload.sampling) for n in lengths]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    began = time.perf_counter()
    results = engine.generate(inputs, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert [len(result.outputs[0].token_ids) for result in results] == lengths
    return seconds


def kernel_seconds(work):
    from torch import profiler

    with profiler.profile(activities=profiler.supported_activities()) as profile:
        work()
    events = [each for each in profile.key_averages() if each.device_type.name == "CUDA"]
    events.sort(key=lambda event: -event.self_device_time_total)
    return {event.key[:60]: round(event.self_device_time_total / 1e6, 3) for event in events[:12]}


def time_engine(arguments):
    began, vocab_size = time.perf_counter(), shape_named(arguments.shape).vocab_size
    with open_engine(arguments) as engine:
        tell("start", time.perf_counter() - began)
        prompts = agreement.probe_prompts(vocab_size, arguments.rehearse)
        answers = agreement.answers_of(*engine, prompts)
        tell_answers(arguments, answers)
        if options_of(arguments).get("exact"):
            check_exact(engine, prompts, answers)
        small = workloads_of(is_rehearsal=True)["sampled"]
        seconds_for(*engine, small, small.prompts(vocab_size, "warm-up"))
        workloads = workloads_of(arguments.rehearse)
        for turn in range(arguments.rounds):  # A job that is cut short has then timed each once.
            for name in arguments.workloads or NAMES:
                prompts = workloads[name].prompts(vocab_size, f"{name} {turn}")
                tell(name, seconds_for(*engine, workloads[name], prompts))
                if name == "fan-out":
                    tell("fan-out, warm", seconds_for(*engine, workloads[name], prompts))
        for name in (arguments.workloads or NAMES) if arguments.profile else ():
            prompts = workloads[name].prompts(vocab_size, name)
            work = functools.partial(seconds_for, *engine, workloads[name], prompts)
            tell(f"{name}, kernels", kernel_seconds(work))


def serve_real_model(arguments):
    """Two requests on one prefix, through `warmfleet serve`, must get transformers' tokens."""
    import transformers

    from warmfleet import SamplingParams

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.folder)
    prompts = tokenizer([_FACTS + question for question in _QUESTIONS]).input_ids
    num_tokens = 4 if arguments.rehearse else 24
    options = options_of(arguments) | {"log_level": "debug"}  # which has each check's verdict
    with serving(arguments.folder, options, arguments.rehearse) as client:
        params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = client.generate(inputs, params, use_tqdm=False)
    references = agreement.answers_of_transformers(arguments.folder, prompts, num_tokens)
    for question, result, reference in zip(_QUESTIONS, results, references, strict=True):
        tokens = list(result.outputs[0].token_ids)
        expected = [position["token"] for position in reference]
        num_same = next((n for n in range(num_tokens) if tokens[n] != expected[n]), num_tokens)
        summary = f"{num_same} of {num_tokens} tokens as transformers"
        tell(question, f"{result.outputs[0].text!r}: {summary}, {result.num_cached_tokens} reused")
        if num_same < num_tokens:
            best = dict(reference[num_same]["best"])
            gap = best[expected[num_same]] - best.get(tokens[num_same], float("-inf"))
            assert num_same > 0 and gap < _NEAR_TIE, f"token {num_same} is {gap} below the best"
    assert max(result.num_cached_tokens for result in results) >= 64


JOBS = {
    "card": measure_card,
    "doctor": run_doctor,
    "transformers": ask_transformers,
    "warmfleet": time_engine,
    "served": time_engine,
    "vllm": time_engine,
    "real": serve_real_model,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("shape")
    parser.add_argument("folder")
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--options", default="{}", help="the engine's, as JSON")
    parser.add_argument("--others", help="a JSON file of other engines' answers, by their names")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--head", action="store_true", help="draft with a random EAGLE-3 head")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with little work")
    arguments = parser.parse_args()
    if arguments.job != "vllm" and not arguments.rehearse:
        from warmfleet.workers.gpu.driver import count_gpus

        count_gpus("cuda")  # It says what is missing, where a worker would go on without a GPU.
    if arguments.job not in ("card", "real"):
        write_model(shape_named(arguments.shape), arguments.folder)
    arguments.head_options = {}
    if arguments.head:
        head_folder = f"{Path(arguments.folder)}-head"
        arguments.head_options = write_head(shape_named(arguments.shape), head_folder)
    JOBS[arguments.job](arguments)


if __name__ == "__main__":
    main()
