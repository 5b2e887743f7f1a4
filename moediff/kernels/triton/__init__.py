"""The Triton backend. Kernels compute in fp32, form addresses in int64 and use no atomics."""
