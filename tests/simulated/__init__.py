"""Stand-ins for a GPU: a torch device named "sim", and the CUDA kernels' source run on the host."""
