"""Connects an engine to its fleet: gRPC services, reports, block transfers and the Ray actor."""
