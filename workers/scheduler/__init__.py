"""Decides what each model step computes. No I/O, no threads and no clock."""
