"""The controller's messages: reports and placements."""

from functools import partial

from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.placement import Answers, Member, Questions
from warmfleet.wire.reports import WorkerReport, WorkerStats

encode_member = partial(encode, pb.Member)
decode_member = partial(decode, Member)
encode_stats = partial(encode, pb.WorkerStats)
decode_stats = partial(decode, WorkerStats)
encode_report = partial(encode, pb.ReportRequest)
decode_report = partial(decode, WorkerReport)
encode_questions = partial(encode, pb.Questions)
decode_questions = partial(decode, Questions)
encode_answers = partial(encode, pb.Answers)
decode_answers = partial(decode, Answers)
