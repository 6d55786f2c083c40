"""bitsandbytes' optimizers run on MPS as on the CPU. Without bitsandbytes, torch's nearest one does."""

import gc
import io

import pytest
import torch

import mpsfix
import mpssim
import support
from loss.bare import error
from mpsfix.features.quantized import eight_bit_adam

KINDS = ["AdamW8bit", "Lion8bit", "AdEMAMix8bit", "RMSprop8bit", "AdamW32bit"]


def optimizer_for(name, weights):
    import bitsandbytes

    return getattr(bitsandbytes.optim, name)(weights, lr=1e-3)


def weight_on(device, shape=(300, 70)):
    return torch.nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device))


def moved(weight, optimizer, seeds=range(4)):
    start = weight.detach().cpu().clone()
    for seed in seeds:
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed + 1)).to(weight.device)
        optimizer.step()
    return weight.detach().cpu() - start


def model():
    return support.language_model(hidden_size=64, intermediate_size=128)


def train(model, optim, resume=None, **arguments):
    support.start_afresh()
    options = dict(optim=optim, learning_rate=1e-3, lr_scheduler_type="constant", per_device_train_batch_size=2)
    trainer = support.trainer(model, support.text_rows([12] * 2), **{**options, **arguments})
    trainer.train(resume)
    return trainer


@pytest.fixture
def small_pieces(monkeypatch):
    for home in ("mpsfix.features.quantized.update_pieces", "mpsfix.features.quantized.bitsandbytes"):
        monkeypatch.setattr(f"{home}.PIECE", 4096)


def test_stock_has_no_eight_bit_update():
    with pytest.raises(NotImplementedError, match="optimizer_update_8bit_blockwise"):
        moved(weight := weight_on("mps"), optimizer_for("AdamW8bit", [weight]))


@pytest.mark.parametrize("name", [*KINDS, "PagedAdamW8bit", "PagedLion8bit", "PagedAdEMAMix8bit"])
def test_the_steps_and_the_state_are_the_cpus(name, small_pieces):
    shape = (256, 70) if "AdEMAMix" in name else (300, 70)  # its own update needs whole blocks
    reference = optimizer_for(name.removeprefix("Paged"), [on_cpu := weight_on("cpu", shape)])
    expected = moved(on_cpu, reference)
    mpsfix.enable()
    optimizer = optimizer_for(name, [weight := weight_on("mps", shape)])
    assert error(moved(weight, optimizer), expected) < 0.01
    formats = (
        {key: (value.shape, value.dtype) for key, value in state.items() if torch.is_tensor(value)}
        for state in (optimizer.state[weight], reference.state[on_cpu])
    )
    assert next(formats) == next(formats)


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit"])
def test_no_float32_copy_of_a_large_weight_is_made(name, small_pieces):
    mpsfix.enable()
    weight = weight_on("mps", (512, 512))
    weight.grad = torch.ones_like(weight)
    optimizer = optimizer_for(name, [weight])
    optimizer.step()
    assert mpssim.stats().peak_live - mpssim.stats().live < weight.nbytes / 2


def test_a_checkpoint_from_the_cpu_resumes():
    reference = optimizer_for("AdamW8bit", [on_cpu := weight_on("cpu")])
    moved(on_cpu, reference)
    torch.save(reference.state_dict(), file := io.BytesIO())
    mpsfix.enable()
    optimizer = optimizer_for("AdamW8bit", [weight := torch.nn.Parameter(on_cpu.detach().to("mps"))])
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert error(moved(weight, optimizer, [7, 8]), moved(on_cpu, reference, [7, 8])) < 0.01


