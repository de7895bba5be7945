"""What a fleet keeps for its tenants between requests, whichever gateway they reach."""
