"""The padding fix."""

from mpsfix.hooks.model_call import ModelCallFix, Order


class Padding(ModelCallFix):
    name = "padding"
    purpose = "rounds varying lengths up to a few, in backbones where that changes nothing"
    order = Order.PADDING
