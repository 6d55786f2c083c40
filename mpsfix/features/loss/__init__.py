"""A language model's head and loss without its logits.

`defer` replaces the head's product. It returns lazy logits, `LazyLogits`. That tensor records views, casts, scales
and caps, computes a cross-entropy in chunks of labelled rows, and gets its values when anything else needs them.
"""
