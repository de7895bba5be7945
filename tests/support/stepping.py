"""Drives a runner with hand-made plans, with no scheduler."""

from dataclasses import replace

import numpy as np

from support.reference import reference_logits
from warmfleet.core.options import EngineOptions
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import NO_RULES, ScoringPlan, StatePlan
from warmfleet.workers.runner.probes import probe_step


def small_options(model, **changes):
    values = {"dtype": "float32", "num_blocks": 64, "max_num_batched_tokens": 512}
    return EngineOptions(model=str(model), **(values | changes))


def random_prompts(*lengths, shared=0, vocab_size=259):
    rng = np.random.default_rng(0)
    prefix = rng.integers(0, vocab_size, shared).tolist()
    return [prefix + rng.integers(0, vocab_size, length).tolist() for length in lengths]


def plan_of(info, sequences, starts, tables):
    """Runs each sequence from its start to its end."""
    runs = [tokens[start:] for tokens, start in zip(sequences, starts, strict=True)]
    plan = probe_step(info, list(map(len, runs)), list(map(len, sequences)), tables)
    return replace(plan, token_ids=np.concatenate(runs).astype(np.int32))


def tables_for(info, prompts, num_tokens, shared=0):
    """Scattered blocks. All prompts use the first one's blocks for their `shared` tokens."""
    size = info.spec.block_size
    width = -(-(max(map(len, prompts)) + num_tokens) // size)
    # Windows and states take the blocks that are left, as `probe_step` places them.
    num_blocks = info.num_blocks // (1 + info.spec.groups.tail_width)
    ids = np.random.default_rng(0).permutation(num_blocks)[: len(prompts) * width]
    tables = ids.reshape(len(prompts), width).astype(np.int32)
    tables[:, : shared // size] = tables[0, : shared // size]
    return tables


def generate(runner, prompts, num_tokens, shared=0, is_cached=False):
    """Greedy tokens and their log-probabilities, both [prompts, num_tokens].

    The first prompt computes the `shared` tokens, unless an earlier call has.
    """
    tables = tables_for(runner.info, prompts, num_tokens, shared)
    sequences = [list(prompt) for prompt in prompts]
    starts = [shared * is_cached] + [shared] * (len(prompts) - 1)
    results = []
    for _ in range(num_tokens):
        results.append(run_step(runner, plan_of(runner.info, sequences, starts, tables)))
        starts = list(map(len, sequences))
        for sequence, token in zip(sequences, results[-1].token_ids, strict=True):
            sequence.append(int(token))
    tokens = np.stack([result.token_ids for result in results], axis=1)
    return tokens, np.stack([result.logprobs.chosen for result in results], axis=1)


def score_in_chunks(runner, prompts, sizes):
    """Each prompt's log-probabilities, from steps that take these numbers of its tokens in turn.

    The prompts start at different places in `sizes`, so that a step mixes chunks and single tokens.
    """
    info, done, found = runner.info, [0] * len(prompts), [[] for _ in prompts]
    tables = tables_for(info, prompts, 0)
    for step in range(max(map(len, prompts))):
        ends = [
            min(len(prompt) - 1, done[i] + sizes[(step + i) % len(sizes)])
            for i, prompt in enumerate(prompts)
        ]
        if not (live := [i for i, end in enumerate(ends) if end > done[i]]):
            break
        chunks = [prompts[i][: ends[i]] for i in live]
        plan = plan_of(info, chunks, [done[i] for i in live], tables[live])
        if plan.states:  # Each prompt keeps its own, wherever it is in the step.
            own = plan_of(info, prompts, done, tables).states.sources[live]
            plan = replace(plan, states=StatePlan(own, own))
        targets = np.concatenate([prompts[i][done[i] + 1 : ends[i] + 1] for i in live])
        scoring = ScoringPlan(np.arange(len(targets), dtype=np.int32), targets.astype(np.int32), 1)
        scores = run_step(runner, replace(plan, scoring=scoring)).scores.chosen
        for i, part in zip(live, np.split(scores, plan.query_starts[1:-1]), strict=True):
            found[i] += part.tolist()
        done = ends
    return found


def assert_scores_like_transformers(runner, folder, prompts, sizes=(19, 1, 1, 32), tolerance=1e-3):
    for prompt, found in zip(prompts, score_in_chunks(runner, prompts, sizes), strict=True):
        expected = reference_logprobs(folder, prompt)[range(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose(found, expected, atol=tolerance)


def assert_carries_tokens(runner):
    """Steps that are launched before their input is known give what they give one at a time."""
    info, prompts = runner.info, random_prompts(5, 15, 9)
    expected, tables = generate(runner, prompts, 3), tables_for(info, prompts, 3)
    order, launches = np.arange(3), []
    for step in range(3):
        unseen = [prompt + [0] * step for prompt in prompts]
        plan = plan_of(info, unseen, [0] * 3, tables)
        if step:
            earlier, order = order, np.roll(order, 1)
            chosen = [unseen[i] for i in order]
            plan = plan_of(info, chosen, [len(each) - 1 for each in chosen], tables[order])
            carried = np.stack([np.arange(3), np.argsort(earlier)[order]], 1).astype(np.int32)
            plan = replace(plan, carried=carried)
        launches.append((runner.launch(plan), order))
        launches[-1][0].sample(NO_RULES)
    for step, (launch, order) in enumerate(launches):
        result = launch.result()
        np.testing.assert_array_equal(result.token_ids, expected[0][order, step])
        np.testing.assert_allclose(result.logprobs.chosen, expected[1][order, step], atol=1e-3)


def score(runner, prompt):
    """The log-probability of each token of a prompt but the first."""
    plan = plan_of(runner.info, [prompt], [0], tables_for(runner.info, [prompt], 0))
    rows = np.arange(len(prompt) - 1, dtype=np.int32)
    return run_step(runner, replace(plan, scoring=ScoringPlan(rows, plan.token_ids[1:], 2))).scores


def assert_hidden_states_like_transformers(runner, folder):
    """A step gives the final states of the rows that it names, in that order, and only if asked."""
    import torch
    import transformers

    prompts = random_prompts(7, 20)
    plan = plan_of(runner.info, prompts, [0, 0], tables_for(runner.info, prompts, 0))
    rows = np.array([9, 0, 26, 3], np.int32)
    plain, asked = run_step(runner, plan), run_step(runner, replace(plan, hidden_rows=rows))
    assert plain.hidden_states is None
    np.testing.assert_array_equal(asked.token_ids, plain.token_ids)

    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([each])).last_hidden_state[0] for each in prompts])
    assert asked.hidden_states.dtype == np.float32
    np.testing.assert_allclose(asked.hidden_states, expected.numpy()[rows], atol=1e-3)


def reference_logprobs(folder, token_ids):
    logits = reference_logits(folder, token_ids).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def assert_like_transformers(
    runner, folder, prompts, shared=0, tolerance=1e-3, num_tokens=4, is_cached=False
):
    """Each token is the reference's best, and has its log-probability, within `tolerance`."""
    outputs, logprobs = generate(runner, prompts, num_tokens, shared, is_cached)
    for prompt, tokens, found in zip(prompts, outputs, logprobs, strict=True):
        expected = reference_logprobs(folder, [*prompt, *tokens[:-1]])[-num_tokens:]
        np.testing.assert_allclose(found, expected[range(num_tokens), tokens], atol=tolerance)
        np.testing.assert_allclose(found, expected.max(axis=1), atol=tolerance)
