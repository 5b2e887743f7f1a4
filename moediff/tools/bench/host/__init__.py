"""`moediff bench host`: what a training step costs the CPU that drives the GPU."""
