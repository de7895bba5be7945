"""Starts a runner on the device that the options choose, and checks that it computes right."""