@pytest.mark.parametrize(
    ("asked", "written_by"), [("paged_adamw_8bit", "adamw_torch"), ("rmsprop_bnb_8bit", "rmsprop")]
)
def test_a_checkpoint_of_the_earlier_substitute_resumes(asked, written_by, said):
    """80ebb62 ran torch's optimizer in place of bitsandbytes'."""
    whole = support.weights(train(model(), written_by, max_steps=4, save_strategy="steps", save_steps=2).model)
    halfway = support.weights(type(model()).from_pretrained("out/checkpoint-2"))
    mpsfix.enable()
    resumed = train(model(), asked, "out/checkpoint-2", max_steps=4)
    assert error(support.weights(resumed.model) - halfway, whole - halfway) < 0.05
    assert torch.uint8 in {state["state1"].dtype for state in resumed.optimizer.state.values()}
    assert len(said("was converted")) == 1


def test_a_checkpoint_with_the_earlier_32_bit_state_resumes():
    """80ebb62 gave 32 bits to an optimizer that the script made itself."""
    mpsfix.enable()
    earlier = optimizer_for("AdamW32bit", [weight := weight_on("mps")])
    moved(weight, earlier)
    optimizer = optimizer_for("AdamW8bit", [twin := torch.nn.Parameter(weight.detach().clone())])
    optimizer.load_state_dict(earlier.state_dict())
    assert error(moved(twin, optimizer, [7, 8]), moved(weight, earlier, [7, 8])) < 0.01


@pytest.mark.parametrize("installed", [True, False], ids=["with bitsandbytes", "without"])
def test_float16_weights_learn(installed, request):
    expected = support.weights(train(model(), "adamw_torch").model) - (start := support.weights(model()))
    assert not support.weights(train(model().half(), "adamw_torch").model).isfinite().all()
    if not installed:
        request.getfixturevalue("without_bitsandbytes")
    mpsfix.enable()
    assert error(support.weights(train(model().half(), "adamw_8bit").model) - start, expected) < 0.1


def test_the_substitute_is_fused_and_says_what_to_install(without_bitsandbytes, said):
    mpsfix.enable()
    assert train(model(), "adamw_8bit").optimizer.defaults["fused"]
    assert len(said("pip install --upgrade bitsandbytes")) == 1


def test_a_trainer_that_makes_its_own_optimizer_gets_the_float16_substitute(without_bitsandbytes):
    mpsfix.enable()
    trainer = support.trainer(model().half(), support.text_rows([12]), optim="adamw_8bit")
    optimizer_class, options = type(trainer).get_optimizer_cls_and_kwargs(trainer.args)
    trainer.optimizer = optimizer_class(trainer.model.parameters(), **options)
    trainer.train()
    assert support.weights(trainer.model).isfinite().all()


@pytest.mark.simulated
def test_a_weight_of_little_more_than_a_piece_takes_no_more_than_in_stock(small_pieces):
    def peak():
        moved(weight := weight_on("mps", (72, 64)), optimizer_for("AdamW32bit", [weight]))
        return mpssim.stats().peak_live

    stock, fixed = support.stock_and_fixed(peak)
    assert fixed <= stock + 1024  # mpsfix tries the compiler on two numbers


def test_the_float16_substitute_resumes_exactly(without_bitsandbytes):
    mpsfix.enable()
    whole = train(model().half(), "adamw_8bit", max_steps=4, save_strategy="steps", save_steps=2).model
    resumed = train(model().half(), "adamw_8bit", "out/checkpoint-2", max_steps=4).model
    assert support.same_training(support.weights(resumed), support.weights(whole))


def test_the_substitute_resumes_from_state_that_was_stored_in_bfloat16(without_bitsandbytes):
    """The substitute of release 6a99bfd stored torch's own state."""
    mpsfix.enable()
    saving = dict(max_steps=4, save_strategy="steps", save_steps=2)
    whole = train(model().bfloat16(), "adamw_torch_fused", **saving).optimizer.state_dict()["state"]
    resumed = train(model().bfloat16(), "adamw_8bit", "out/checkpoint-2", max_steps=4).optimizer.state_dict()["state"]
    for key, state in resumed.items():
        assert (state["step"], state["exp_avg_sq"].dtype) == (4, torch.float32)
        assert error(state["exp_avg_sq"].cpu(), whole[key]["exp_avg_sq"].float().cpu()) < 0.05


