"""Labels reviews in this process, with no server. The instructions are computed once.

Run: python examples/offline.py
"""

from warmfleet import LLM, SamplingParams, StructuredOutputsParams

instructions = """Label each review as positive or negative.

Review: Broke after two days.
Label: negative

Review: Best kettle I have owned.
Label: positive

"""
reviews = ["Wonderful, I love it.", "Terrible, a waste of money.", "Works perfectly every time."]
one_label = StructuredOutputsParams(choice=[" positive", " negative"])

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    results = llm.generate(
        [f"{instructions}Review: {review}\nLabel:" for review in reviews],
        SamplingParams(temperature=0, structured_outputs=one_label),
    )

for review, result in zip(reviews, results, strict=True):
    reuse = f"[reused {result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens]"
    print(f"{review} ->{result.outputs[0].text} {reuse}")
