"""The loss fix."""

from mpsfix.hooks.model_call import ModelCallFix, Order


class Loss(ModelCallFix):
    name = "loss"
    purpose = "a language model's loss never builds the logits"
    order = Order.LOSS