def test_the_substitute_refuses_eight_bit_state(request):
    mpsfix.enable()
    train(model(), "adamw_8bit", save_strategy="steps", save_steps=2)
    request.getfixturevalue("without_bitsandbytes")
    with pytest.raises(mpsfix.MpsfixError, match="pip install --upgrade bitsandbytes"):
        train(model(), "adamw_8bit", "out/checkpoint-2", max_steps=4)


def adam_state(optimizer, weight):
    return [optimizer.state[weight][name].cpu() for name in ("state1", "state2", "absmax1", "absmax2")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adams_state_is_that_of_bitsandbytes_own_update_on_the_device(dtype, small_pieces, monkeypatch):
    def run():
        weight = torch.nn.Parameter(weight_on("mps", (256, 70)).detach().to(dtype))
        weight.grad_dtype = None
        optimizer = optimizer_for("AdamW8bit", [weight])
        return moved(weight, optimizer), adam_state(optimizer, weight)

    mpsfix.enable()
    change, state = run()
    assert mpsfix.status()["optimizers"].figures["eight_bit_adam_updates"] == 4
    monkeypatch.setattr(eight_bit_adam, "covers", lambda _: False)
    expected_change, expected = run()
    assert error(change, expected_change) < 0.001
    assert all((ours != theirs).float().mean() < 0.001 for ours, theirs in zip(state[:2], expected[:2], strict=True))
    torch.testing.assert_close(state[2:], expected[2:], rtol=1e-3, atol=0)


@pytest.mark.simulated
def test_an_adam_step_moves_under_250_bytes_for_each_weight_without_the_compiler():
    mpsfix.enable()
    moved(weight := weight_on("mps", (512, 512)), optimizer := optimizer_for("AdamW8bit", [weight]), [0])
    before = mpssim.stats().bytes_moved
    optimizer.step()
    assert mpssim.stats().bytes_moved - before < 250 * weight.numel()


def test_the_search_for_the_compiler_finds_the_same_indices():
    from bitsandbytes.functional import create_dynamic_map

    code = create_dynamic_map()
    moment = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)) ** 5
    moment[0], moment[1], moment[2] = 0, code, torch.cat([(code[:-1] + code[1:]) / 2, code[-1:]])
    with torch._dynamo.config.patch(disable=False):
        compiled = torch.compile(eight_bit_adam._quantized, backend="eager", fullgraph=True)(moment.clone(), code)
    assert torch.equal(compiled[0], eight_bit_adam._quantized(moment, code)[0])


@pytest.mark.parametrize("shape", [(64, 256), (70, 250)])
def test_a_weight_whose_gradient_stops_does_not_jump(shape):
    """Its variance is so far below its block's largest that the nearest 8-bit value is zero."""
    mpsfix.enable()
    optimizer = optimizer_for("AdamW8bit", [weight := weight_on("mps", shape)])
    moved(weight, optimizer, [0])
    start, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    optimizer.step()
    assert (weight - start).abs().max() < 0.01


def test_an_epsilon_from_numpy_and_an_empty_weight():
    import bitsandbytes
    import numpy as np

    mpsfix.enable()
    weight, empty = weight_on("mps", (64, 256)), weight_on("mps", (0, 256))
    empty.grad = torch.zeros_like(empty)
    groups = [{"params": [weight], "eps": np.array(1e-8)}, {"params": [empty]}]
    assert moved(weight, bitsandbytes.optim.AdamW8bit(groups, min_8bit_size=0)).abs().max() > 0


@pytest.mark.simulated
def test_nothing_stays_on_the_device_once_the_optimizer_is_gone():
    mpsfix.enable()
    before = mpssim.stats().live
    moved(weight := weight_on("mps", (64, 256)), optimizer_for("AdamW8bit", [weight]))
    del weight
    gc.collect()
    assert mpssim.stats().live == before
