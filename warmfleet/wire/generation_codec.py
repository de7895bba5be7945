"""The messages between a gateway and a worker."""

from functools import partial

from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.generation import StepOutput, Submission

encode_submission = partial(encode, pb.Submission)
decode_submission = partial(decode, Submission)
encode_step = partial(encode, pb.Step)
decode_step = partial(decode, StepOutput)
