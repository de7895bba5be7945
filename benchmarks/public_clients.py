"""Runs clients that we did not write, unchanged, against `warmfleet serve`.

Install each in an environment of its own, and give the path of its command:

    pip install 'lm-eval[api,hf]'    --lm-eval ENV/bin/lm_eval
    pip install guidellm             --guidellm ENV/bin/guidellm

They get the model as a folder and run offline, so they talk to nothing but the fleet.

With `--five-shot` it only times a five-shot multiple-choice task, for which `lm-eval[api]` and
`transformers` are enough. The server may then be any `--url` that serves the same model.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import reporting
from fleets import Served

from support.checkpoints import real_model

TOLERANCE = 1e-3
OFFLINE = ["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"]
QUESTIONS = [  # The first choice is the right one.
    ("What is the capital of France?", ["Paris", "Rome", "São Paulo", "北京"]),
    ("Which planet is closest to the sun?", ["Mercury", "Neptune", "the Moon", "Pluto"]),
    ("What do bees make?", ["Honey", "Milk and cheese", "Glass", "🍕"]),
    ("How many legs does a spider have?", ["8", "6", "100", "None at all"]),
    ("What is frozen water called?", ["Ice", "Steam", "Sand", "A kind of soft metal"]),
    ("Who wrote Hamlet?", ["William Shakespeare", "Jane Austen", "Homer", "Molière"]),
    ("Which gas do plants take in?", ["Carbon dioxide", "Helium", "Neon", "Chlorine"]),
    ("What is the largest ocean?", ["The Pacific", "The Arctic", "The Baltic", "Lake Erie"]),
    ("What does print(1 + 1) show?", ["2", "11", "SyntaxError", "1 + 1"]),
    ("Which season follows winter?", ["Spring", "Autumn", "Summer", "Monday"]),
    ("What is the opposite of hot?", ["Cold", "Warm", "Loud", "Très chaud"]),
    ("Which animal barks?", ["A dog", "A cat", "A goldfish", "An owl"]),
]


def offline(folder):
    return os.environ | dict.fromkeys(OFFLINE, "1") | {"HF_DATASETS_CACHE": str(folder)}


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, env=offline(folder), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def write_task(folder, questions=QUESTIONS, **settings):
    rows = ({"question": question, "choices": choices} for question, choices in questions)
    (folder / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": "Answer each question of this general knowledge quiz in a few words.\n\n",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task | settings))


def score(lm_eval, folder, backend, settings):
    """Each choice's log-likelihood, and whether it is the greedy continuation."""
    task = ["--tasks", "quiz", "--include_path", folder, "--batch_size", "4", "--device", "cpu"]
    results = Path(tempfile.mkdtemp(dir=folder))
    output = ["--output_path", results, "--log_samples"]
    run(folder, lm_eval, "--model", backend, "--model_args", settings, *task, *output)
    [path] = results.rglob("samples_quiz*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    return [(float(value), greedy) for s in samples for value, greedy in s["filtered_resps"]]


def check_lm_eval(lm_eval, folder, model, url, tokenizer, theirs):
    """Compares the scores with one of lm-eval's tokenizer back ends to those of its hf back end."""
    settings = f"model={model},base_url={url}/v1/completions,num_concurrent=2"
    ours = score(lm_eval, folder, "local-completions", f"{settings},tokenizer_backend={tokenizer}")
    pairs = list(zip(ours, theirs, strict=True))
    gap = max(abs(our[0] - their[0]) for our, their in pairs)
    agreed = sum(our[1] == their[1] for our, their in pairs)
    reporting.figure(
        f"lm-eval, {tokenizer} tokenizer: {len(pairs)} log-likelihoods, "
        f"at most {gap:.1e} from its hf back end's; {agreed} agree on being greedy."
    )
    return gap <= TOLERANCE and agreed == len(pairs)


def word_problems(count):
    """Questions of about 80 tokens with their options, in MMLU's form. The answer is a letter."""
    rng = random.Random()  # Other numbers in each run, so that a server's cache starts cold.
    for _ in range(count):
        crates, each, sold = rng.randint(11, 99), rng.randint(11, 99), rng.randint(11, 99)
        options = [crates * each - sold, crates * each + sold, crates * each, crates + each - sold]
        lines = (f"{letter}. {value} jars" for letter, value in zip("ABCD", options, strict=True))
        question = (
            f"{crates} crates arrive at a shop, and each of them holds {each} jars of honey. By "
            f"the end of the week the shop has sold {sold} jars. How many does it have left?"
        )
        yield "\n".join([question, *lines]), list("ABCD")


def time_five_shot(lm_eval, folder, model, url, num_questions):
    """Times lm-eval's requests. As in MMLU, the same five examples come before every question."""
    examples = [{"question": text, "choices": choices} for text, choices in word_problems(5)]
    fewshot = {"sampler": "first_n", "samples": examples}
    write_task(folder, word_problems(num_questions), num_fewshot=5, fewshot_config=fewshot)
    name = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"]
    settings = f"model={name},tokenizer={model},base_url={url}/v1/completions,num_concurrent=2"
    settings += ",tokenizer_backend=huggingface"
    command = [lm_eval, "--model", "local-completions", "--model_args", settings]
    command += ["--tasks", "quiz", "--include_path", folder, "--batch_size", "4"]
    began_s = time.perf_counter()
    requests_began_s = requests_ended_s = None
    output = []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=offline(folder), **pipes) as process:
        # Its progress bar ends no line, so reading by lines would miss the first request's time.
        while data := process.stdout.read1():
            output.append(data)
            if b"Requesting API" in data:
                requests_ended_s = time.perf_counter()
                requests_began_s = requests_began_s or requests_ended_s
    if process.returncode or requests_began_s is None:
        sys.exit(b"".join(output).decode(errors="replace"))
    reporting.figure(
        f"lm-eval, five-shot, {num_questions} questions of 4 choices: its requests take "
        f"{requests_ended_s - requests_began_s:.1f} s, and all of it "
        f"{time.perf_counter() - began_s:.1f} s."
    )


