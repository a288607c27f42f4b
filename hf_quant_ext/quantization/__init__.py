"""The job: select layers, plan memory, solve, pack. It takes an `nn.Module`."""
