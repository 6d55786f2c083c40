"""Programs that would notice a lean layer get the library's own."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import mpsfix
import mpssim
import support
from lean.models import batch, decoder, gradients, lean_calls, step, with_lora
from loss.bare import assert_same
from mpsfix.device import budget
from mpsfix.features.lean import rotary
from support import stock_and_fixed

pytestmark = pytest.mark.filterwarnings("ignore")
PARTS = [
    "input_layernorm",
    "mlp",
    "mlp.act_fn",
    "mlp.down_proj",
    "mlp.down_proj.lora_A.default",
    "self_attn.v_proj.lora_B.default",
    "self_attn.v_proj.lora_dropout.default",
    "self_attn.v_proj.base_layer",
]


def part_of(model, name):
    return model.get_base_model().model.layers[1].get_submodule(name)


def subclass(module):
    def forward(self, hidden):
        return base.forward(self, hidden) * 1.5

    base = type(module)
    module.__class__ = type("Own", (base,), {"forward": forward})


CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda _, inputs, output: output * 1.5),
    "hook on inputs": lambda module: module.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1.5),
    "backward hook": lambda module: module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 1.5,)),
    "forward": lambda module: setattr(module, "forward", lambda x, old=module.forward: old(x) * 1.5),
    "subclass": subclass,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", PARTS)
def test_a_part_that_is_hooked_subclassed_or_replaced(name, change):
    def run():
        model = with_lora(decoder())
        CHANGES[change](part_of(model, name))
        return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)
    assert lean_calls()


def two_adapters(model):
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])


ADAPTERS = {
    "two": (two_adapters, {}),
    "disabled": (lambda model: model.base_model.disable_adapter_layers(), {}),
    "merged": (lambda model: model.merge_adapter(), {}),
    "DoRA": (None, dict(use_dora=True)),
    "with a bias": (None, dict(lora_bias=True)),
    "rsLoRA, with the base's biases trained": (None, dict(use_rslora=True, bias="all")),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_other_adapters(case):
    def run():
        prepare, options = ADAPTERS[case]
        model = with_lora(decoder(attention_bias=True, mlp_bias=True), **options)
        prepare and prepare(model)
        model.get_input_embeddings().requires_grad_()
        return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)


def test_a_replaced_rotate_half(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert_same(*stock_and_fixed(lambda: step(decoder())), 1e-5)


def test_rotate_half_replaced_after_the_first_step(monkeypatch):
    def run():
        step(model := decoder())
        with monkeypatch.context() as patches:
            patches.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
            return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)
    assert "rotate_half is replaced" in support.notes("lean")


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_hook_during_only_one_pass_of_a_checkpoint(hooked_in):
    def run():
        model = with_lora(decoder())
        model.activation_checkpointing_enable({"use_reentrant": False})
        part = part_of(model, "self_attn.v_proj.lora_A.default")
        handle = part.register_forward_hook(lambda *_: None) if hooked_in == "forward" else None
        loss = model(**batch()).loss
        handle.remove() if handle else part.register_forward_hook(lambda *_: None)
        loss.backward()
        return [gradients(model)]

    assert_same(*stock_and_fixed(run), 1e-5)


def test_hidden_states_that_are_changed_in_place_before_backward():
    """In half precision stock saves copies of them."""

    def run():
        model = with_lora(decoder(dtype=torch.bfloat16))
        kept = []
        first = model.get_base_model().model.layers[0]
        first.input_layernorm.register_forward_hook(lambda _, inputs, output: kept.append(output))
        outputs = model(**batch(), output_hidden_states=True)
        for hidden in (*outputs.hidden_states[:-1], *kept):
            hidden.detach().zero_()
        outputs.loss.backward()
        return [gradients(model)]

    assert_same(*stock_and_fixed(run), 0.05)


@pytest.mark.parametrize("taken", ["before the layer", "after the layer", "by assignment"])
@pytest.mark.parametrize("way", ["kept", "recomputed by fit", "checkpointed", "with a second derivative"])
def test_a_loras_input_is_changed_through_data(way, taken, monkeypatch):
    """Stock keeps a float32 copy, which the write does not reach."""
    import peft

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            hidden = self.first(x)
            alias = hidden.data if taken == "before the layer" else None
            output = self.second(hidden)
            if taken == "by assignment":
                hidden.data = hidden.detach().relu()
            else:
                (hidden.data if alias is None else alias).clamp_(min=0)
            return output.sin()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])

        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False) if way == "checkpointed" else block(x)
            return x

    def run():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["first", "second"], init_lora_weights=False, lora_alpha=2)
        model = peft.get_peft_model(Net().to("mps", torch.bfloat16), config)
        loss = model(torch.randn(512, 64).to("mps", torch.bfloat16)).float().square().mean()
        if way == "with a second derivative":
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            loss = sum(one.square().sum() for one in torch.autograd.grad(loss, trained, create_graph=True))
        loss.backward()
        return [gradients(model)]

    if way == "recomputed by fit":
        monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
    assert_same(*stock_and_fixed(run), 0.03)
    assert lean_calls()


@pytest.mark.simulated
def test_the_copy_of_an_input_whose_data_is_read_goes_with_the_backward_pass():
    def held_with_the_loss():
        model, inputs = with_lora(decoder(dtype=torch.bfloat16)), []
        part_of(model, "input_layernorm").register_forward_hook(lambda *parts: inputs.append(parts[-1]))
        loss = model(**batch()).loss
        inputs.pop().data.abs().max()
        loss.backward()
        return mpssim.stats().live

    stock, fixed = stock_and_fixed(held_with_the_loss)
    assert fixed <= stock and lean_calls()


def test_inference_and_generation_are_left_alone():
    def run():
        model = with_lora(decoder(dtype=torch.bfloat16)).eval()
        with torch.no_grad():
            return [model(**batch()).logits, model.train().generate(batch()["input_ids"][:1], max_new_tokens=2)]

    stock, fixed = stock_and_fixed(run)
    assert all(map(torch.equal, stock, fixed)) and not lean_calls()


def test_a_trained_model_pickles_and_the_patches_go_again():
    forward = modeling_llama.LlamaMLP.forward
    mpsfix.enable()
    model = with_lora(decoder())
    expected = step(model)
    assert modeling_llama.LlamaMLP.forward is not forward
    assert_same(step(pickle.loads(pickle.dumps(model)))[:1], expected[:1], 0)
    mpsfix.disable()
    assert modeling_llama.LlamaMLP.forward is forward


@support.needs_torchscript
def test_a_norm_can_still_be_scripted():
    mpsfix.enable()
    step(model := decoder())
    hidden = torch.randn(2, 64, device="mps")
    assert torch.equal(torch.jit.script(model.model.norm)(hidden), model.model.norm(hidden))


def test_its_own_failure_in_the_middle_of_a_checkpointed_step(monkeypatch, said):
    rotate, calls = rotary.rotate, []

    def failing(*arguments):
        calls.append(1)
        return rotate(*arguments) if len(calls) != 2 else 1 / 0

    def run():
        model = with_lora(decoder(num_hidden_layers=3))
        model.activation_checkpointing_enable({"use_reentrant": False})
        return step(model)

    monkeypatch.setattr(rotary, "rotate", failing)
    assert_same(*stock_and_fixed(run, strict=False), 1e-5)
    assert said("the lean fix is off")


def test_an_error_of_the_programs_leaves_it_on():
    mpsfix.configure(strict=False)
    mpsfix.enable()
    model = with_lora(decoder())
    part_of(model, "self_attn.v_proj").lora_A["default"] = nn.Linear(7, 4, bias=False, device="mps")
    with pytest.raises(RuntimeError):
        step(model)
    assert mpsfix.status()["lean"].state == "active"


def reentrant(model):
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    return model


def only(model, name):
    model.requires_grad_(False).get_submodule(name).requires_grad_()
    return model


def with_hidden_states(model):
    model.config.output_hidden_states = True
    return model


LITTLE_TO_SAVE = {
    "reentrant checkpoints": lambda model: with_lora(reentrant(model)),
    "reentrant checkpoints and dropout": lambda model: with_lora(reentrant(model), lora_dropout=0.1),
    "the last layer": lambda model: only(model, "model.layers.1"),
    "the last attention": lambda model: only(model, "model.layers.1.self_attn"),
    "a LoRA in the last layer": lambda model: with_lora(model, target_modules=r".*layers\.1.*_proj"),
    "the last projection": lambda model: only(model, "model.layers.1.mlp.down_proj"),
    "the head": lambda model: only(model, "lm_head"),
    "hidden states that are kept": lambda model: only(with_hidden_states(model), "model.embed_tokens"),
}


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", LITTLE_TO_SAVE)
def test_a_step_with_little_to_save_takes_no_more_memory(case, dtype):
    def run():
        step(LITTLE_TO_SAVE[case](decoder(dtype=dtype, intermediate_size=512)))
        return mpssim.stats().peak_live

    stock, fixed = stock_and_fixed(run, skip="fit")
    assert fixed <= stock + 4 * 4 * batch()["input_ids"].numel()  # a LoRA's gradient of rank 4 lives a little longer


def test_a_loras_result_is_no_view():
    def run():
        return [with_lora(decoder(), target_modules=["lm_head"])(**batch()).logits.detach_()]

    assert_same(*stock_and_fixed(run), 1e-5)


def test_an_activation_that_is_a_plain_function():
    def run():
        mlp = (model := decoder()).model.layers[0].mlp
        del mlp.act_fn
        mlp.act_fn = torch.nn.functional.gelu
        return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)


CHANGED_NORMS = {
    "a new attribute": "return self.weight * hidden.tanh() * getattr(self, 'multiplier', 1)",
    "a new branch": "return self.weight * (hidden if hidden.dtype is torch.float32 else hidden.float())",
}


@pytest.mark.parametrize("change", CHANGED_NORMS)
def test_a_class_whose_code_a_later_release_has_changed(change, monkeypatch):
    """The new code is compiled in the library's own module, as it would be in that release."""
    source = f"def forward(self, hidden):\n    {CHANGED_NORMS[change]}"
    exec(source, vars(modeling_llama), made := {})
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", made["forward"])
    assert_same(*stock_and_fixed(lambda: step(decoder())))
    assert lean_calls() > 0 and modeling_llama.LlamaRMSNorm.forward is made["forward"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_whole_model_with_a_hook_in_only_its_first_pass(reentrant):
    """The first call lets `padding` round the second one's length up."""

    def run():
        model, outputs = decoder(attention_dropout=0.3 * reentrant, attn_implementation="eager"), []
        step(model)
        embedded = model.model.embed_tokens(support.tokens(2, 89).to("mps")).detach().requires_grad_()

        def call(embedded):
            torch.manual_seed(3)
            outputs.append(model.model(inputs_embeds=embedded).last_hidden_state)
            return outputs[-1]

        model.zero_grad()
        with model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None):
            hidden = checkpoint(call, embedded, use_reentrant=reentrant)
        hidden[..., 0].square().mean().backward()
        assert torch.equal(outputs[0], outputs[-1])
        return [gradients(model)]

    assert_same(*stock_and_fixed(run), 1e-5)
    assert all("a gradient checkpoint holds" in support.notes(fix) for fix in ("lean", "padding"))


