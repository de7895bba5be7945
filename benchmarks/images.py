"""How soon a second turn about an image gets its first token, against the first turn.

The command, Ray, HTTP and the model are real. Each conversation has a screenshot of its own, which
its second turn sends again, as an agent does. The target is 10 times as soon.
"""

import argparse
import random
import statistics
import time

import openai
import reporting
from fleets import Served
from PIL import Image, ImageDraw

from support.pictures import said

WORDS = ["cache", "block", "worker", "prefix", "token", "gateway", "fleet", "image", "turn", "pool"]


def screenshot(seed, width, height):
    """Draws a page of text."""
    rng = random.Random(seed)
    image = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(image)
    for top in range(0, height, 24):
        pen.text((8, top), " ".join(rng.choices(WORDS, k=width // 60)), "black", font_size=18)
    return image


def ask(client, messages):
    """Returns the seconds to the first token, the answer, and the usage."""
    began_s = time.perf_counter()
    first_s = None
    answer = ""
    for chunk in client.chat.completions.create(
        model="reader",
        messages=messages,
        max_tokens=16,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first_s = first_s or time.perf_counter() - began_s
            answer += chunk.choices[0].delta.content
    return first_s, answer, chunk.usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--conversations", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("W", "H"))
    options = parser.parse_args()

    reporting.heading(f"A second turn about an image of {options.size[0]} by {options.size[1]}")
    flags = ["--dtype", options.dtype, "--workers", options.workers, "--num-blocks", 1024]
    with Served("serve", options.model, "--served-model-name", "reader", *flags) as served:
        client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="any", max_retries=0)
        ask(client, [{"role": "user", "content": "Hello."}])  # The client's first call is slow.
        table = reporting.Table(
            "first turn, s", "second turn, s", "times as soon", "its tokens", "of them cached"
        )
        ratios = []
        for seed in range(options.conversations):
            messages = [said("user", screenshot(seed, *options.size), "What is on this screen?")]
            first_s, answer, _ = ask(client, messages)
            messages.append({"role": "assistant", "content": answer})
            messages.append({"role": "user", "content": "Which word comes first?"})
            second_s, _, usage = ask(client, messages)
            ratios.append(first_s / second_s)
            num_cached = usage.prompt_tokens_details.cached_tokens
            table.row(first_s, second_s, round(ratios[-1]), usage.prompt_tokens, num_cached)
    print()
    reporting.figure(f"the median is {statistics.median(ratios):.0f} times as soon (target: 10)")


if __name__ == "__main__":
    main()
