import asyncio
import contextlib
import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.scripted import ScriptedBackend
from warmfleet import (
    LLM,
    ConfigError,
    GuidedDecodingParams,
    InvalidRequestError,
    ModelError,
    SamplingParams,
    TokensPrompt,
    UnavailableError,
)
from warmfleet.llm.keywords import read_options

GREEDY = SamplingParams(temperature=0, max_tokens=4)
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny_model):
    old_script = {
        "trust_remote_code": True,
        "use_v2_block_manager": True,
        "tensor_parallel_size": 1,
    }
    with LLM(model=tiny_model, dtype="float", num_blocks=64, max_model_len=64, **old_script) as llm:
        yield llm


@pytest.fixture
def scripted(monkeypatch):
    """Makes `LLM` open this backend."""
    backend = ScriptedBackend()
    backend.closed, backend.called = threading.Event(), threading.Event()
    submit = backend.submit

    def submit_and_tell(*arguments):
        asyncio.get_running_loop().call_soon(backend.called.set)
        return submit(*arguments)

    @contextlib.asynccontextmanager
    async def open_backend(options):
        yield backend
        backend.closed.set()

    backend.submit = submit_and_tell
    monkeypatch.setattr("warmfleet.llm.offline.open_backend", open_backend)
    return backend


def answers(results):
    return [result.outputs[0].token_ids for result in results]


def test_old_and_new_ways_to_give_prompts_agree(llm):
    [text] = llm.generate("The sky is", GREEDY)
    ids = text.prompt_token_ids
    assert (text.prompt, text.finished, text.outputs[0].finish_reason) == (
        "The sky is",
        True,
        "length",
    )
    results = [
        *llm.generate(prompt_token_ids=[ids, ids], sampling_params=GREEDY),
        *llm.generate(None, GREEDY, [ids]),
        *llm.generate([TokensPrompt(prompt_token_ids=ids)], GREEDY, lora_request=None),
        *llm.generate(prompts=iter(["The sky is"]), sampling_params=[GREEDY]),
    ]
    assert answers(results) == answers([text]) * 5


def test_results_keep_input_order_and_progress_is_shown(llm, capsys):
    prompts = [[100 + index] for index in range(70)]
    params = [SamplingParams(max_tokens=3 - i % 3, ignore_eos=True) for i in range(70)]
    results = llm.generate(prompts, params)
    assert [result.prompt_token_ids for result in results] == prompts
    assert list(map(len, answers(results))) == [own.max_tokens for own in params]
    shown = capsys.readouterr()
    assert "70/70" in shown.err
    assert not shown.out
    llm.generate("Hi", use_tqdm=False)
    assert not capsys.readouterr().err


def test_chat_takes_one_conversation_or_many_and_a_template(llm):
    [one] = llm.chat(CHAT, GREEDY)
    assert answers(llm.chat([CHAT, CHAT], GREEDY)) == answers([one]) * 2
    assert llm.chat(CHAT, GREEDY, chat_template="{{ messages[0].content }}!")[0].prompt == "Hi!"
    assert llm.get_tokenizer().encode(one.prompt) == one.prompt_token_ids


def test_max_tokens_gives_way_to_the_context_as_in_vllm(llm):
    [result] = llm.generate([5] * 60, SamplingParams(max_tokens=4096, ignore_eos=True, logprobs=0))
    output = result.outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (4, "length")
    assert output.cumulative_logprob == sum(e.logprob for p in output.logprobs for e in p.values())


def test_the_old_name_for_constraints_works(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes", "no"]))
    assert llm.generate("Well?", params)[0].outputs[0].text in ("yes", "no")
    params.guided_decoding = GuidedDecodingParams(regex="maybe")
    assert llm.generate("Well?", params)[0].outputs[0].text == "maybe"


def test_the_cache_is_reported_and_can_be_reset(llm):
    def cached():
        return llm.generate([9] * 40, GREEDY)[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached()] == [0, 32, True, 0]


def test_a_miss_is_explained_unless_the_cache_was_reset(scripted, tiny_model):
    def advice(first):
        return llm.generate([first, *range(100, 300)], GREEDY, use_tqdm=False)[0].cache_advice

    scripted.answer, scripted.reset_cache = lambda _: [7], lambda: asyncio.sleep(0)
    with LLM(tiny_model) as llm:
        assert advice(1) is None
        assert advice(2).where == "prompt"
        llm.reset_prefix_cache()
        assert advice(3) is None


async def test_it_works_inside_an_event_loop_and_from_several_threads(llm):
    expected = answers(llm.generate("Hi", GREEDY))
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda _: answers(llm.generate("Hi", GREEDY)), range(3))
        assert list(results) == [expected] * 3


