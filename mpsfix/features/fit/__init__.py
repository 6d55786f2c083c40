"""Keeps a training step within its memory budget, by computing layers again in the backward pass."""
