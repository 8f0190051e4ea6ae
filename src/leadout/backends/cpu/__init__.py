"""C++ kernels that compute straight from packed weights. The sources are in `csrc`."""
