"""The Llama family: its weights, their split over ranks, and the model in torch."""
