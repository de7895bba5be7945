"""All that a GPU has to show, most valuable first and with no network: `make gpu-check`.

It writes report.md, results.jsonl and log.txt to `--out` as it goes. Run again, it takes up the
stages that have no verdict yet, such as those whose part of the bundle has arrived since, and then
those that failed. It needs nothing but Python itself, so that it can say what else is missing.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))

from bundle.parts import FIRST_PART, REAL_MODEL, Bundle  # noqa: E402
from report import report_of  # noqa: E402
from stages import FAILED, Launch, Record, Stage, run_stages, write_whole  # noqa: E402

from support.shapes import SHAPES  # noqa: E402

SERVED_WORKLOADS = ("one-stream", "sampled", "fan-out", "agents")
# These sample, so n-grams draft nothing, and what shows is the cost of a head that guesses badly.
HEAD_WORKLOADS = ("sampled", "classify")
VLLM_SETTINGS = {"vLLM": {}, "vLLM, cascade": {"disable_cascade_attn": False}}
_PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_WHOLE_WORKERS = "tests/workers/gpu/test_on_gpu.py"  # They measure the GPU's free memory.
_REHEARSAL_SLOWDOWN = 10
_EXACT = '--options={"exact": true}'


class Plan:
    """Makes the stages, for the options given and the packages that this machine has."""

    def __init__(self, arguments, bundle, record):
        self._arguments, self._bundle, self._record = arguments, bundle, record

    def every_stage(self):
        arguments = self._arguments
        main, *others = arguments.shapes
        dense, experts = "llama-8b+short", "qwen3-30b-a3b+short"
        if arguments.rehearse:
            dense, experts = "rehearsal", "rehearsal-experts"
        yield self.script("packages", 20, HERE / "bundle" / "machine.py")
        yield self.doctor(dense, 180)
        yield from self.race(main, ["vLLM"])
        yield self.real_model()
        yield self.exact_doctor(dense)
        yield self.engine("warmfleet, exact", "warmfleet", main, _EXACT)
        if main != dense:
            yield self.doctor(main, 240)
        for shape in (experts, f"{dense}+fp8", f"{dense}+block-fp8", f"{dense}+int4"):
            yield self.doctor(shape, 180)
        for shape in (experts, f"{dense}+int4"):
            yield self.exact_doctor(shape)
        for shape in others:
            yield from self.race(shape, ["vLLM"])
            yield self.engine("warmfleet, exact", "warmfleet", shape, _EXACT)
        yield self.tests()
        yield self.sanitizer(f"{dense}+int4")
        yield self.engine("warmfleet, random head", "warmfleet", main, "--head", *HEAD_WORKLOADS)
        yield self.engine("warmfleet, flash-attn", "warmfleet", main, needs=["flash-attn"])
        yield self.engine("served", "served", main, *SERVED_WORKLOADS, needs=["serve"])
        yield self.vllm("vLLM, cascade", main)
        yield self.engine("profile", "warmfleet", main, "--rounds=0", "--profile")
        yield self.doctor(f"{experts}+fp8", 180)
        sizes = ["--tokens=64", "--rounds=1"] if arguments.rehearse else ["--rounds=3"]
        yield self.script("transfers", 90, "benchmarks/transfers.py", *sizes, needs=["serve"])
        yield self.script("tests of whole workers", 240, *_PYTEST, _WHOLE_WORKERS)

    def race(self, shape, vllm_settings):
        """Every engine's answers are on record, and agree, before the next one is timed."""
        yield self._job("card", 40, "card", shape, is_ours=False)
        yield self.engine("transformers", "transformers", shape, is_ours=False)
        yield self.engine("warmfleet", "warmfleet", shape, "--rounds=0", title="answers")
        for contender in vllm_settings:
            yield self.vllm(contender, shape)
        yield self.engine("warmfleet", "warmfleet", shape)

    def doctor(self, shape, deadline_s):
        return self._job(f"doctor, {shape}", deadline_s, "doctor", shape)

    def exact_doctor(self, shape):
        return self._job(f"proof of --exact, {shape}", 180, "doctor", shape, _EXACT)

    def engine(self, contender, job, shape, *flags, title="", **keywords):
        def others():
            path = self._arguments.work / "answers.json"
            write_whole(path, json.dumps(self._record.answers(shape, but=contender)))
            return [f"--others={path}"]

        rounds = f"--rounds={self._arguments.rounds}"
        workloads = [each for each in flags if not each.startswith("--")]
        options = [each for each in flags if each.startswith("--")]
        name = f"{title or contender}, {shape}"
        keywords |= {"contender": contender, "late_flags": others}
        return self._job(name, 300, job, shape, *workloads, rounds, *options, **keywords)

    def vllm(self, contender, shape):
        """With `--vllm`, another environment's. Else the bundle's, or this environment's own."""
        arguments = self._arguments
        options = f"--options={json.dumps(VLLM_SETTINGS[contender] | arguments.vllm_options)}"
        where = {"python": arguments.vllm} if arguments.vllm else {"needs": ["vllm"]}
        if arguments.rehearse and not arguments.vllm:
            where["obstacle"] = "A rehearsal needs a CPU build of vLLM, named with --vllm."
        return self.engine(contender, "vllm", shape, options, is_ours=False, **where)

    def real_model(self):
        folder = self._bundle.folder("weights")
        return self._job(
            "serve, SmolLM2",
            180,
            "real",
            "smollm2",
            folder=folder,
            needs=["serve", "weights"],
            environment={"HF_HUB_OFFLINE": "0"} if folder == REAL_MODEL else None,
        )

    def tests(self):
        workers = f"--numprocesses={min(12, os.cpu_count())}"  # Most of their time is compiling.
        folders = "tests/workers/gpu", "tests/models/arithmetic"
        left_out = f"--ignore={_WHOLE_WORKERS}", "--ignore=tests/workers/gpu/test_compiling.py"
        return self.script("tests", 300, *_PYTEST, workers, "--dist=load", *folders, *left_out)

    def sanitizer(self, shape):
        """A worker's start launches every kernel, a head's too, here with each address checked."""
        path = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
        program = shutil.which("compute-sanitizer", path=path)
        options = {"enforce_eager": True, "max_num_batched_tokens": 256, "num_blocks": 700}
        return self._job(
            "compute-sanitizer",
            240,
            "doctor",
            shape,
            f"--options={json.dumps(options)}",
            "--head",
            prefix=[
                program,
                "--tool=memcheck",
                "--error-exitcode=1",
                "--report-api-errors=no",
                "--target-processes=application-only",
            ],
            # torch's allocator would hand out parts of one allocation, and so hide overruns.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            obstacle="" if program else "compute-sanitizer is not installed.",
        )

    def _job(self, name, deadline_s, job, shape, *flags, folder=None, **keywords):
        folder = folder or self._arguments.models / shape
        command = [HERE / "jobs.py", job, shape, folder, *flags]
        if self._arguments.rehearse:
            command.append("--rehearse")
        return self.script(name, deadline_s, *command, shape=shape, **keywords)

    def script(
        self,
        name,
        deadline_s,
        *command,
        needs=(),
        python=None,
        prefix=(),
        environment=None,
        late_flags=list,
        obstacle="",
        **labels,
    ):
        """A stage that runs Python. It `needs` parts of the bundle, or else what they hold."""

        def prepare():
            variables = dict(environment or {})
            if python is None:
                variables |= self._bundle.environment(needs, self._source_paths(command, needs))
            return Launch([*prefix, python or sys.executable, *command, *late_flags()], variables)

        if self._arguments.rehearse:
            deadline_s *= _REHEARSAL_SLOWDOWN
        obstacle = obstacle or self._bundle.obstacle(needs)
        return Stage(name, deadline_s * self._arguments.patience, prepare, obstacle, **labels)

    def _source_paths(self, command, needs):
        if "vllm" in needs:
            return []
        # The tests choose between a GPU and the interpreter by themselves.
        pretends = self._arguments.rehearse and "pytest" not in command
        return [ROOT, *[HERE / "interpreter"] * pretends]


