"""Runs a file of requests in prefix order, writes answers as they come, and can resume."""
