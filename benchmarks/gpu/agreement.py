"""Whether two engines compute the same model: their log-probabilities, compared by token id.

An answer is a list of positions, and a position is the engine's 20 best tokens with their
log-probabilities. With random weights the best two are often a rounding apart, so two answers are
compared only as far as they have the same context.
"""

import math
import random

NUM_TOP, NUM_TOKENS = 20, 8
# Rounding to bfloat16 moves a log-probability of an 8B model by about 0.07. Unrelated engines have
# no tokens in common.
MIN_COMMON_SHARE = 0.6
MAX_DIFFERENCE = 0.3


def probe_prompts(vocab_size, is_rehearsal):
    """Prompts that share a prefix, so that they are read together, and one that takes two steps."""
    rng, token_ids = random.Random(0), range(300, min(100_000, vocab_size))
    count, shared, longest = (2, 64, 80) if is_rehearsal else (12, 1024, 9000)
    prefix = rng.choices(token_ids, k=shared)
    sharing = [prefix + rng.choices(token_ids, k=3 + 7 * index) for index in range(count)]
    return [*sharing, rng.choices(token_ids, k=longest)]


def answers_of(engine, params_type, prompts):
    """Returns the greedy answers of anything with vLLM's `generate`."""
    params = params_type(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=NUM_TOP)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = [result.outputs[0] for result in engine.generate(inputs, params, use_tqdm=False)]
    return [
        [
            {"token": token, "best": [[id_, each.logprob] for id_, each in position.items()]}
            for token, position in zip(output.token_ids, output.logprobs, strict=True)
        ]
        for output in outputs
    ]


def answers_of_transformers(folder, prompts, num_tokens=NUM_TOKENS):
    """Returns the same from transformers, in float32 if that fits the GPU."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if torch.cuda.is_available():
        has_room = 4 * model.num_parameters() < torch.cuda.mem_get_info()[0] / 2
        model = model.to("cuda").to(torch.float32 if has_room else torch.bfloat16)
    else:
        model = model.float()
    answers = []
    for prompt in prompts:
        answer, tokens, cache = [], torch.tensor(prompt, device=model.device), None
        for _ in range(num_tokens):
            with torch.inference_mode():
                out = model(tokens[None], past_key_values=cache, use_cache=True, logits_to_keep=1)
            logprobs, ids = out.logits[0, -1].float().log_softmax(0).topk(NUM_TOP)
            tokens, cache = ids[:1], out.past_key_values
            best = list(map(list, zip(ids.tolist(), logprobs.tolist(), strict=True)))
            answer.append({"token": best[0][0], "best": best})
        answers.append(answer)
    return answers


def compare(ours, theirs):
    """Returns whether two engines' answers agree, and a sentence that says how well."""
    shares, differences, num_positions = [], [], 0
    for our_answer, their_answer in zip(ours, theirs, strict=True):
        found = []
        for our, their in zip(our_answer, their_answer, strict=True):
            found.append(_compare_position(dict(our["best"]), dict(their["best"])))
            if our["token"] != their["token"]:
                break
        num_positions += len(found)
        # The first token comes from the prefill and the others from decoding: each must be right.
        for part in filter(None, (found[:1], found[1:])):
            shares.append(sum(share for share, _ in part) / len(part))
            differences.append(sum(difference for _, difference in part) / len(part))
    agrees = min(shares) >= MIN_COMMON_SHARE and all(d <= MAX_DIFFERENCE for d in differences)
    return agrees, (
        f"at {num_positions} positions, at worst {min(shares):.0%} of the best tokens are the same "
        f"and their log-probabilities differ by {max(differences):.3f}"
    )


def _compare_position(ours, theirs):
    """Returns the share of tokens in common, and the root mean square of their differences."""
    squares = [(ours[token] - theirs[token]) ** 2 for token in ours.keys() & theirs.keys()]
    return len(squares) / NUM_TOP, math.sqrt(sum(squares) / len(squares)) if squares else math.inf
