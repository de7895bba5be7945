"""The frozen values that gateways, workers and the controller send each other."""
