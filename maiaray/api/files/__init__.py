"""The files that users give to commands: kernels, workloads and their own classes."""
