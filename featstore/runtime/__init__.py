"""The CUDA driver, and this process's place on the host."""
