"""Runs clients that we did not write, unchanged, against `warmfleet serve`.

Install each in an environment of its own, and give the path of its command:

    pip install 'lm-eval[api,hf]'    --lm-eval ENV/bin/lm_eval
    pip install guidellm             --guidellm ENV/bin/guidellm

They get the model as a folder and run offline, so they talk to nothing but the fleet.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


def run(folder, *command):
    environment = os.environ | dict.fromkeys(OFFLINE, "1") | {"HF_DATASETS_CACHE": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def write_task(folder):
    rows = ({"question": question, "choices": choices} for question, choices in QUESTIONS)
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
    (folder / "quiz.yaml").write_text(json.dumps(task))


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


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--lm-eval", type=os.path.abspath)
    parser.add_argument("--guidellm", type=os.path.abspath)
    arguments = parser.parse_args()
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