def check_guidellm(guidellm, folder, route, url, count=16, output_tokens=16):
    report = folder / "guidellm.json"
    options = {
        "--backend": f"kind=openai_http,target={url},request_format={route}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": f"kind=max_requests,count={count}",
        "--data": f"kind=synthetic_text,prompt_tokens=64,output_tokens={output_tokens}",
        "--output": f"kind=json,path={report}",
    }
    run(folder, guidellm, "run", *(part for option in options.items() for part in option))
    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    whole = sum(
        request["output_tokens"] == output_tokens and bool(request["time_to_first_token_ms"])
        for request in requests["successful"]
    )
    reporting.figure(
        f"guidellm, {route}: {whole} of {count} whole, {len(requests['errored'])} errors."
    )
    return whole == count


def five_shot(arguments):
    model, url, source = real_model(), arguments.url, arguments.source
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if url is None:
            where = {"cwd": source, "env": os.environ | {"PYTHONPATH": source}} if source else {}
            url = stack.enter_context(Served("serve", model, "--num-blocks", 512, **where)).url
        time_five_shot(arguments.lm_eval, folder, model, url, arguments.five_shot)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--lm-eval", type=os.path.abspath)
    parser.add_argument("--guidellm", type=os.path.abspath)
    parser.add_argument("--five-shot", type=int, metavar="QUESTIONS", help="time so many")
    parser.add_argument("--url", help="with --five-shot: of a server that is running")
    parser.add_argument("--source", help="with --five-shot: a checkout of another release")
    arguments = parser.parse_args()
    if arguments.five_shot:
        if not arguments.lm_eval:
            parser.error("--five-shot needs --lm-eval")
        return five_shot(arguments)
    if not (arguments.lm_eval or arguments.guidellm):
        parser.error("give --lm-eval, --guidellm or both")
    model, passed = real_model(), []
    engine = ["--dtype", "float32", "--num-blocks", 512]
    with tempfile.TemporaryDirectory() as name, Served("serve", model, *engine) as fleet:
        folder = Path(name)
        if lm_eval := arguments.lm_eval:
            write_task(folder)
            theirs = score(lm_eval, folder, "hf", f"pretrained={model},dtype=float32")
            for tokenizer in ["huggingface", "remote"]:
                passed.append(check_lm_eval(lm_eval, folder, model, fleet.url, tokenizer, theirs))
        if arguments.guidellm:
            for route in ["/v1/completions", "/v1/chat/completions"]:
                passed.append(check_guidellm(arguments.guidellm, folder, route, fleet.url))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
