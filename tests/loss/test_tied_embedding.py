"""An embedding that shares the head's weight adds its rows to the head's gradient."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import mpsfix
import mpssim
import support
from loss.bare import error
from mpsfix.features.loss import tied_embedding
from support import stock_and_fixed

TIED = dict(vocab_size=4096, hidden_size=256, tie_word_embeddings=True, use_cache=False, max_position_embeddings=64)


@pytest.fixture(autouse=True)
def small_weights_count(lower_thresholds):
    lower_thresholds("tied_embedding")


def step(model, lengths=(9, 7), **arguments):
    start = support.weights(model)
    options = dict(optim="sgd", learning_rate=1.0, max_steps=1, max_grad_norm=0, **arguments)
    support.trainer(model, support.text_rows(lengths), **options).train()
    return support.weights(model) - start, mpssim.stats().peak_live if support.SIMULATED else 0


def lookups():
    return mpsfix.status()["loss"].figures.get("tied_lookups", 0)


@pytest.mark.simulated
@pytest.mark.parametrize("lengths", [(9, 7), (30, 20)], ids=["whole logits", "chunks"])
def test_the_peak_has_one_gradient_of_the_weight_less(lengths):
    stock, fixed = stock_and_fixed(lambda: step(support.language_model(**TIED), lengths))
    assert error(fixed[0], stock[0]) < 1e-5 and fixed[1] < stock[1] - 0.8 * 4096 * 256 * 4


def test_an_encoder_and_a_decoder_that_share_it():
    stock, fixed = stock_and_fixed(lambda: step(support.translator(vocab_size=4096)))
    assert error(fixed[0], stock[0]) < 1e-5 and lookups() == 2


def test_a_loss_with_a_second_term_is_left_alone():
    class Regularized(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model, *args, **kwargs) + model.lm_head.weight.norm()

    mpsfix.enable()
    plain = support.trainer(support.language_model(**TIED), support.text_rows([9]))
    Regularized(plain.model, plain.args, support.collate, plain.train_dataset).train()
    assert not lookups()


def test_a_weight_that_a_hook_replaces_after_the_lookup():
    def run():
        model = support.language_model(**TIED)
        weight = model.lm_head.weight
        model.model.norm.register_forward_hook(lambda *_: setattr(weight, "data", weight.detach() * 2))
        return step(model)

    stock, fixed = stock_and_fixed(run)
    assert error(fixed[0], stock[0]) < 1e-5 and lookups()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"create_graph": True}, {"retain_graph": True}], ids=str)
@pytest.mark.parametrize("uses_head", [True, False])
def test_the_gradient_is_torchs(dtype, options, uses_head):
    weight = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)).to("mps", dtype).requires_grad_()
    ids = support.tokens(4, 30).to("mps")

    def gradient(rows, head):
        loss = (F.linear(rows, head) if uses_head else rows).square().sum()
        return [torch.autograd.grad(loss, weight, **options)[0] for _ in range(1 + bool(options))][-1]

    padding = int(ids[0, 0])
    found, expected = (
        gradient(*tied_embedding.look_up(ids, weight, padding)),
        gradient(F.embedding(ids, weight, padding), weight),
    )
    # Metal adds the rows of a repeated id in any order, so the bits may differ.
    assert (found - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm()
