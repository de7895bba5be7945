"""A file for each family of models: the keys of its config.json, and what it computes."""