def new_parser(description, seconds, shapes):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    work = Path(tempfile.gettempdir()) / "warmfleet-gpu"
    add("--out", type=Path, default=ROOT / "gpu-results", help="a folder for the results")
    add("--seconds", type=float, help=f"after which it stops (default: {seconds})")
    add("--shapes", nargs="+", choices=SHAPES, help=f"to race on (default: {' '.join(shapes)})")
    add("--stages", nargs="+", default=[], help="only those whose names have one of these texts")
    add("--rounds", type=int, default=2, help="of each workload; the best counts")
    add("--patience", type=float, default=1.0, help="a factor on every stage's deadline")
    add("--work", type=Path, default=work, help="a folder for the record and the bundle's contents")
    add("--models", type=Path, help="a folder for 40 GB of weights (default: in --work)")
    add("--bundle", type=Path, default=ROOT / "gpu-bundle" / FIRST_PART, help="its first part")
    add("--vllm", help="a Python that has vLLM, in place of the bundle's")
    add("--vllm-options", default="{}", type=json.loads, help="more of them, as JSON")
    add("--rehearse", action="store_true", help="on a CPU, with small models, in the interpreter")
    parser.set_defaults(default_seconds=seconds, default_shapes=shapes)
    return parser


def source_digest():
    digest = hashlib.sha256()
    for top in ("warmfleet", "cache", "controller", "workers", "benchmarks", "tests"):
        for path in sorted((ROOT / top).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def run(parser, stages_of):
    """Runs the stages that have not passed yet, and exits with 1 if any stage has failed."""
    arguments = parser.parse_args()
    is_rehearsal = arguments.rehearse
    arguments.shapes = arguments.shapes or (
        ["rehearsal"] if is_rehearsal else arguments.default_shapes
    )
    seconds = arguments.seconds or (float("inf") if is_rehearsal else arguments.default_seconds)
    out, work = arguments.out.absolute(), arguments.work.absolute()
    arguments.work, arguments.models = work, (arguments.models or work / "models").absolute()
    for folder in (out, work):
        folder.mkdir(parents=True, exist_ok=True)

    def publish(record):
        write_whole(out / "report.md", report_of(record, is_rehearsal))
        write_whole(out / "results.jsonl", record.as_lines())

    record_file = work / ("rehearsal.jsonl" if is_rehearsal else "record.jsonl")
    record = Record(record_file, source_digest(), publish)
    plan = Plan(arguments, Bundle(arguments.bundle, work), record)
    stages = {stage.name: stage for stage in stages_of(plan, arguments)}.values()
    if arguments.stages:
        stages = [each for each in stages if any(text in each.name for text in arguments.stages)]
        if not stages:
            parser.error(f"No stage's name has any of {arguments.stages}.")
    else:
        stages = record.still_to_run(stages)
    with (out / "log.txt").open("a") as log:
        run_stages(stages, record, seconds, log, ROOT)
    publish(record)
    print(report_of(record, is_rehearsal).partition("\n````")[0].rpartition("\n## ")[0])
    print(f"The whole report is {out / 'report.md'}")
    sys.exit(any(result.verdict == FAILED for result in record.results.values()))


if __name__ == "__main__":
    parser = new_parser(__doc__, seconds=570, shapes=["llama-8b", "qwen3-0.6b"])
    run(parser, lambda plan, _: plan.every_stage())
