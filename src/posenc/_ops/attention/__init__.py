"""Attention in which each query and each key has a position, in memory linear in length.

A call moves one way: `capped` splits near keys from far ones, `route` chooses how to run each piece, `plan` divides a
long one into blocks, and one of `kernels` computes each block. On a GPU `fused` takes a long one whole if it can.
`capped` then merges the pieces.
"""
