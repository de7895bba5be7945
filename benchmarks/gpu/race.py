"""warmfleet beside vLLM on one GPU. Run again, it goes on from the figures that it has.

Their log-probabilities are compared first, with each other's and with transformers'. vLLM runs with
and without its shared-prefix attention, and the faster counts for each workload.
"""

from check import VLLM_SETTINGS, new_parser, run


def stages_of(plan, arguments):
    for shape in arguments.shapes:
        yield from plan.race(shape, VLLM_SETTINGS)


if __name__ == "__main__":
    run(new_parser(__doc__, 3600, ["llama-8b", "qwen3-0.6b", "qwen3-30b-a3b"]), stages_of)
