"""The ways to compute one block: SDPA, the flash kernel of the CPU, FlexAttention, and plain matmuls."""
