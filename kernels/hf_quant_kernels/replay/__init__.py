"""Records a block's torch operations as a program that the C extension repeats."""
