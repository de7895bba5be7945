"""A file for each family of models, the operations that they are written in, and their weights."""
