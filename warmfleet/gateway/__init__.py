"""Serves a fleet to the network, over gRPC and HTTP.

`server.open_gateway` builds a gateway. Each port checks a call's key (`access`), reads the call
within bounds (`grpc_calls`, `http_exchange`), and asks the `catalog` for the model that it names.
A generation then goes to that model's `Frontend`, within its tenant's `quotas`, and an admin call
to its `Admin`. `served_fleets` fills the catalog, and `reload` applies a changed config file.
"""
