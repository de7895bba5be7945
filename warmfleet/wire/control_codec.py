"""The controller's messages: reports and placements."""

import dataclasses
import functools
import operator

import numpy as np

from warmfleet.cache.events import CacheEvents
from warmfleet.core.options import MAX_WORKERS
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.codec import fields_of, flat_from, optional, unpack, unpack_hashes
from warmfleet.wire.placement import (
    ANSWER,
    QUESTION,
    Answers,
    CacheHint,
    Member,
    PullSource,
    Questions,
    WorkerSlot,
)
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats

_STATS = [field.name for field in dataclasses.fields(WorkerStats)]
_REPEATED_STATS = [
    i for i, name in enumerate(_STATS) if isinstance(getattr(WorkerStats(), name), tuple)
]
_PROMPT_TOKENS = _STATS.index("prompt_tokens")
_read_stats = operator.attrgetter(*_STATS)
_read_report = operator.attrgetter(*(field.name for field in dataclasses.fields(CacheReport)))


@functools.lru_cache(2 * MAX_WORKERS)
def encode_member(member: Member) -> pb.Member:
    """Shared, so not to be changed. A message that is given it makes a copy."""
    return pb.Member(**fields_of(member))


def decode_member(message: pb.Member) -> Member:
    return flat_from(Member, message)


def encode_stats(stats: WorkerStats) -> pb.WorkerStats:
    prompt_tokens = pb.CacheReport(**fields_of(stats.prompt_tokens))
    return pb.WorkerStats(**fields_of(stats, prompt_tokens=prompt_tokens))


def decode_stats(message: pb.WorkerStats) -> WorkerStats:
    """By position, since the controller does this for every report."""
    values = list(_read_stats(message))
    for place in _REPEATED_STATS:
        values[place] = tuple(values[place][:])
    values[_PROMPT_TOKENS] = CacheReport(*_read_report(message.prompt_tokens))
    return WorkerStats(*values)


def encode_report(report: WorkerReport) -> pb.ReportRequest:
    news = report.news
    return pb.ReportRequest(
        member=encode_member(report.member),
        sequence=report.sequence,
        stats=encode_stats(news.stats),
        event_hashes=news.events.hashes.tobytes(),
        event_kinds=news.events.kinds.tobytes(),
        is_snapshot=news.is_snapshot,
        digest=news.digest,
        accepted=news.accepted,
        settled=news.settled,
        draining=report.draining,
        age_s=report.age_s,
    )


def decode_report(message: pb.ReportRequest) -> WorkerReport:
    events = CacheEvents(unpack_hashes(message.event_hashes), unpack(message.event_kinds, np.uint8))
    news = EngineNews(
        stats=decode_stats(message.stats),
        events=events,
        is_snapshot=message.is_snapshot,
        digest=optional(message, "digest"),
        accepted=tuple(message.accepted),
        settled=tuple(message.settled),
    )
    return flat_from(WorkerReport, message, member=decode_member(message.member), news=news)


def encode_questions(questions: Questions) -> pb.Questions:
    rows, hashes = questions.rows.tobytes(), questions.hashes.tobytes()
    return pb.Questions(**fields_of(questions, rows=rows, hashes=hashes))


def decode_questions(message: pb.Questions) -> Questions:
    rows = np.frombuffer(bytearray(message.rows), QUESTION)
    excluded = tuple(map(WorkerSlot, message.excluded))
    return Questions(rows, unpack_hashes(message.hashes), excluded, message.adapter)


def encode_hint(hint: CacheHint) -> pb.CacheHint:
    source = pb.PullSource(**fields_of(hint.source)) if hint.source else None
    return pb.CacheHint(**fields_of(hint, source=source))


def decode_hint(message: pb.CacheHint) -> CacheHint:
    source = flat_from(PullSource, message.source) if message.HasField("source") else None
    return flat_from(CacheHint, message, source=source)


def encode_answers(answers: Answers) -> pb.Answers:
    members = map(encode_member, answers.members.values())
    return pb.Answers(rows=answers.rows.tobytes(), members=members)


def decode_answers(message: pb.Answers) -> Answers:
    members = {member.slot: decode_member(member) for member in message.members}
    return Answers(np.frombuffer(message.rows, ANSWER), members)
