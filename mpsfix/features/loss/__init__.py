"""A language model's head and loss without its logits.

`defer` stands in for the head's product. It returns `DeferredLogits`, a tensor that notes views, casts, scales and
caps, computes a cross-entropy in chunks of labelled rows, and gets its numbers when anything else needs them.
"""
