"""transformers in float32, as the judge of our tokens."""

import functools

TIE = 1e-3

_HISTORY = (
    "The printing press reached Venice in 1469, and within thirty years the city had more than "
    "four hundred printers. Cheap books changed who could learn to read, what they read, and how "
    "quickly an argument could travel from one end of Europe to the other. "
)

PROMPTS = [
    "Hi",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "1, 1, 2, 3, 5, 8, 13,",
    "Translate to German: The weather is nice today.\nGerman:",
    "Once upon a time, in a village at the foot of a mountain,",
    "SELECT name, COUNT(*) FROM orders WHERE",
    "请用中文介绍一下北京。",
    "I love pizza 🍕 and tacos 🌮 because",
    '{"name": "Ada", "languages": [',
    "Q: Why is the sky blue?\nA:",
    "El ingenioso hidalgo don Quijote de la",
    "# Shopping list\n\n- eggs\n- flour\n-",
    "Dear hiring manager,\n\nI am writing to",
    "If a train travels 60 miles in 1.5 hours, its speed is",
    "<|im_start|>user\nName three primes.<|im_end|>\n<|im_start|>assistant\n",
    _HISTORY + "In short,",
    _HISTORY + "Question: When did the press reach Venice? Answer:",
    _HISTORY * 2 + "A title for this text:",
    "   \n\n\tindented and    oddly spaced text",
]


@functools.cache
def _model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    if getattr(model.config, "attn_logit_softcapping", None):  # which its default leaves out
        model.set_attn_implementation("eager")
    if model.config.model_type == "gpt_oss":  # transformers 5.17 takes 7, whatever the config says.
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model


def reference_logits(folder, token_ids, last=0):
    """[tokens, vocabulary], or only the `last` rows."""
    import torch

    with torch.inference_mode():
        tokens = torch.tensor([list(map(int, token_ids))])
        return _model(str(folder))(tokens, logits_to_keep=last).logits[0].numpy()


@functools.cache
def _shortfalls(folder, prompt, output):
    logits = reference_logits(folder, prompt + output[:-1], last=len(output))
    return logits.max(axis=1) - logits[range(len(output)), output]


def assert_greedy(folder, prompt_token_ids, token_ids):
    """Each token is the reference's best after the tokens before it, or within TIE of it."""
    assert len(token_ids) > 0
    gaps = _shortfalls(str(folder), tuple(map(int, prompt_token_ids)), tuple(map(int, token_ids)))
    assert gaps.max() <= TIE, f"token {gaps.argmax()} is {gaps.max()} below the reference's best"
