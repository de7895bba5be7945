"""The fleet's prefix index, placement and membership, and the actors that run them."""
