"""The rewrites share one step, and none depends on another."""

import threading

import pytest
import torch

import mpsfix
import mpssim
import support
from loss.models import LOGITS, batch, llama
from mpsfix.device import budget
from mpsfix.features.loss import losses

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("without_self_checks")]


@pytest.fixture(autouse=True)
def small_sizes(lower_thresholds):
    lower_thresholds("loss")
    lower_thresholds("frozen_linear")


def figure(fix, name):
    return mpsfix.status()[fix].figures.get(name, 0)


def deep_llama(monkeypatch):
    """Its activations fit the budget beside a chunked loss, and not beside whole logits."""
    model = llama(num_hidden_layers=12, intermediate_size=256)
    model(**batch()).loss.backward()
    stock_peak = mpssim.stats().peak_live
    monkeypatch.setattr(budget, "live_ceiling", lambda _: stock_peak - LOGITS)
    mpsfix.enable()
    return model


def test_fit_keeps_its_linear_layers_when_loss_fails(monkeypatch):
    monkeypatch.setenv("MPSFIX_STRICT", "0")
    monkeypatch.setattr(losses, "score", lambda *_: 1 / 0)
    mpsfix.enable()
    model = llama().requires_grad_(False)
    model.get_input_embeddings().requires_grad_()
    model(**batch()).loss.backward()
    before = figure("fit", "frozen_inputs_freed")
    model(**batch()).loss.backward()
    assert mpsfix.status()["loss"].state == "failed"
    assert figure("fit", "frozen_inputs_freed") == 2 * before > 0


def test_loss_knows_generate_when_it_is_the_only_fix():
    mpsfix.enable()
    mpsfix.configure(skip=[name for name in mpsfix.status() if name != "loss"])
    model = llama()
    model.generate(batch()["input_ids"], max_new_tokens=2, do_sample=False, pad_token_id=0, logits_to_keep=0)
    assert mpsfix.status()["loss"].figures == {}
    model(**batch())
    assert figure("loss", "losses_in_chunks") == 1


def test_logits_that_are_read_take_their_room_from_the_layers(monkeypatch):
    outputs = deep_llama(monkeypatch)(**batch())
    live = mpssim.stats().live
    assert figure("fit", "layers_recomputed") == 0
    outputs.logits.logsumexp(-1)
    assert figure("fit", "layers_recomputed") > 0 and mpssim.stats().live < live + LOGITS / 2


def test_one_read_of_the_logits_does_not_raise_the_plan_of_every_later_step(monkeypatch):
    model, recomputed = deep_llama(monkeypatch), []
    for step in range(5):
        outputs = model(**batch())
        if step == 0:
            outputs.logits.sum()
        outputs.loss.backward()
        del outputs
        recomputed.append(figure("fit", "layers_recomputed"))
    assert 0 < recomputed[2] == recomputed[4]


def test_another_threads_compiled_code_stays_compiled_while_a_layer_is_recorded(monkeypatch):
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)
    mpsfix.enable()
    runs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))

    def in_another_thread(*_):
        thread = threading.Thread(target=compiled, args=(torch.ones(1),))
        thread.start()
        thread.join()

    compiled(torch.ones(1))
    model = llama()
    model.model.layers[0].mlp.register_forward_hook(in_another_thread)
    model(**batch())
    assert figure("fit", "layers_recomputed") == 1 and len(runs) == 2


def test_fullgraph_still_refuses_a_graph_break():
    """In a process of its own: after this error torch leaves its frame hook on, which keeps arguments alive."""
    support.python("""
        import mpsfix, pytest, torch
        from loss.models import batch, llama

        def breaks(logits):
            torch._dynamo.graph_break()
            return logits.sum()

        logits = llama(vocab_size=32000)(**batch()).logits
        assert mpsfix.status()["loss"].figures["losses_in_chunks"] == 1
        with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
            # With the option as a keyword, mpsfix might see it in this code and make no lazy logits.
            torch.compile(breaks, backend="eager", **{"fullgraph": True})(logits)
    """)


@pytest.mark.usefixtures("leanest_loss")
def test_an_unrelated_compiled_function_costs_no_saving():
    mpsfix.enable()
    torch.compile(lambda x: x, backend="eager")(torch.ones(1))
    llama()(**batch()).loss.backward()
    assert mpssim.stats().peak_live < LOGITS / 2, support.notes("loss")


def test_a_tied_head_that_is_resized_after_a_call_still_gets_its_loss_in_chunks():
    mpsfix.enable()
    model, ids = support.language_model(tie_word_embeddings=True).to("mps"), support.tokens(2, 64).to("mps")
    model(ids[:, :1])
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    model(ids, labels=ids).loss.backward()
    assert mpsfix.status()["loss"].figures.get("losses_in_chunks") == 1
