"""The three ways to compute one block: SDPA, the flash kernel of the CPU, and plain matmuls."""
