"""The request, its parameters and its results, as Python and gRPC callers see them."""
