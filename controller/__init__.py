"""The fleet's prefix index, placement and membership, and the actors that run them.

Start with `state.py`, which takes workers' reports and answers gateways' questions. It keeps the
index (`index.py`) and has requests placed (`placement.py`) by the costs in `costs.py`.
"""
