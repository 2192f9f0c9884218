"""Measuring a causal model's loss and retrieval under each method."""
