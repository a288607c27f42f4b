"""A traced run of tensor operations: how it is made, fused and run again."""
