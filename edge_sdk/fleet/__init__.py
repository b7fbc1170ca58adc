"""A job's devices, emulated against a running service: the real client, thousands to a process."""
