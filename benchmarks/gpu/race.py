"""warmfleet beside vLLM on one GPU. Run again, it goes on from the figures that it has.

vLLM runs with and without its shared-prefix attention, and the faster counts for each workload.
"""

import json
import sys

from results import Results, new_parser
from workloads import NAMES

ROUNDS = 2
VLLM_SETTINGS = {"vLLM": {}, "vLLM, cascade": {"disable_cascade_attn": False}}


def main():
    parser = new_parser(__doc__, seconds=3600, shapes=["llama-8b", "qwen3-0.6b", "qwen3-30b-a3b"])
    parser.add_argument("--vllm", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--vllm-path", help="its PYTHONPATH")
    parser.add_argument(
        "--vllm-options", default="{}", type=json.loads, help="more of them, as JSON"
    )
    arguments = parser.parse_args()
    results = Results(arguments, "race.jsonl")
    environment = {"PYTHONPATH": arguments.vllm_path} if arguments.vllm_path else None

    def left_for(shape, contender):
        return [name for name in NAMES if len(results.figures[shape, contender, name]) < ROUNDS]

    for shape in arguments.shapes:
        if left := left_for(shape, "warmfleet"):
            results.prepare(shape)
            results.job("warmfleet", "warmfleet", shape, *left, f"--rounds={ROUNDS}")
        for contender, options in VLLM_SETTINGS.items():
            if left := left_for(shape, contender):
                results.prepare(shape)
                flags = (
                    f"--rounds={ROUNDS}",
                    f"--options={json.dumps(options | arguments.vllm_options)}",
                )
                results.job(
                    contender,
                    "vllm",
                    shape,
                    *left,
                    *flags,
                    python=arguments.vllm,
                    environment=environment,
                )
    tables = [results.table(shape, "vLLM", VLLM_SETTINGS) for shape in arguments.shapes]
    results.finish("race.md", tables)


if __name__ == "__main__":
    main()