def test_a_wrong_prompt_is_named_before_any_runs(scripted, tiny_model):
    with LLM(tiny_model) as llm:
        with pytest.raises(InvalidRequestError, match="index 99"):
            llm.generate(["Hi"] * 99 + [""])
        with pytest.raises(InvalidRequestError, match="lora_request"):
            llm.generate("Hi", lora_request=object())
    assert not scripted.calls


def test_its_seed_fixes_those_of_its_requests(scripted, tiny_model):
    scripted.answer = lambda _: []
    for _ in range(2):
        with LLM(tiny_model, seed=0) as llm:
            llm.generate(["a", "a", "a"], [SamplingParams()] * 2 + [SamplingParams(seed=5)])
    seeds = [call.submission.sampling.seed for call in scripted.calls]
    assert seeds[:3] == seeds[3:]
    assert seeds[0] != seeds[1]
    assert seeds[2] == 5


def test_ctrl_c_cancels_the_call_and_leaves_it_usable(scripted, tiny_model):
    def interrupt():
        assert scripted.called.wait(30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with LLM(tiny_model) as llm:
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt).start()
                llm.generate(["a", "b"], use_tqdm=False)
        finally:
            signal.signal(signal.SIGINT, previous)
        scripted.answer = lambda _: [1000]
        assert answers(llm.generate("a")) == [[1000]]
        assert [call.cancelled for call in scripted.calls] == [{0}, {0}, set()]


def test_closing_ends_the_backend_and_the_calls_of_other_threads(scripted, tiny_model):
    with ThreadPoolExecutor(1) as threads:
        with LLM(tiny_model) as llm:
            call = threads.submit(llm.generate, "a")
            assert scripted.called.wait(30)
        assert scripted.closed.is_set()
        assert isinstance(call.exception(30), UnavailableError)
    with pytest.raises(UnavailableError, match="closed"):
        llm.generate("a")


def test_dropping_it_ends_the_backend(scripted, tiny_model):
    LLM(tiny_model)
    gc.collect()
    assert scripted.closed.wait(30)


def test_a_backend_that_cannot_start_raises_its_own_error(tiny_model):
    with pytest.raises((ConfigError, ModelError), match=r"max.model.len"):
        LLM(tiny_model, max_model_len=10**6)


def test_a_script_that_never_closes_it_exits_quietly(llm, tiny_model):
    script = f"""if True:
        from warmfleet import LLM
        llm = LLM({tiny_model!r}, dtype="float32", num_blocks=8)
        print(len(llm.generate("Hi", use_tqdm=False)))
    """
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


def test_keywords_of_vllm_are_translated_ignored_or_refused_by_name():
    given = {"dtype": "half", "num_gpu_blocks_override": 9, "swap_space": 4, "tokenizer": "m"}
    options = read_options("m", {**given, "quantization": None, "enable_prefix_caching": None})
    assert (options.dtype, options.num_blocks, options.enable_prefix_caching) == (
        "float16",
        9,
        True,
    )
    for name, value in [("load_format", "gguf"), ("tokenizer", "other"), ("max_num_seq", 1)]:
        with pytest.raises(ConfigError, match=name):
            read_options("m", {name: value})


def test_the_task_of_older_scripts_chooses_the_runner():
    runners = {task: read_options("m", {"task": task}).runner for task in ("embed", "generate")}
    assert runners == {"embed": "pooling", "generate": "generate"}
    with pytest.raises(ConfigError, match="task='transcription' is not implemented"):
        read_options("m", {"task": "transcription"})
