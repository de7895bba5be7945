"""The messages between a gateway and a worker."""

import numpy as np

from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.codec import fields_of, flat_from, optional, unpack, unpack_hashes
from warmfleet.wire.control_codec import decode_hint, encode_hint
from warmfleet.wire.generation import (
    Choice,
    End,
    EndReason,
    Failure,
    Keep,
    Logprobs,
    Priority,
    RequestKey,
    Sampling,
    Start,
    StepOutput,
    Submission,
    ThinkingBudget,
)


def encode_submission(submission: Submission) -> pb.Submission:
    return pb.Submission(
        key=submission.key,
        request_id=submission.request_id,
        prompt=submission.prompt.tobytes(),
        root=submission.root,
        hashes=submission.hashes.tobytes(),
        sampling=_encode_sampling(submission.sampling),
        choices=[pb.Choice(index=c.index, generated=c.generated) for c in submission.choices],
        priority=submission.priority,
        priority_value=submission.priority_value,
        attempt=submission.attempt,
        hint=encode_hint(submission.hint),
        call_token_ids=submission.call_token_ids,
        is_private=submission.is_private,
        states_seed=submission.states_seed,
        num_updates=submission.num_updates,
        adapter=submission.adapter,
        keep=pb.Keep(**fields_of(submission.keep)) if submission.keep else None,
    )


def decode_submission(message: pb.Submission) -> Submission:
    return flat_from(
        Submission,
        message,
        prompt=unpack(message.prompt, np.int32),
        hashes=unpack_hashes(message.hashes),
        sampling=_decode_sampling(message.sampling),
        choices=tuple(Choice(choice.index, tuple(choice.generated)) for choice in message.choices),
        priority=Priority(message.priority),
        salt="",
        hint=decode_hint(message.hint),
        call_token_ids=tuple(message.call_token_ids),
        keep=flat_from(Keep, message.keep) if message.HasField("keep") else None,
    )


def encode_step(output: StepOutput) -> pb.Step:
    return pb.Step(
        starts=[_encode_start(start) for start in output.starts],
        keys=output.keys.tobytes(),
        choices=output.choices.tobytes(),
        token_ids=output.token_ids.tobytes(),
        logprobs={row: _encode_logprobs(values) for row, values in output.logprobs.items()},
        ends=[pb.End(key=end.key, choice=end.choice, reason=end.reason) for end in output.ends],
        failures=[pb.Failure(**fields_of(failure)) for failure in output.failures],
    )


def decode_step(message: pb.Step) -> StepOutput:
    return StepOutput(
        starts=tuple(_decode_start(start) for start in message.starts),
        keys=np.frombuffer(message.keys, np.int64),
        choices=np.frombuffer(message.choices, np.int32),
        token_ids=np.frombuffer(message.token_ids, np.int32),
        logprobs={row: _decode_logprobs(values) for row, values in message.logprobs.items()},
        ends=tuple(End(RequestKey(e.key), e.choice, EndReason(e.reason)) for e in message.ends),
        failures=tuple(
            flat_from(Failure, failure, invalid_field=optional(failure, "invalid_field"))
            for failure in message.failures
        ),
    )


def _encode_sampling(sampling: Sampling) -> pb.Sampling:
    budget = sampling.thinking_budget
    values = fields_of(
        sampling,
        logit_bias=dict(sampling.logit_bias),
        bad_words=[pb.TokenRun(ids=word) for word in sampling.bad_words],
        bad_openings=[pb.TokenRun(ids=run) for run in sampling.bad_openings],
        thinking_budget=budget and pb.ThinkingBudget(**fields_of(budget)),
    )
    return pb.Sampling(**values)


def _decode_sampling(message: pb.Sampling) -> Sampling:
    budget = optional(message, "thinking_budget")
    return flat_from(
        Sampling,
        message,
        stop_token_ids=tuple(message.stop_token_ids),
        logit_bias=tuple(sorted(message.logit_bias.items())),
        logprobs=optional(message, "logprobs"),
        prompt_logprobs=optional(message, "prompt_logprobs"),
        grammar=optional(message, "grammar"),
        allowed_token_ids=tuple(message.allowed_token_ids),
        bad_words=tuple(tuple(word.ids) for word in message.bad_words),
        bad_openings=tuple(tuple(run.ids) for run in message.bad_openings),
        thinking_budget=budget and flat_from(ThinkingBudget, budget, closing=tuple(budget.closing)),
    )


def _encode_start(start: Start) -> pb.Start:
    scores = start.prompt_logprobs
    return pb.Start(
        key=start.key,
        report=pb.CacheReport(**fields_of(start.report)),
        queued_s=start.queued_s,
        saved_s=start.saved_s,
        is_kept=start.is_kept,
        prompt_logprobs=_encode_logprobs(scores) if scores else None,
    )


def _decode_start(message: pb.Start) -> Start:
    scores = optional(message, "prompt_logprobs")
    return flat_from(
        Start,
        message,
        report=flat_from(CacheReport, message.report),
        prompt_logprobs=None if scores is None else _decode_logprobs(scores),
    )


def _encode_logprobs(values: Logprobs) -> pb.Logprobs:
    return pb.Logprobs(
        chosen=values.chosen.tobytes(),
        top_ids=values.top_ids.tobytes(),
        top=values.top.tobytes(),
        width=values.top.shape[1],
    )


def _decode_logprobs(message: pb.Logprobs) -> Logprobs:
    chosen = np.frombuffer(message.chosen, np.float32)
    shape = (len(chosen), message.width)
    top_ids = np.frombuffer(message.top_ids, np.int32).reshape(shape)
    return Logprobs(chosen, top_ids, np.frombuffer(message.top, np.float32).reshape(shape))