@pytest.mark.parametrize("hooked_call", ["first", "second"])
def test_a_module_that_runs_twice_in_a_checkpoint_and_is_hooked_once(hooked_call):
    def run():
        model = decoder()
        model.activation_checkpointing_enable({"use_reentrant": False})
        layer = model.model.layers[0]
        norm = layer.post_attention_layernorm = layer.input_layernorm
        if hooked_call == "first":
            handle = norm.register_forward_hook(lambda *_: handle.remove())
        else:
            layer.self_attn.register_forward_hook(lambda *_: norm.register_forward_hook(lambda *_: None) and None)
        return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)


class Tanh:
    def __call__(self, hidden):
        return hidden.tanh()


def _second_norm(model):
    return model.get_base_model().model.layers[1].input_layernorm


#: The oldest releases of transformers lack this module, so it is imported late.
COHERE = "transformers.models.cohere.modeling_cohere"
#: Each gives the arguments of `setattr`. Most use only the libraries' code, in a place where it does not belong.
SWAPS = {
    "F.silu": lambda model: (torch.nn.functional, "silu", torch.nn.functional.mish),
    "an activation's forward": lambda model: (type(part_of(model, "mlp.act_fn")), "forward", nn.Tanh.forward),
    "rotate_half": lambda model: (modeling_llama, "rotate_half", importlib.import_module(COHERE).rotate_half),
    "a decorated forward": lambda model: (mlp := modeling_llama.LlamaMLP, "forward", torch.no_grad()(mlp.forward)),
    "Linear's call": lambda model: (nn.Linear, "__call__", lambda self, x: nn.Module.__call__(self, x.clamp(-1, 1))),
    "a module's call": lambda model: (nn.Linear, "_call_impl", lambda self, x: self.forward(x.clamp(-1, 1))),
    "PEFT's cast": lambda model: (
        type(part_of(model, "mlp.up_proj")),
        "_cast_input_dtype",
        lambda _, x, __: x.detach(),
    ),
    "a norm's _norm, by torch's function": lambda model: (_second_norm(model), "_norm", torch.tanh),
    "a norm's _norm, by an object": lambda model: (_second_norm(model), "_norm", Tanh()),
}


@pytest.mark.parametrize("swap", SWAPS)
def test_a_function_that_is_swapped_after_the_first_step(swap):
    def run():
        step(model := with_lora(decoder("gemma2" if "_norm" in swap else "llama")))
        model.zero_grad()
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(*SWAPS[swap](model))
            return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)


def _hold_its_parent(layer):
    layer.mlp.parent = layer


def _script_its_activation(layer):
    layer.mlp.act_fn = torch.jit.script(nn.GELU())


@pytest.mark.parametrize(
    "change", [_hold_its_parent, pytest.param(_script_its_activation, marks=support.needs_torchscript)]
)
def test_a_layer_with_an_unusual_module(change):
    def run():
        change((model := decoder()).model.layers[1])
        return step(model)

    assert_same(*stock_and_fixed(run), 1e-5)
    assert lean_calls() and mpsfix.status()["lean"].state == "active"
