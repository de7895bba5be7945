"""The operator's page at `/console`: its files, and the calls from which it reads a fleet."""
