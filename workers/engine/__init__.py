"""The step loop, and its one assembly for a local engine and a served one."""
