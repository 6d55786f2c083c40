"""The attention fix."""

from mpsfix.hooks.model_call import ModelCallFix, Order


class Attention(ModelCallFix):
    name = "attention"
    purpose = "long attention works in blocks"
    order = Order.ATTENTION
