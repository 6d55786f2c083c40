"""Measured training runs, shared by `mpsfix bench` and the project's benchmarks/."""
