"""Explains a miss: which change in a prompt kept it from reusing what was sent before."""
