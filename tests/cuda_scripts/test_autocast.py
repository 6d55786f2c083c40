"""Autocast follows the device in use."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpsfix
import support
from support import stock_and_fixed

pytestmark = pytest.mark.filterwarnings("ignore")
BF16, FP32 = torch.bfloat16, torch.float32


def product(dtype=FP32):
    return (torch.ones(2, 2, device="mps", dtype=dtype) @ torch.ones(2, 2, device="mps")).dtype


def redirect():
    mpsfix.enable()
    torch.ones(1).cuda()


GUARDS = {
    "cpu": lambda: torch.autocast("cpu", enabled=False),
    "cuda": lambda: torch.autocast(device_type="cuda", enabled=False),
    "torch.cuda.amp": lambda: torch.cuda.amp.autocast(enabled=False),
    "torch.cpu.amp": lambda: torch.cpu.amp.autocast(enabled=False),
    "float32": lambda: torch.autocast("cuda", FP32),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_float32_block_for_another_device_holds_on_mps(name, said):
    def run():
        decorated = GUARDS[name]()(product)
        with torch.autocast("mps", BF16):
            with GUARDS[name]():
                inside = product(), torch.is_autocast_enabled("cuda")
            return inside, decorated(), product()

    assert stock_and_fixed(run) == (((BF16, False), BF16, BF16), ((FP32, False), FP32, BF16))
    assert not said("MPSFIX_SKIP")


def test_blocks_that_ask_for_half_precision_work_as_in_stock():
    older = torch.autocast("cuda", BF16)

    def run():
        with torch.autocast("mps", BF16), older, torch.autocast("cuda"):
            on_mps = product(), torch.is_autocast_enabled("cuda")
        with torch.autocast("cpu", enabled=False), torch.autocast("cpu"):
            return on_mps, (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    assert stock_and_fixed(run) == (((BF16, False), BF16),) * 2


def test_a_decorator_from_before_mpsfix_serves_recursion_and_threads():
    def in_thread():
        descend(0)
        seen.append(product())

    @torch.autocast("cpu", enabled=False)
    def descend(depth):
        if depth:
            (thread := threading.Thread(target=in_thread)).start()
            thread.join()
        return descend(depth - 1) if depth else product()

    seen = []
    mpsfix.enable()
    with torch.autocast("mps", BF16):
        assert (descend(1), seen, product()) == (FP32, [FP32], BF16)


@pytest.mark.every_stack
@pytest.mark.skipif(support.TRANSFORMERS < (4, 44), reason="the rotary embedding belongs to each layer")
def test_rotary_angles_are_exact():
    rotary, positions = support.language_model().model.rotary_emb, torch.arange(2048)[None]
    exact = rotary(torch.zeros(1), positions)[0]

    def error():
        with torch.autocast("mps", BF16):
            return (rotary.to("mps")(torch.zeros(1, device="mps"), positions.to("mps"))[0].cpu() - exact).abs().max()

    stock, fixed = stock_and_fixed(error)
    assert fixed < 1e-3 and (stock > 0.5) == (support.TRANSFORMERS < (5, 18))


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_guards_hold_in_transformers_helper_and_in_compiled_code(backend):
    from transformers.utils import generic

    with torch.autocast("mps"):
        if backend == "aot_eager" and not torch._C._is_any_autocast_enabled():
            pytest.skip('this torch runs the compiled graph under autocast, even a block that names "mps"')

    def products(x, made_before):
        with torch.autocast("cpu", enabled=False):
            first = x @ x
        with generic.maybe_autocast(device_type="cpu", enabled=False):
            second = x @ x
        with made_before:
            third = x @ x
        return first, second, third, x @ x

    def run():
        torch._dynamo.reset()
        function = torch.compile(products, backend=backend, fullgraph=True) if backend else products
        with torch.autocast("mps", BF16):
            return [one.dtype for one in function(torch.ones(2, 2, device="mps"), GUARDS["cpu"]())]

    assert stock_and_fixed(run) == ([BF16] * 4, [FP32, FP32, FP32, BF16])


@pytest.mark.parametrize("device", ["mps", "cuda"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoints_replay_has_the_dtypes_of_its_first_pass(use_reentrant, device):
    def layer(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        seen.append((exact.dtype, product(), torch.is_autocast_enabled("cuda")))
        return exact @ x

    seen = []
    mpsfix.enable()
    x = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device, BF16):
        output = checkpoint(layer, x, use_reentrant=use_reentrant)
    output.sum().backward()
    assert seen == [(FP32, BF16, device == "cuda")] * 2


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_queries_follow_a_redirected_autocast(device):
    redirect()
    with torch.autocast(device, BF16):
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda") and product() == BF16
        assert torch.get_autocast_dtype("cuda") == torch.get_autocast_gpu_dtype() == BF16
        with torch.autocast("cuda", FP32):
            assert product(BF16) == FP32
    assert (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda"), product()) == (False, torch.float16, FP32)


@pytest.mark.parametrize(
    ("device", "cast_inputs", "expected"),
    [("cuda", None, BF16), ("cuda", FP32, FP32), ("cuda", torch.float16, torch.float16), ("mps", FP32, FP32)],
)
def test_custom_functions(device, cast_inputs, expected):
    mpsfix.enable()

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast_inputs)
        def forward(context, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(context, gradient):
            seen.append(product())
            return gradient

    seen, x = [], torch.ones(2, 2, device=device, dtype=BF16, requires_grad=True)
    with torch.autocast(device, BF16):
        output = Square.apply(x)
    output.sum().backward()
    assert (output.dtype, seen) == (expected, [FP32 if cast_inputs else BF16])


def test_a_block_in_which_the_script_first_says_cuda(said):
    mpsfix.enable()
    with torch.autocast("cuda", BF16):
        assert nn.Linear(2, 2).cuda()(torch.ones(2).cuda()).dtype == BF16
    assert product() == FP32 and not said("is off")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_gets_a_redirected_autocast(backend):
    def squares(x):
        with torch.autocast("cuda", BF16):
            first = x @ x
        with made_early:
            return first, x @ x

    mpsfix.enable()
    made_early = torch.autocast("cuda", BF16)
    torch._dynamo.reset()
    results = torch.compile(squares, backend=backend, fullgraph=True)(torch.ones(2, 2).cuda())
    assert [one.dtype for one in results] == [BF16] * 2


@pytest.mark.parametrize("setting", ["auto", "cuda"])
def test_a_script_on_mps_whose_autocast_names_cuda(setting, said):
    def run():
        scaler = torch.amp.GradScaler("cuda")
        with torch.autocast("cuda", BF16):
            return product(), scaler.is_enabled()

    stock, fixed = stock_and_fixed(run, device=setting)
    assert stock == (FP32, False) and fixed == (stock if setting == "auto" else (BF16, True))
    assert len(said("set MPSFIX_DEVICE=cuda")) == (setting == "auto")


def test_a_block_for_cuda_undoes_the_float32_block_around_it():
    mpsfix.enable()
    with torch.autocast("mps", BF16), GUARDS["cuda"]():
        with torch.autocast("cuda", BF16):
            assert product(BF16) == BF16
        assert product() == FP32


def test_custom_bwd_for_cuda_leaves_the_autocast_of_mps_on():
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(context, x):
            context.save_for_backward(x)
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(context, grad):
            return grad @ context.saved_tensors[0]

    def run():
        x = torch.ones(2, 2, device="mps", requires_grad=True)
        with torch.autocast("mps", BF16):
            Product.apply(x).sum().backward()
        return x.grad.tolist()

    assert stock_and_fixed(run) == ([[2, 2]] * 2,) * 2


def test_mixed_dtypes_in_a_float32_block_get_advice(said):
    mpsfix.enable()
    with pytest.raises(RuntimeError, match="same dtype") as caught, torch.autocast("mps", BF16), GUARDS["cpu"]():
        product(BF16)
    assert "`.float()`" in str(getattr(caught.value, "__notes__", None) or said())
