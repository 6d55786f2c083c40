"""Trainer's count of flops and each module's mode are stock's, without slow walks over the model for each batch."""

import pytest
import torch
import transformers

import support
from support import stock_and_fixed

pytestmark = pytest.mark.every_stack


def test_the_weights_are_named_once_in_a_run():
    def run():
        model, walks = support.language_model(), []
        stock_walk = model.named_modules
        trainer = support.trainer(model, support.text_rows([9] * 8), per_device_train_batch_size=1, max_steps=6)
        count_flops = trainer.floating_point_ops

        def counting(inputs):
            model.named_modules = lambda *args, **kwargs: walks.append(1) or stock_walk(*args, **kwargs)
            try:
                return count_flops(inputs)
            finally:
                del model.named_modules

        trainer.floating_point_ops = counting
        trainer.train()
        return trainer.state.total_flos, len(walks)

    stock, fixed = stock_and_fixed(run)
    assert fixed[0] == stock[0] > 0 and 6 * fixed[1] == stock[1] > 0


def test_a_weight_that_is_added_during_the_run_is_counted():
    class Grows(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, model, **_):
            model.model.register_parameter(f"added_{state.global_step}", torch.nn.Parameter(torch.zeros(100)))

    def run():
        parts = {"callbacks": [Grows()]}
        trainer = support.trainer(support.language_model(), support.text_rows([9] * 8), with_trainer=parts, max_steps=3)
        trainer.train()
        return trainer.state.total_flos

    stock, fixed = stock_and_fixed(run)
    assert fixed == stock


def test_a_model_that_trains_is_not_set_to_train_again(monkeypatch):
    def noting(module, name, value):
        settings.extend([name] * (name == "training"))
        set_attribute(module, name, value)

    def run():
        trainer = support.trainer(support.language_model(), support.text_rows([9] * 8), max_steps=4)
        settings.clear()
        trainer.train()
        return len(settings)

    settings, set_attribute = [], torch.nn.Module.__setattr__
    monkeypatch.setattr(torch.nn.Module, "__setattr__", noting)
    stock, fixed = stock_and_fixed(run)
    assert fixed < stock / 3


@pytest.mark.parametrize("way", ["a callback", "a subclass"])
def test_a_mode_that_the_program_changes_is_set_as_in_stock(way):
    class Counts(torch.nn.Identity):
        def train(self, mode=True):
            seen.append(mode)
            return super().train(mode)

    class Evaluates(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, model, **_):
            seen.append(model.model.norm.training)
            model.model.norm.eval()

    def run():
        seen.clear()
        model, parts = support.language_model(), {"callbacks": [Evaluates()] * (way == "a callback")}
        model.model.extra = Counts() if way == "a subclass" else None
        support.trainer(model, support.text_rows([9] * 8), with_trainer=parts, max_steps=3).train()
        return list(seen)

    seen = []
    stock, fixed = stock_and_fixed(run)
    assert fixed == stock and len(stock) >= 3 and all(stock)


def test_layers_that_come_to_share_their_weights_are_counted_once():
    class Shares(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, model, **_):
            model.model.layers[1].mlp = model.model.layers[0].mlp

    def run():
        model, parts = support.language_model(num_hidden_layers=2), {"callbacks": [Shares()]}
        trainer = support.trainer(model, support.text_rows([9] * 8), with_trainer=parts, max_steps=3)
        trainer.train()
        return trainer.state.total_flos

    stock, fixed = stock_and_fixed(run)
    assert fixed == stock
