"""Takes a batch job from its arguments to its summary."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

from warmfleet.api.results import ModelInfo
from warmfleet.batch.forecast import BatchForecast
from warmfleet.batch.location import Location
from warmfleet.batch.options import BatchOptions
from warmfleet.batch.output import Output, Tally
from warmfleet.batch.plan import Plan
from warmfleet.batch.progress import say, showing_progress
from warmfleet.batch.records import error_record
from warmfleet.batch.runner import BatchRunner, Totals
from warmfleet.batch.targets import open_target, options_of_fleet
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import flag_of, split_module
from warmfleet.core.textfile import read_text
from warmfleet.fleet.job import ray_job_working_dir
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import checkpoint_of
from warmfleet.models.source import options_for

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
    """Runs or resumes a job and prints its summary. Then raises if the job counts as failed."""
    reading, writing = _locate(source, destination)
    _check_options(options)
    with Output(writing, say) as output:
        if not overwrite:
            output.recover()
        with _planned(reading, options) as plan:
            facts = _facts(plan, options)
            output.check(facts)
            totals = uvloop.run(_run(plan, output, facts, options))
        output.finish()

    tally = output.tally
    earlier = f" {output.num_earlier:,} were done by an earlier run." if output.num_earlier else ""
    print(f"{_counts(plan, tally, 'answered')}, in {writing.name}.{earlier}")
    if totals.prompt_tokens:
        reuse = _reuse(totals.prompt_tokens, totals.cached_tokens)
        print(
            f"This run took {totals.elapsed_s:,.1f} s: {reuse} reused, "
            f"{totals.generated_tokens:,} generated."
        )
    if totals.failures:
        print(f"{totals.failures:,} failed while running; the same command tries them again.")
    _judge(plan, tally, options)


def check_job(source: str, destination: str, options: BatchOptions) -> None:
    """Checks every line and forecasts the reuse. It loads no weights, and writes nothing."""
    reading, _ = _locate(source, destination)
    _check_options(options)
    options = uvloop.run(options_of_fleet(options))
    checkpoint = checkpoint_of(options)
    options = options_for(checkpoint, options)
    preparer = Preparer(checkpoint, options, options.max_model_len)
    forecast = BatchForecast(
        preparer=preparer,
        model_names=_model_names(preparer.model_name, options),
        adapters=dict(map(split_module, options.lora_modules)),
        block_size=options.block_size or _DEFAULT_BLOCK_SIZE,
        enable_prefix_caching=options.enable_prefix_caching,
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


def _locate(source: str, destination: str) -> tuple[Location, Location]:
    """Returns the input and the output, and refuses an output that would lose data."""
    reading = Location(source)
    writing = Location(destination)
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
    return reading, writing


def _check_options(options: BatchOptions) -> None:
    """Refuses the options that a running fleet would silently ignore."""
    if not options.address:
        return
    for name in _OPTIONS_OF_A_FLEET:
        if getattr(options, name) != BatchOptions.model_fields[name].default:
            raise ConfigError(f"The fleet at --address has its own settings; drop {flag_of(name)}.")


@contextmanager
def _planned(reading: Location, options: BatchOptions) -> Iterator[Plan]:
    """Reads the whole input into a plan, which lasts for the block."""
    with Plan(_line_defaults(options)) as plan:
        with showing_progress("Read", lambda: plan.num_rows, None):
            plan.read(reading.lines())
        if not plan.num_rows:
            raise ConfigError(f"{reading.name} has no lines.")
        yield plan


def _line_defaults(options: BatchOptions) -> dict[str, object]:
    """Returns the values for the lines that do not set their own."""
    return options.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)


def _facts(plan: Plan, options: BatchOptions) -> dict[str, object]:
    """Returns all that the answers depend on but the model. A resumed job must have the same."""
    template = read_text(options.chat_template) if options.chat_template else None
    # Stored states have null for no template and "" for an empty one.
    template_digest = hashlib.sha256(template.encode()).hexdigest() if template else template
    return {
        "input_sha256": plan.digest,
        "chat_template_sha256": template_digest,
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
    }


def _model_facts(plan: Plan, info: ModelInfo) -> dict[str, object]:
    """Returns what identifies the model, and those of its adapters that the input uses."""
    adapters = {each.name: each.digest for each in info.adapters if plan.uses_model(each.name)}
    return {
        "model": info.name,
        "model_fingerprint": info.fingerprint,
        "settings_digest": info.settings_digest,
        "adapters": adapters or None,
    }


async def _run(
    plan: Plan, output: Output, facts: dict[str, object], options: BatchOptions
) -> Totals:
    """Starts or reaches the workers, and runs the lines that have no record yet."""
    if not output.num_earlier and _failure(plan, plan.num_bad, options):
        # The job has failed already, so record its bad lines and load no model.
        _begin(plan, output, facts)
        return Totals()
    say(f"Read {plan.num_rows:,} lines. Using {options.address or options.model}.")
    async with open_target(options) as target:
        info = target.info
        output.migrate(info)
        _begin(plan, output, facts | _model_facts(plan, info))
        runner = BatchRunner(
            target,
            output,
            model_names=_model_names(info.name, options),
            max_concurrency=options.max_concurrency or 2 * options.max_num_seqs * options.workers,
            max_errors=options.max_errors,
        )
        totals = runner.totals
        tally = output.tally
        started_s = time.monotonic()

        def detail() -> str:
            reused = totals.cached_tokens / max(totals.prompt_tokens, 1)
            return f"{reused:.0%} reused, {tally.errors:,} errors"

        with showing_progress(
            "Finished",
            count=lambda: tally.total,
            total=plan.num_rows,
            detail=detail,
            waiting_for=lambda: runner.waiting_for,
        ):
            await runner.run(plan.items(output.had))
        totals.elapsed_s = time.monotonic() - started_s
        return totals


def _begin(plan: Plan, output: Output, facts: dict[str, object]) -> None:
    """Opens the output for writing, and records the lines that could not be read."""
    output.begin(facts)
    for place, error in plan.bad_lines():
        if not output.had(place.row):
            output.write(error_record(place, error))


def _model_names(served: str, options: BatchOptions) -> list[str]:
    """Returns the names by which a line may ask for the base model."""
    names = [served, *options.served_names]
    if not options.address:
        names.append(options.model)
    return names


def _counts(plan: Plan, tally: Tally, good: str) -> str:
    """Describes how the lines fared. `good` is the word for those with no error."""
    unrun = plan.num_rows - tally.total
    counts = f"{plan.num_rows:,} lines: {tally.answers:,} {good}, {tally.errors:,} with errors"
    return counts + (f", {unrun:,} not run" if unrun else "")


def _reuse(prompt_tokens: int, cached_tokens: int) -> str:
    share = cached_tokens / prompt_tokens
    return f"{cached_tokens:,} of {prompt_tokens:,} prompt tokens ({share:.1%})"


def _failure(plan: Plan, num_errors: int, options: BatchOptions) -> str | None:
    """Returns why a job with so many errors counts as failed, if it does."""
    if num_errors == plan.num_rows:
        return "No line was good."
    if options.max_errors is not None and num_errors > options.max_errors:
        return f"More lines have errors than --max-errors {options.max_errors} allows."
    return None


def _judge(plan: Plan, tally: Tally, options: BatchOptions) -> None:
    """Prints the first errors, and raises `ConfigError` if the job counts as failed."""
    for line in tally.error_lines():
        print(line)
    if failure := _failure(plan, tally.errors, options):
        raise ConfigError(failure)
