"""Reading a buffer. Every call gets a `Plan` from a `Sampler` and runs it: start at `plan.py`."""
