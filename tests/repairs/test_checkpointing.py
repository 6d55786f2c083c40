import pytest
import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import mpsfix
import support
from support import stock_and_fixed


def error_of(gradient):
    """How far checkpointing moves the gradient, and whether it leaves the generator where a plain pass does."""
    plain, next_plain = gradient(False), torch.rand(1, device="mps").item()
    checkpointed, next_checkpointed = gradient(True), torch.rand(1, device="mps").item()
    return float((plain - checkpointed).norm() / plain.norm()), next_plain == next_checkpointed


def assert_only_stock_is_wrong(gradient):
    (stock, _), (fixed, same_generator) = stock_and_fixed(lambda: error_of(gradient))
    assert stock > 0.05
    assert fixed < 1e-5
    assert same_generator


def gradients_of(model):
    torch.manual_seed(1)
    model(support.tokens(2, 8).to("mps"), labels=torch.tensor([0, 1], device="mps")).loss.backward()
    return torch.cat(
        [p.grad.flatten().cpu() for name, p in model.named_parameters() if "layer" in name and p.grad is not None]
    )


@pytest.mark.every_stack
def test_a_transformers_model():
    def gradient(checkpointing):
        model = support.classifier(hidden_dropout_prob=0.3).to("mps").train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        return gradients_of(model)

    assert_only_stock_is_wrong(gradient)


@pytest.mark.parametrize("reentrant", [True, False])
def test_each_step_draws_new_masks_and_replays_them_on_every_release(release, reentrant):
    mpsfix.enable()
    masks = []
    for _ in range(3):
        x = torch.ones(64, device="mps", requires_grad=True)
        y = checkpoint(lambda x: torch.nn.functional.dropout(x).square() / 2, x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, 2 * y)
        masks.append(tuple(y.tolist()))
    assert len(set(masks)) == 3


@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_dropout(reentrant):
    from peft import LoraConfig, get_peft_model

    def gradient(checkpointing):
        base = support.classifier(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        if checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return gradients_of(get_peft_model(base, LoraConfig(lora_dropout=0.3, task_type="SEQ_CLS")).to("mps").train())

    assert_only_stock_is_wrong(gradient)


@pytest.mark.parametrize(
    "call",
    [
        lambda layers, x: checkpoint(layers, x, use_reentrant=True),
        lambda layers, x: checkpoint(layers, x, use_reentrant=False),
        lambda layers, x: checkpoint(layers, input=x, use_reentrant=False),
        lambda layers, x: checkpoint(lambda y: checkpoint(layers, y, use_reentrant=False), x, use_reentrant=True),
        lambda layers, x: checkpoint_sequential(layers, 2, x, use_reentrant=False),
    ],
    ids=["reentrant", "non-reentrant", "keyword", "nested", "sequential"],
)
def test_direct_use_of_a_name_imported_earlier(call):
    def gradient(checkpointing):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(
            *(layer for _ in range(2) for layer in (torch.nn.Linear(8, 8), torch.nn.Dropout()))
        )
        x = torch.ones(4, 8, device="mps", requires_grad=True)
        layers.to("mps")
        (call(layers, x) if checkpointing else layers(x)).square().sum().backward()
        return x.grad.cpu()

    assert_only_stock_is_wrong(gradient)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_caller_can_still_decline_to_preserve_the_generator(reentrant):
    mpsfix.enable()
    x = torch.ones(64, device="mps", requires_grad=True)
    y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=reentrant, preserve_rng_state=False)
    y.sum().backward()
    assert not torch.equal(x.grad, y)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replay_that_draws_nothing_leaves_the_generator_alone(reentrant):
    def layer(x):
        states.append(generator.get_state())
        return x.sin()

    mpsfix.enable()
    generator = torch.mps._get_default_mps_generator()
    states, y = [], torch.ones(4, device="mps", requires_grad=True)
    y = checkpoint(layer, y, use_reentrant=reentrant)
    torch.rand(1, device="mps")
    now = torch.mps.get_rng_state()
    y.sum().backward()
    assert states[1].equal(now) and not states[0].equal(now)


def compiled_masks_agree(backend, compiles_the_checkpoint=True, dropout=0.5):
    def layer(x):
        return torch.nn.functional.dropout(x, dropout).square() / 2

    torch._dynamo.reset()
    x = torch.ones(64, device="mps", requires_grad=True)
    if compiles_the_checkpoint:
        y = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend=backend)(x)
    else:
        y = checkpoint(torch.compile(layer, backend=backend), x, use_reentrant=False)
    y.sum().backward()
    return torch.equal(x.grad, 2 * y)


def test_a_compiled_checkpoint():
    assert stock_and_fixed(lambda: compiled_masks_agree("eager")) == (False, True)


def test_a_backend_that_refuses_gets_advice_that_works(said):
    mpsfix.enable()
    with pytest.raises(AssertionError, match="Backend not supported") as caught:
        compiled_masks_agree("aot_eager")
    assert "Compile the layers" in str(getattr(caught.value, "__notes__", None) or said())
    assert compiled_masks_agree("aot_eager", compiles_the_checkpoint=False)
    assert compiled_masks_agree("aot_eager", dropout=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_function_that_draws_and_then_restores_the_generator(reentrant):
    def drop_without_a_trace(x):
        with torch.random.fork_rng([0], device_type="mps"):
            return torch.nn.functional.dropout(x, 0.5)

    def gradient_matches_the_output():
        x = torch.ones(64, device="mps", requires_grad=True)
        output = checkpoint(drop_without_a_trace, x, use_reentrant=reentrant)
        torch.rand(1, device="mps")
        output.sum().backward()
        return torch.equal(x.grad, output)

    assert stock_and_fixed(gradient_matches_the_output) == (False, True)
