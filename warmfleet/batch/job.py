"""A batch job from its arguments to its summary."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

from warmfleet.batch.forecast import BatchForecast
from warmfleet.batch.lines import error_record
from warmfleet.batch.location import Location
from warmfleet.batch.options import BatchOptions
from warmfleet.batch.output import Output, Tally
from warmfleet.batch.plan import Plan
from warmfleet.batch.progress import say, showing_progress
from warmfleet.batch.runner import BatchRunner, Totals
from warmfleet.batch.targets import open_target, options_of_fleet
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import split_module
from warmfleet.core.textfile import read_text
from warmfleet.fleet.job import ray_job_working_dir
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import checkpoint_of

_DEFAULT_BLOCK_SIZE = 16
# These shape the answers, and a running fleet has chosen its own.
_OPTIONS_OF_A_FLEET = (
    "chat_template",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "seed",
)


def run_job(source: str, destination: str, options: BatchOptions, overwrite: bool) -> None:
    """Prints the summary, and then raises if the job counts as failed."""
    reading, writing = _locate(source, destination, options)
    with Output(writing, say) as output:
        if not overwrite:
            output.recover()
        with _planned(reading, options) as plan:
            facts = _facts(plan, options)
            output.check(facts)
            totals, seconds = uvloop.run(_run(plan, output, facts, options))
        output.finish()
    tally = output.tally
    earlier = f" {output.num_earlier:,} were done by an earlier run." if output.num_earlier else ""
    print(f"{_counts(plan, tally, 'answered')}, in {writing.name}.{earlier}")
    if totals.prompt_tokens:
        print(
            f"This run took {seconds:,.1f} s: {_reuse(totals.prompt_tokens, totals.cached_tokens)} "
            f"reused, {totals.generated_tokens:,} generated."
        )
    if totals.failures:
        print(f"{totals.failures:,} failed while running; the same command tries them again.")
    _judge(plan, tally, options)


def check_job(source: str, destination: str, options: BatchOptions) -> None:
    """A dry run: reads the model's description and tokenizer, and writes nothing."""
    reading, _ = _locate(source, destination, options)
    options = uvloop.run(options_of_fleet(options))
    checkpoint = checkpoint_of(options)
    preparer = Preparer(checkpoint, options, options.max_model_len)
    forecast = BatchForecast(
        preparer,
        _model_names(preparer.model_name, options),
        dict(map(split_module, options.lora_modules)),
        options.block_size or _DEFAULT_BLOCK_SIZE,
        options.enable_prefix_caching,
    )
    with _planned(reading, options) as plan:
        for place, error in plan.bad_lines():
            forecast.tally.add(error_record(place, error).error)
        with showing_progress("Checked", lambda: forecast.tally.total, plan.num_rows):
            for item in plan.items():
                forecast.add(item)
    print(f"{_counts(plan, forecast.tally, 'good')}.")
    if forecast.prompt_tokens:
        print(
            f"Forecast: {_reuse(forecast.prompt_tokens, forecast.cached_tokens)} reused, "
            f"at most {forecast.max_generated_tokens:,} generated."
        )
    _judge(plan, forecast.tally, options)


def _locate(source: str, destination: str, options: BatchOptions) -> tuple[Location, Location]:
    reading, writing = Location(source), Location(destination)
    if writing.is_same(reading):
        raise ConfigError(f"The output {writing.name} is the input; choose another.")
    if writing.compression or destination == "-":
        raise ConfigError(f"The output must be a plain file, which {writing.name} would not be.")
    disposable = ray_job_working_dir()
    if writing.local and disposable and writing.local.resolve().is_relative_to(disposable):
        raise ConfigError(
            f"The output {writing.name} is in the job's working directory, which Ray deletes; "
            "give an absolute path elsewhere, or a URL."
        )
    for name in _OPTIONS_OF_A_FLEET:
        is_set = getattr(options, name) != BatchOptions.model_fields[name].default
        if options.address and is_set:
            flag = "--" + name.replace("_", "-")
            raise ConfigError(f"The fleet at --address has its own settings; drop {flag}.")
    return reading, writing


@contextmanager
def _planned(reading: Location, options: BatchOptions) -> Iterator[Plan]:
    with Plan(_line_defaults(options)) as plan:
        with showing_progress("Read", lambda: plan.num_rows, None):
            plan.read(reading.lines())
        if not plan.num_rows:
            raise ConfigError(f"{reading.name} has no lines.")
        yield plan


def _line_defaults(options: BatchOptions) -> dict[str, object]:
    return options.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)


def _facts(plan: Plan, options: BatchOptions) -> dict[str, object]:
    """With the model, all that the answers depend on."""
    template = read_text(options.chat_template) if options.chat_template else None
    return {
        "input_sha256": plan.digest,
        "chat_template_sha256": template and hashlib.sha256(template.encode()).hexdigest(),
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
    }


async def _run(
    plan: Plan, output: Output, facts: dict[str, object], options: BatchOptions
) -> tuple[Totals, float]:
    if not output.num_earlier and _failure(plan, plan.num_bad, options):
        _begin(plan, output, facts)  # and load no model for a job that has failed already
        return Totals(), 0.0
    say(f"Read {plan.num_rows:,} lines. Using {options.address or options.model}.")
    async with open_target(options) as target:
        info = target.info
        used = {each.name: each.digest for each in info.adapters if plan.names(each.name)}
        output.migrate(info)
        model: dict[str, object] = {
            "model": info.name,
            "model_fingerprint": info.fingerprint,
            "settings_digest": info.settings_digest,
            "adapters": used or None,
        }
        _begin(plan, output, facts | model)
        runner = BatchRunner(
            target,
            output,
            model_names=_model_names(info.name, options),
            max_concurrency=options.max_concurrency or 2 * options.max_num_seqs * options.workers,
            max_errors=options.max_errors,
        )
        totals, tally, started_s = runner.totals, output.tally, time.monotonic()

        def detail() -> str:
            reused = totals.cached_tokens / max(totals.prompt_tokens, 1)
            return f"{reused:.0%} reused, {tally.errors:,} errors"

        with showing_progress(
            "Finished", lambda: tally.total, plan.num_rows, detail, lambda: runner.waiting_for
        ):
            await runner.run(plan.items(output.had))
        return totals, time.monotonic() - started_s


def _begin(plan: Plan, output: Output, facts: dict[str, object]) -> None:
    output.begin(facts)
    for place, error in plan.bad_lines():
        if not output.had(place.row):
            output.write(error_record(place, error))


def _model_names(served: str, options: BatchOptions) -> list[str]:
    return [served, *options.served_names, *([] if options.address else [options.model])]


def _counts(plan: Plan, tally: Tally, good: str) -> str:
    unrun = plan.num_rows - tally.total
    counts = f"{plan.num_rows:,} lines: {tally.answers:,} {good}, {tally.errors:,} with errors"
    return counts + (f", {unrun:,} not run" if unrun else "")


def _reuse(prompt_tokens: int, cached_tokens: int) -> str:
    share = cached_tokens / prompt_tokens
    return f"{cached_tokens:,} of {prompt_tokens:,} prompt tokens ({share:.1%})"


def _failure(plan: Plan, num_errors: int, options: BatchOptions) -> str | None:
    if num_errors == plan.num_rows:
        return "No line was good."
    if options.max_errors is not None and num_errors > options.max_errors:
        return f"More lines have errors than --max-errors {options.max_errors} allows."
    return None


def _judge(plan: Plan, tally: Tally, options: BatchOptions) -> None:
    for line in tally.error_lines():
        print(line)
    if failure := _failure(plan, tally.errors, options):
        raise ConfigError(failure)
