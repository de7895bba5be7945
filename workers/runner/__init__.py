"""What every device's runner shares: the plan of a step, the interface, and starting up.

The scheduler and the engine see only `plan` and `base`. `ranks` runs a plan on every rank of a
worker, and the other files are for the devices to use.
"""
