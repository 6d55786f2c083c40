"""The fixes that let a script written for CUDA run on a Mac. See docs/development/cuda.md."""
