"""Prefix order, and the forecast of what it gains."""

import io
import json
import re
import shutil

import pytest

from support.batches import Job, shuffled_documents
from warmfleet.batch.plan import Plan
from warmfleet.core.errors import ConfigError
from warmfleet.core.textfile import read_lines

ENTRIES = [entry | {"return_token_ids": True} for entry in shuffled_documents(120, 4)]


@pytest.mark.parametrize("eviction", ["adaptive", pytest.param("lru", marks=pytest.mark.slow)])
def test_a_shuffled_file_gets_its_reuse_from_a_pool_a_tenth_of_its_prefixes(
    tmp_path, tiny_model, capsys, eviction
):
    job = Job(tmp_path, model=tiny_model, num_blocks=72, eviction=eviction).write(ENTRIES)
    bodies = [record["response"]["body"] for record in job.run()]
    prompts = [tuple(body["prompt_token_ids"]) for body in bodies]
    blocks = [prompt[:end] for prompt in prompts for end in range(16, len(prompt) + 1, 16)]
    shared = {block for block in set(blocks) if blocks.count(block) > 1}
    assert len(shared) >= 10 * 72
    allowed = 16 * (len(blocks) - len(set(blocks)))
    reused = sum(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies)
    assert reused >= 0.98 * allowed
    job.check()
    ran, forecast = re.findall(r"([\d,]+) of [\d,]+ prompt tokens", capsys.readouterr().out)
    assert ran == f"{reused:,}"
    assert int(forecast.replace(",", "")) == pytest.approx(allowed, rel=0.005)


def test_a_dry_run_needs_no_weights_finds_bad_values_and_writes_nothing(
    tmp_path, tiny_model, capsys
):
    folder = shutil.copytree(
        tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safe*")
    )
    prompt = {"prompt": list(range(40))}
    salted, scored = prompt | {"cache_salt": "s"}, prompt | {"prompt_logprobs": 0}
    job = Job(tmp_path, model=str(folder), max_model_len=100)
    job.write([prompt, salted, prompt, scored, {"prompt": [1] * 101}, "{"]).check()
    report = capsys.readouterr().out
    assert "6 lines: 4 good, 2 with errors" in report
    assert "32 of 160 prompt tokens (20.0%) reused, at most 12 generated" in report
    assert "Line 5: prompt: This model's maximum context length is 100 tokens" in report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "model"]
    with pytest.raises(ConfigError, match="--max-errors"):
        job.check(max_errors=1)


def test_the_order_follows_what_a_template_shows_and_not_how_the_json_is_written():
    def chat(group, system, user, **extra):
        return {"id": group, "messages": [system, {"role": "user", "content": user}], **extra}

    one, other = ({"role": "system", "content": text} for text in ["One", "Other"])
    one_in_parts = {"content": [{"type": "text", "text": "One"}], "name": None, "role": "system"}
    tools = [{"type": "function", "function": {"name": "f"}}]
    entries = [
        chat("a1", one, "a"),
        chat("b1", other, "b"),
        chat("c1", one, "c", tools=tools),
        chat("d1", one, "d", cache_salt="s"),
        chat("a2", one_in_parts, "e"),
        chat("b2", other, "f"),
        chat("c2", one, "g", tools=tools),
        chat("d2", one, "h", cache_salt="s"),
    ]
    with Plan({}) as plan:
        plan.read(read_lines(io.BytesIO("\n".join(map(json.dumps, entries)).encode())))
        groups = [item.place.custom_id[0] for item in plan.items()]
    assert groups[::2] == groups[1::2]


def test_a_dry_run_takes_a_running_fleet_s_name_and_limits(job, tiny_model, capsys):
    job.write([{"prompt": [1] * 40, "model": "tiny"}] * 2).check(model=tiny_model, block_size=8)
    assert "32 of 80 prompt tokens" in capsys.readouterr().out
