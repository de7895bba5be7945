"""Finds a model on the hub or in a folder and reads its description, without torch."""
