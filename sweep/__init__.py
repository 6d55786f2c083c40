"""Finds the backbones of transformers that padding leaves unchanged, and writes mpsfix's list of them."""
