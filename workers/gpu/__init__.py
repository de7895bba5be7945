"""The GPU: Triton kernels, flash-attn, CUDA graphs, and what starts a rank on one."""
