"""Calls a fleet with nothing but the generated stubs, as a client in any language would.

Start `warmfleet serve`, then run: python examples/grpc_call.py [HOST:GRPC_PORT]
"""

import sys

import grpc

from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import InferenceStub

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
story = (
    "The printing press reached Venice in 1469. Within thirty years the city had hundreds of "
    "printers, and cheap books changed who could learn to read. "
)

with grpc.insecure_channel(address) as channel:
    inference = InferenceStub(channel)
    for opening in ["In short,", "Because of this,"]:  # The second reuses the story's blocks.
        request = pb.GenerateStreamRequest(
            prompt=story + opening,
            sampling_params=pb.SamplingParams(temperature=0, max_tokens=24),
        )
        print(opening, end="")
        for response in inference.GenerateStream(request):
            print(response.choice.text, end="", flush=True)
        usage = response.usage  # on the last response
        print(f"\n[reused {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens]")
