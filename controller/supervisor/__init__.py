"""Owns a fleet's actors: starts them, keeps the wanted number, and replaces what dies or hangs."""
