"""Implementations of the sinusoid and the rotation that write into a given output. `backends.py` chooses one."""
