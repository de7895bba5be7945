"""The fleet's internal gRPC: its channels, and its messages to and from plain values."""
