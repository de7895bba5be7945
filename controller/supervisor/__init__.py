"""Owns a fleet's actors, and keeps the fleet at its desired size, weights, adapters and pins.

Start with `supervisor.py`. `desired.py` stores what the fleet should hold, and `actor.py` is the
only file that starts or kills a Ray actor.
"""
