"""Attention over the paged pool in torch: one interface, and the back ends behind it."""
