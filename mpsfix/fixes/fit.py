"""The fit fix."""

from mpsfix.hooks.model_call import ModelCallFix, Order


class Fit(ModelCallFix):
    name = "fit"
    purpose = "recomputes as few layers as the memory budget needs"
    order = Order.FIT
