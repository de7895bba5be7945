"""The public servers: gRPC and HTTP, with their keys and TLS."""
