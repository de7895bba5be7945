"""What every device's runner shares: the plan of a step, the interface, and starting up.

The scheduler and the engine see only `plan` and `base`. `build` and `diagnosis` stand above the
devices and choose one; the other files are for the devices to use.
"""
