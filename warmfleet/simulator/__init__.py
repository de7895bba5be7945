"""Replays traces through the real pool, index and placement on a simulated clock."""
