"""Plain loops over transformers' models."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch.utils.checkpoint import checkpoint

import mpsfix
import support
from loss.bare import cross_entropy
from loss.models import DECODER, SMALL, VOCABULARY, batch, compare, gradients, llama, step
from mpsfix.features.loss import losses


def bart():
    sizes = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
    sizes |= dict(d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, max_position_embeddings=64)
    model = T.BartForConditionalGeneration(T.BartConfig(vocab_size=VOCABULARY, **sizes))
    model.final_logits_bias.normal_()
    return model.eval()


EVERYWHERE = {
    "causal": llama,
    "tied": lambda: T.GPT2LMHeadModel(T.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2)).eval(),
    "masked": lambda: T.BertForMaskedLM(T.BertConfig(**SMALL)).eval(),
    "encoder-decoder": lambda: support.translator(vocab_size=VOCABULARY, d_model=8, d_kv=4, d_ff=8),
    "a bias in a buffer": bart,
}
NEWER = {
    "capped": lambda: T.Gemma2ForCausalLM(T.Gemma2Config(**DECODER, final_logit_softcapping=2.0)),
    "scaled": lambda: T.GraniteForCausalLM(T.GraniteConfig(**DECODER, logits_scaling=0.5)),
}


@pytest.mark.parametrize("name", [*(pytest.param(name, marks=pytest.mark.every_stack) for name in EVERYWHERE), *NEWER])
@pytest.mark.usefixtures("leanest_loss")
def test_a_step_never_builds_the_logits(name):
    compare(lambda: step((EVERYWHERE | NEWER)[name]())).assert_lean()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_for_the_loss_alone(mode):
    def program():
        model, inputs = llama().eval(), batch()
        with mode():
            own = cross_entropy(model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:])
            return [own, model(**inputs).loss]

    compare(program).assert_lean()


@pytest.mark.usefixtures("leanest_loss")
def test_mps_as_the_default_device():
    def program():
        model, inputs = llama(), batch()
        with torch.device("mps"):
            loss = model(**inputs).loss
            loss.backward()
        return [loss, model.lm_head.weight.grad]

    compare(program).assert_lean()


@pytest.mark.usefixtures("leanest_loss")
def test_accelerate_with_mixed_precision():
    from accelerate import Accelerator

    def program():
        accelerator = Accelerator(mixed_precision="bf16")
        model = accelerator.prepare(llama())
        outputs = model(**batch())
        accelerator.backward(outputs.loss)
        assert outputs.logits.dtype == torch.float32
        return [outputs.loss, model.lm_head.weight.grad]

    compare(program, 1e-2).assert_lean()


def lora(**options):
    import peft

    options = dict(target_modules=["q_proj"], init_lora_weights=False) | options
    return peft.get_peft_model(llama(), peft.LoraConfig(**options))


@pytest.mark.parametrize("options", [{}, dict(modules_to_save=["lm_head"])])
@pytest.mark.usefixtures("leanest_loss")
def test_peft(options):
    compare(lambda: step(lora(**options))).assert_lean()


def test_an_adapter_on_the_head_is_trained():
    result = compare(lambda: step(lora(target_modules=["lm_head"])))
    assert result.peak <= result.stock_peak and "adapter" in support.notes("loss")


def merge_an_adapter(model):
    import peft

    peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)).merge_and_unload()


CHANGES = {
    "an optimizer": lambda model: torch.optim.SGD(model.parameters(), 5.0).step(),
    "a fused optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.1, fused=True).step(),
    "data": lambda model: model.lm_head.weight.data.mul_(2),
    "load_state_dict": lambda model: model.load_state_dict(llama().state_dict()),
    "to": lambda model: model.to("cpu", torch.bfloat16),
    "merging": merge_an_adapter,
    "resizing": lambda model: model.resize_token_embeddings(100),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_read_after_the_weights_change(change):
    def program():
        model, inputs = llama(), batch()
        outputs = model(**inputs, output_hidden_states=True)
        outputs.loss.backward()
        with torch.no_grad():
            unlabelled = model(inputs["input_ids"]).logits
            outputs.hidden_states[-1].zero_()
        CHANGES[change](model)
        return [cross_entropy(unlabelled, inputs["labels"]), outputs.logits[0], unlabelled.amax(-1)]

    assert compare(program).figures["losses_in_chunks"] == 2


def test_logits_assigned_as_another_tensors_data():
    def program():
        remembered = torch.zeros(1, device="mps")
        remembered.data = llama()(**batch()).logits.detach()[0]
        assert remembered.data_ptr()
        return [remembered]

    for _ in range(2):  # the second time, the fix has been undone and made again
        compare(program)


def test_a_subclass_that_changes_its_head_inside_forward():
    class Decaying(T.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids).logits
            self.lm_head.weight.data.mul_(0.5)
            return cross_entropy(logits, labels)

    with torch.no_grad():
        compare(lambda: [Decaying(T.LlamaConfig(**DECODER)).to("mps")(**batch())]).assert_lean()


@pytest.mark.parametrize("width", [8, 512])
@pytest.mark.parametrize("trained", [True, False])
def test_reading_the_logits_needs_no_more_memory(width, trained):
    def program():
        model = llama(hidden_size=width)
        model.lm_head.requires_grad_(trained)
        outputs = model(**batch())
        best = outputs.logits.amax(-1)
        outputs.loss.backward()
        return [best, outputs.loss]

    result = compare(program)
    assert result.peak <= result.stock_peak


def test_hooks_see_what_they_always_saw():
    def program():
        model, seen = T.BertForMaskedLM(T.BertConfig(**SMALL)).eval(), []
        head = model.get_output_embeddings()
        for register in (
            lambda: head.register_forward_hook(lambda _, __, logits: seen.append(logits[0].clone())),
            lambda: head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
            lambda: model.cls.register_forward_hook(lambda _, __, logits: seen.append(logits[0])),
            lambda: model.cls.register_full_backward_hook(lambda _, __, gradients: seen.append(gradients[0][0])),
        ):
            with register():
                seen.extend(step(model))
        assert len(seen) == 11
        return [seen.pop() for _ in range(11)]  # or the graph, the hook and this list would keep each other

    compare(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model(reentrant):
    def program():
        model, inputs = llama(), batch()

        def call(embedded):
            return model(inputs_embeds=embedded, labels=inputs["labels"])[:2]

        loss, logits = checkpoint(call, model.model.embed_tokens(inputs["input_ids"]), use_reentrant=reentrant)
        (loss + logits.mean()).backward()
        return [loss, *gradients(model)]

    compare(program)


def test_functional_gradients():
    def program():
        model, inputs = llama(attn_implementation="eager"), batch()
        weights = {"lm_head.weight": model.lm_head.weight.detach()}
        return torch.func.grad(lambda given: torch.func.functional_call(model, given, (), inputs).loss)(
            weights
        ).values()

    compare(program)


@support.needs_torchscript
def test_tracing_and_scripting():
    def program():
        model, ids = T.BertForMaskedLM(T.BertConfig(**SMALL, return_dict=False)).to("mps").eval(), batch()["input_ids"]
        scripted = torch.jit.script(model.get_output_embeddings())
        traced = torch.jit.trace(model, ids, check_trace=False)
        return [traced(ids.flip(0))[0][0], scripted(torch.ones(8, device="mps"))]

    compare(program)


@pytest.mark.simulated
@pytest.mark.parametrize(("release", "deferred"), [("2.2", False), ("2.3", True)])
def test_before_2_3_the_program_gets_real_logits_since_vmap_would_crash(monkeypatch, release, deferred):
    mpsfix.enable()
    monkeypatch.setattr(torch._C, "_mps_simulated_release", release)
    assert (type(llama()(**batch()).logits) is not torch.Tensor) == deferred
    assert ("vmap" in support.notes("loss")) != deferred


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_compiled_loss(compiled_first):
    def own_loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def program():
        torch._dynamo.reset()
        model, inputs = llama(), batch()
        compiled = torch.compile(own_loss, backend="eager", fullgraph=True) if compiled_first else None
        logits = model(inputs["input_ids"]).logits
        return [(compiled or torch.compile(own_loss, backend="eager", fullgraph=True))(logits, inputs["labels"])]

    compare(program)


def test_a_compiled_head_has_no_graph_break():
    mpsfix.enable()
    layer = torch.nn.Sequential(torch.nn.Linear(4, 3)).to("mps")
    ones = torch.ones(2, 4, device="mps")
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(ones), layer(ones))


def test_generate_gets_real_logits():
    def program():
        options = dict(max_new_tokens=2, do_sample=False, pad_token_id=0, logits_to_keep=0)
        return [llama().generate(batch()["input_ids"], **options)]

    assert compare(program).figures == {}


def test_threads_share_a_model_that_is_never_changed():
    def program():
        model, inputs = llama().eval(), batch()
        before = dict(vars(model.lm_head))

        def serve(scale):
            with torch.no_grad():
                return cross_entropy(model(inputs["input_ids"]).logits * scale, inputs["labels"])

        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(serve, range(1, 7)))
        assert vars(model.lm_head) == before
        torch.save(copy.deepcopy(model), io.BytesIO())
        return answers

    assert compare(program).figures["losses_in_chunks"] == 6


@pytest.mark.parametrize("width", [8, 512])
def test_kept_logits_do_not_keep_a_deleted_model(width):
    def program():
        model = llama(hidden_size=width)
        model.lm_head.requires_grad_(False)
        kept = [model(**batch()).logits.detach()]
        with torch.no_grad():
            kept.append(model(**batch()).logits)
        memory = weakref.ref(model.lm_head.weight.untyped_storage())
        del model
        gc.collect()
        assert memory() is None
        return [logits[0] for logits in kept]

    compare(program)


@pytest.mark.simulated
def test_a_step_leaves_nothing_for_the_garbage_collector():
    mpsfix.enable()
    model, inputs = NEWER["capped"]().to("mps"), batch()
    before = torch.mps.current_allocated_memory()
    gc.disable()
    try:
        model(**inputs).logits.sum()
        model(**inputs).loss.backward()
        model.zero_grad()
        assert torch.mps.current_allocated_memory() == before
    finally:
        gc.enable()


def test_small_logits_are_left_alone(real_sizes):
    compare(lambda: step(llama()), tolerance=0)
    assert "the logits are small" in support.notes("loss")


def test_skipping_the_fix_gives_stocks_bits():
    def run():
        T.set_seed(0)
        return step(llama())

    stock, skipped = support.stock_and_fixed(run, skip=("loss",))
    assert all(map(torch.equal, stock, skipped))


def test_its_own_error_turns_it_off_and_the_run_goes_on(monkeypatch):
    monkeypatch.setenv("MPSFIX_STRICT", "0")
    monkeypatch.setattr(losses, "score", lambda *_: 1 / 0)
    compare(lambda: step(llama()))
    assert mpsfix.status()["loss"].state == "failed"


def test_the_account_counts_only_logits_that_were_never_built():
    from mpsfix import _activation

    mpsfix.enable()
    fix = next(fix for fix in _activation._registry._fixes if fix.name == "loss")
    outputs = llama()(**batch())
    assert (
        fix.figures["largest_logits_avoided"] == outputs.logits.numel() * 4 and "built" not in fix.outcome().added_work
    )
    outputs.logits.argmax()
    assert fix.outcome().added_work == "built the full logits too, because your code passed the logits to argmax"
    kept = llama()(**batch())
    fix.begin_run()
    kept.logits.argmax()
    assert not any(fix.outcome()) and fix.figures == {}
