"""The CPU runner: compiled vector kernels, and the program that strings them into a model step."""
