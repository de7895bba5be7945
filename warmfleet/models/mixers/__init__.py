"""The kinds of mixers that have files of their own: their shapes, specs and tensors."""
