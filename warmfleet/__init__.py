"""A language-model serving cluster whose workers act as one prefix cache."""
