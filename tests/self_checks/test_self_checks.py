"""Each rewrite is checked on the device before its first use, and stands aside if an operator there is wrong."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mpsfix
import mpssim
import support
from loss.bare import assert_same
from mpsfix.device import budget, mps
from mpsfix.features import self_checks
from mpsfix.features.fit import recomputation
from mpsfix.features.samples import Samples
from support import stock_and_fixed

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def train(lengths, dtype, frozen=False, **config):
    model = support.language_model(use_cache=False, **config).to("mps", dtype)
    if frozen:
        model.requires_grad_(False).model.embed_tokens.requires_grad_()
    for length in lengths:
        loss = model(**support.on_mps(support.collate(support.text_rows([length, length - 3])))).loss
        loss.backward()
    return [loss, model.model.embed_tokens.weight.grad]


def ragged_step(dtype):
    model = support.language_model(hidden_size=64).to(dtype)
    trainer = support.trainer(model, support.text_rows([250, 30, 20, 10]), max_steps=1, optim="sgd")
    return [torch.tensor(trainer.train().training_loss), support.weights(model)]


def tied_step(dtype):
    model = support.language_model(vocab_size=2**17, hidden_size=64, tie_word_embeddings=True).to(dtype)
    trainer = support.trainer(model, support.text_rows([6, 6]), max_steps=1, optim="sgd", learning_rate=1.0)
    return [torch.tensor(trainer.train().training_loss), model.lm_head.weight[:50]]


def wide_step(dtype):
    import peft

    model = support.language_model(use_cache=False, hidden_size=512).to("mps", dtype)
    model.enable_input_require_grads()
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(model, config).train()
    (loss := model(**support.on_mps(support.collate(support.text_rows([64, 64])))).loss).backward()
    return [loss, *(weight.grad for weight in model.parameters() if weight.requires_grad)]


def accumulated_step(dtype):
    model, rows = support.language_model(hidden_size=256).to(dtype), support.text_rows([60, 80, 70, 90] * 2)
    options = dict(max_steps=1, optim="sgd", per_device_train_batch_size=2, gradient_accumulation_steps=4)
    return [torch.tensor(support.trainer(model, rows, **options).train().training_loss), support.weights(model)]


def eight_bit_step(dtype):
    import bitsandbytes

    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(64, 64).to("mps", dtype))
    weight.grad = torch.randn(64, 64).to(weight)
    with torch.compiler.set_stance("force_eager"):
        bitsandbytes.optim.AdamW8bit([weight]).step()
    return [weight.detach()]


def long_attention(dtype):
    torch.manual_seed(0)
    query = torch.randn(1, 8, 520, 8).to("mps", dtype).requires_grad_()
    output = F.scaled_dot_product_attention(query, query, query, torch.ones(520, 520, device="mps").tril() > 0)
    return [output, *torch.autograd.grad(output, query, output)]


def recurrence(dtype):
    from transformers.models.qwen3_next import modeling_qwen3_next

    torch.manual_seed(0)
    values = torch.randn(1, 256, 4, 128).to("mps", dtype).requires_grad_()
    rates = torch.rand(1, 256, 4).to("mps", dtype)
    rule = modeling_qwen3_next.torch_chunk_gated_delta_rule
    output = rule(values, values, values, -rates, rates, use_qk_l2norm_in_kernel=True)[0]
    return [output, *torch.autograd.grad(output, values, output)]


def generation(dtype):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=0.1, init_lora_weights=False)
    # A float32 adapter on a float16 base would stay with PEFT.
    base = support.language_model(hidden_size=512).to("mps", dtype)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=dtype is not torch.float16).eval()
    options = dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    return list(model.generate(input_ids=support.tokens(1, 48).to("mps"), **options).logits)


def long_product(dtype):
    return [torch.ones(16, 32_767, dtype=dtype, device="mps") @ torch.ones(32_767, 16, dtype=dtype, device="mps")]


#: By rewrite: its fix, the figure that shows its use, and a small program that uses it.
USES = {
    "loss": ("loss", "losses_in_chunks", lambda dtype: train([140], dtype, vocab_size=32_000)),
    "tied_embedding": ("loss", "tied_lookups", tied_step),
    "attention": ("attention", "calls_in_blocks", long_attention),
    "recomputation": ("fit", "layers_recomputed", lambda dtype: train([64], dtype, num_hidden_layers=2)),
    "frozen_linear": ("fit", "frozen_inputs_freed", lambda dtype: train([128], dtype, True, intermediate_size=2048)),
    "padding": ("padding", "padded_positions", lambda dtype: train([40, 35], dtype)),
    "unpadding": ("unpadding", "positions_skipped", ragged_step),
    "merging": ("merging", "merged_calls", accumulated_step),
    "eight_bit_adam": ("optimizers", "eight_bit_adam_updates", eight_bit_step),
    "lean": ("lean", "calls", wide_step),
    "scans": ("scans", "calls", recurrence),
    "decoding": ("decoding", "lora_layers", generation),
    "products": ("products", "products_in_slices", long_product),
}


@pytest.fixture(params=self_checks.REWRITES)
def rewrite(request, monkeypatch):
    support.use_release("2.14", "M1" if request.param == "products" else "M4")
    if request.param == "recomputation":
        monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
    if request.param == "merging":  # Merged batches are large enough for `lean`, which has a check of its own.
        monkeypatch.setattr("mpsfix.features.thresholds.FEWEST_LEAN_ENTRIES", 2**30)
    return request.param


#: These two build on other fixes, so they are compared with a run in which only they are turned off.
TURNED_OFF = {
    "merging": ("mpsfix.features.thresholds.LARGEST_BATCH_TO_MERGE", 0),
    "eight_bit_adam": ("mpsfix.features.quantized.eight_bit_adam.covers", lambda _: False),
}


def without_and_with(rewrite, run, **settings):
    if rewrite not in TURNED_OFF:
        return stock_and_fixed(run, **settings)
    mpsfix.configure(**settings)
    mpsfix.enable()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(*TURNED_OFF[rewrite])
        without = run()
    mpsfix.disable()
    support.start_afresh()
    mpsfix.configure(**settings)
    mpsfix.enable()
    return without, run()


def was_used(rewrite):
    fix, figure, _ = USES[rewrite]
    return bool(mpsfix.status()[fix].figures.get(figure))


@pytest.fixture
def checks_run(monkeypatch):
    calls, run = [], self_checks.run
    monkeypatch.setattr(self_checks, "run", lambda *arguments: calls.append(arguments[:2]) or run(*arguments))
    return calls


def test_all_pass_on_a_sound_device(release):
    mpsfix.enable()  # which repairs the faults of old releases
    assert {fault for faults in self_checks.run_all().values() for fault in faults.values()} == {None}


@pytest.mark.simulated
def test_it_runs_once_for_each_dtype(rewrite, checks_run):
    mpsfix.enable()
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        USES[rewrite][2](dtype)
    assert was_used(rewrite)
    own = [check for check in checks_run if check[0] == rewrite or rewrite != "merging"]
    assert own == [(rewrite, torch.float32), (rewrite, torch.bfloat16)]


def test_under_autocast_it_checks_the_dtype_of_the_products(checks_run):
    mpsfix.enable()
    with torch.autocast("mps", torch.bfloat16):
        train([140], torch.float32, True, vocab_size=32_000, intermediate_size=2048)
    assert checks_run == [("frozen_linear", torch.bfloat16), ("loss", torch.bfloat16)]


def test_a_program_that_uses_no_rewrite_loads_no_check():
    code = """
        import sys, mpsfix, torch, transformers
        config = transformers.LlamaConfig(vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
        ids = torch.ones(2, 8, dtype=torch.long, device="mps")
        transformers.LlamaForCausalLM(config).to("mps")(ids, labels=ids).loss.backward()
        assert not [name for name in sys.modules if name.startswith("mpsfix.features.") and name.endswith(".check")]
    """
    support.python(code)


#: One that the rewrite needs. Stock needs most of them too, so it is wrong during the check alone.
OPERATORS = {
    "tied_embedding": "embedding_dense_backward",
    "loss": "expm1",
    "attention": "any",
    "recomputation": "sigmoid",
    "frozen_linear": "mm",
    "padding": "cat",
    "unpadding": "index",
    "merging": "zero",
    "eight_bit_adam": "amax",
    "lean": "addcmul",
    "scans": "cat",
    "decoding": "addmm",
    "products": "add",
}


@pytest.mark.simulated
def test_with_a_wrong_operator_it_stands_aside_and_says_so(rewrite, monkeypatch, said):
    def run_with_wrong_operator(*arguments, run=self_checks.run):
        if arguments[0] == rewrite:
            mpssim.make_wrong(OPERATORS[rewrite])
        fault = run(*arguments)
        mpssim.reset()
        return fault

    monkeypatch.setattr(self_checks, "run", run_with_wrong_operator)
    fix, _, program = USES[rewrite]
    assert_same(*without_and_with(rewrite, lambda: [*program(torch.float32), *program(torch.float32)], strict=False), 0)
    assert not was_used(rewrite)
    (message,) = said("the self-check of")
    assert f"{rewrite} failed in float32" in message and "mpsfix doctor" in message and "bug report" in message
    assert "self-check" in support.notes(fix)


@pytest.mark.simulated
def test_without_the_check_a_wrong_operator_would_spoil_the_gradients(monkeypatch):
    def run():
        mpssim.make_wrong("expm1")
        return USES["loss"][2](torch.float32)

    stock, checked = stock_and_fixed(run, strict=False)
    assert_same(checked, stock, 0)
    monkeypatch.setattr(self_checks, "run", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_same(stock_and_fixed(run)[1], stock, 0.01)


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operator_that_only_the_rewrite_needs_is_checked(rewrite, dtype, monkeypatch):
    def operators():
        USES[rewrite][2](dtype)
        return mpssim.operators()

    with monkeypatch.context() as patches:
        patches.setattr(self_checks, "run", lambda *_: None)
        stock, fixed = without_and_with(rewrite, operators)
    assert was_used(rewrite)
    mpsfix.disable()
    for operator in sorted(fixed - stock):
        mpssim.reset()
        mpssim.make_wrong(operator)
        assert self_checks.run(rewrite, dtype) or (rewrite == "merging" and self_checks.run("unpadding", dtype)), (
            operator
        )


@pytest.mark.simulated
def test_a_missing_operator_is_a_failure_too():
    mpssim.remove_op("aten::expm1")
    assert "NotImplementedError" in self_checks.run("loss", torch.float32)


@pytest.mark.simulated
def test_strict_mode_raises():
    mpsfix.enable()
    mpssim.make_wrong("expm1")
    with pytest.raises(RuntimeError, match="self-check of loss failed"):
        USES["loss"][2](torch.float32)


@pytest.mark.simulated
def test_a_failure_of_the_programs_own_work_reaches_the_program():
    mpssim.reset("2.16")
    mpssim.fail_at_next_wait()
    with pytest.raises(torch.AcceleratorError):
        self_checks.run("loss", torch.float32)


@pytest.mark.simulated
def test_while_another_thread_records_the_check_waits_for_a_later_call(monkeypatch):
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
    mpsfix.enable()
    with recomputation._recording:
        USES["recomputation"][2](torch.float32)
    assert not was_used("recomputation")
    USES["recomputation"][2](torch.float32)
    assert was_used("recomputation")


@pytest.mark.simulated
def test_it_leaves_the_peak_and_the_generators_as_they_would_be(rewrite, monkeypatch):
    def run():
        mpsfix.disable()
        support.start_afresh()
        mpsfix.enable()
        torch.manual_seed(0)
        USES[rewrite][2](torch.bfloat16)
        return mps.peak_live_bytes(), torch.get_rng_state().tolist(), mps.generator_state().tolist()

    checked = run()
    monkeypatch.setattr(self_checks, "run", lambda *_: None)
    assert checked == run()


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the program's mode saw {function}")


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        raise AssertionError(f"the program's mode saw {operator}")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


MODES = {
    "TorchFunctionMode": Functions,
    "TorchDispatchMode": Operators,
    "saved-tensor hooks": lambda: torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda _: 1 / 0),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("mps", torch.bfloat16),
    "autocast on the CPU": lambda: torch.autocast("cpu", torch.bfloat16),
    "default device": lambda: torch.device("mps"),
    "default dtype": lambda: default_dtype(torch.float64),
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_programs_modes_neither_see_it_nor_change_it(mode):
    def state():
        stacks = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return stacks, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("mps")

    with MODES[mode]():
        before = state()
        faults = [self_checks.run(rewrite, torch.float32) for rewrite in self_checks.REWRITES]
        assert state() == before
    assert not any(faults)


def test_a_first_use_inside_a_vectorized_jacobian():
    class Checking(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, grad: faults.append(self_checks.run("products", grad.dtype)) or grad)

    faults = []
    jacobian = torch.autograd.functional.jacobian(Checking.apply, torch.ones(3, device="mps"), vectorize=True)
    assert faults == [None] and torch.equal(jacobian.cpu(), torch.eye(3))


def test_a_first_use_while_autograds_thread_waits_for_it():
    x, faults = torch.ones(1, device="mps", requires_grad=True), []
    with ThreadPoolExecutor() as pool:
        x.register_hook(lambda _: faults.append(pool.submit(self_checks.run, "attention", torch.float32).result(30)))
        x.neg().backward()
    assert faults == [None]


def test_inference_starts_no_backward_pass_and_training_is_checked_later(monkeypatch):
    def attend(wants_gradient):
        query = torch.ones(1, 8, 1100, 8, device="mps", requires_grad=wants_gradient)
        F.scaled_dot_product_attention(query, query, query)
        return len(passes)

    support.use_release("2.14")
    passes, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *arguments: passes.append(1) or grad(*arguments))
    mpsfix.enable()
    assert attend(False) == 0 < attend(True) == attend(False)


@pytest.mark.simulated
@pytest.mark.parametrize("rewrite", ["padding", "unpadding"])
def test_a_training_run_checks_the_kernels_for_inference_too(rewrite):
    """DPO's reference pass wants no gradient, although the model is in training mode."""
    mpssim.reset("2.14")  # which has a fused kernel for inference alone
    mpssim.make_wrong("fused_attention")
    assert "off by" in self_checks.run(rewrite, torch.bfloat16, with_gradients=True)


def test_it_leaves_the_order_of_the_programs_backward_pass_alone():
    before = torch._C._autograd._get_sequence_nr()
    assert self_checks.run("lean", torch.float32) is None and torch._C._autograd._get_sequence_nr() == before


@pytest.mark.parametrize("rewrite", self_checks.REWRITES)
def test_it_does_not_rewind_what_another_thread_draws(rewrite, monkeypatch):
    drawn, expect = [], Samples.expect
    monkeypatch.setattr(Samples, "expect", lambda *given: drawn.append(torch.rand(1, device="mps")) or expect(*given))
    self_checks.run(rewrite, torch.float32)
    assert torch.rand(1, device="mps").item() not in torch.cat(drawn).tolist()


def test_it_is_not_run_through_the_programs_compiler(checks_run):
    from torch._dynamo import compiled_autograd

    support.use_release("2.14")
    mpsfix.enable()
    query = torch.ones(1, 8, 520, 8, device="mps", requires_grad=True)
    with compiled_autograd._enable(lambda graph: 1 / 0):
        F.scaled_dot_product_attention(query, query, query)
    assert not checks_run


def test_it_does_not_call_an_attention_that_the_program_has_replaced(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *_, **__: 1 / 0)
    assert self_checks.run("padding", torch.float32) is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_use_inside_a_checkpoint(reentrant):
    """The reentrant kind first wants a gradient, and so the rewrite, during backward."""

    def run():
        torch.manual_seed(0)
        query = torch.randn(1, 8, 520, 8).to("mps").requires_grad_()
        checkpoint(F.scaled_dot_product_attention, query, query, query, use_reentrant=reentrant).sin().sum().backward()
        return [query.grad]

    support.use_release("2.14")
    assert_same(*stock_and_fixed(run))
    assert was_used("attention") or not support.SIMULATED


@pytest.mark.simulated
def test_it_leaves_no_tensor_for_the_garbage_collector():
    gc.disable()
    try:
        before = mpssim.stats().live
        self_checks.run_all()
        assert mpssim.stats().live <= before
    finally:
        gc.enable()
