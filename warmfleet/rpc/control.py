"""The controller's messages: reports and placements."""

import numpy as np

from warmfleet.cache.events import CacheEvents
from warmfleet.messages.cache_report import CacheReport
from warmfleet.messages.placement import CacheHint, Member, Placement, PlaceRequest, PullSource
from warmfleet.messages.reports import EngineNews, WorkerReport, WorkerStats
from warmfleet.proto import internal_pb2 as pb
from warmfleet.rpc.packing import fields_of, flat_from, optional, unpack, unpack_hashes


def encode_member(member: Member) -> pb.Member:
    return pb.Member(**fields_of(member))


def decode_member(message: pb.Member) -> Member:
    return flat_from(Member, message)


def encode_stats(stats: WorkerStats) -> pb.WorkerStats:
    prompt_tokens = pb.CacheReport(**fields_of(stats.prompt_tokens))
    return pb.WorkerStats(**fields_of(stats, prompt_tokens=prompt_tokens))


def decode_stats(message: pb.WorkerStats) -> WorkerStats:
    return flat_from(
        WorkerStats,
        message,
        eviction_ages=tuple(message.eviction_ages),
        blocks_by_worth=tuple(message.blocks_by_worth),
        adapters=tuple(message.adapters),
        prompt_tokens=flat_from(CacheReport, message.prompt_tokens),
    )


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


def encode_question(request: PlaceRequest) -> pb.Question:
    return pb.Question(**fields_of(request, hashes=request.hashes.tobytes()))


def decode_question(message: pb.Question) -> PlaceRequest:
    hashes = unpack_hashes(message.hashes)
    return flat_from(
        PlaceRequest,
        message,
        hashes=hashes,
        excluded=tuple(message.excluded),
        prefilled_on=optional(message, "prefilled_on"),
    )


def encode_hint(hint: CacheHint) -> pb.CacheHint:
    source = pb.PullSource(**fields_of(hint.source)) if hint.source else None
    return pb.CacheHint(**fields_of(hint, source=source))


def decode_hint(message: pb.CacheHint) -> CacheHint:
    source = flat_from(PullSource, message.source) if message.HasField("source") else None
    return flat_from(CacheHint, message, source=source)


def encode_answer(key: int, placement: Placement | None) -> pb.Answer:
    if placement is None:
        return pb.Answer(key=key)
    member, hint = encode_member(placement.member), encode_hint(placement.hint)
    return pb.Answer(key=key, member=member, hint=hint, is_prefill_only=placement.is_prefill_only)


def decode_answer(message: pb.Answer) -> Placement | None:
    if not message.HasField("member"):
        return None
    return Placement(
        decode_member(message.member), decode_hint(message.hint), message.is_prefill_only
    )
