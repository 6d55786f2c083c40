"""`fit`, `loss` and the lean LoRA reach models that are not from transformers."""

import copy
import importlib.util
import io
import pickle

import pytest
import torch
from torch import nn

import mpsfix
import mpssim
import support
from mpsfix.device import budget, mps
from other_models import programs
from other_models.programs import GPT, PROGRAMS
from support import MIB, stock_and_fixed

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(budget, "live_ceiling", lambda _: 1)


def figure(fix, name):
    return mpsfix.status()[fix].figures.get(name, 0)


def small_gpt():
    torch.manual_seed(0)
    return GPT(width=16, depth=2).to("mps")


def one_step(model):
    programs.next_word(model, 2).backward()
    return figure("fit", "layers_recomputed")


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "larger" not in name])
def test_stocks_numbers_in_about_the_memory_of_checkpointing(name, no_room):
    if "timm" in name and not importlib.util.find_spec("timm"):
        pytest.skip("timm is installed beside torch 2.16 only")
    # With few rows a ResNet's peak is its optimizer's, and a GPT's logits are too small for chunks.
    program, share = PROGRAMS[name], 1 if "ResNet" in name else 0.5 if "GPT" in name else 0.125

    def run(checkpointing=False):
        support.start_afresh()
        return program.run(share, checkpointing), mpssim.stats().peak_live

    checkpointed = run(checkpointing=True)[1]
    stock, fixed = stock_and_fixed(run)
    assert fixed[0] == pytest.approx(stock[0], rel=1e-4)
    assert fixed[1] < stock[1] and fixed[1] < 1.05 * checkpointed
    assert bool(figure("loss", "losses_in_chunks")) == ("GPT" in name)
    assert bool(figure("lean", "calls")) == ("LoRA" in name)


def test_with_memory_to_spare_a_small_model_launches_what_stock_does(without_self_checks):
    def launches():
        programs.next_word(mpsfix.prepare(small_gpt()), 8).backward()
        return mpssim.stats().launches

    stock, fixed = stock_and_fixed(launches)
    assert fixed == stock


def test_fabric(no_room):
    import lightning

    mpsfix.enable()
    with programs.on_an_arm_processor():
        assert one_step(lightning.Fabric(accelerator="mps").setup(small_gpt()))


def test_only_the_prepared_object_is_reached_and_no_other_class_is_patched(no_room):
    mpsfix.enable()
    before = dict(vars(nn.Module))
    model, other = small_gpt(), small_gpt()
    assert mpsfix.prepare(model) is model
    assert not one_step(other) and one_step(model) and dict(vars(nn.Module)) == before


def test_a_model_that_was_prepared_before_enable_is_reached_and_disable_restores_its_class(no_room):
    before, model = dict(vars(GPT)), mpsfix.prepare(small_gpt())
    mpsfix.enable()
    assert one_step(model)
    mpsfix.disable()
    assert dict(vars(GPT)) == before


def test_it_pickles_copies_and_saves_as_before(no_room):
    def saved(model):
        torch.save(model.cpu(), file := io.BytesIO())
        return file.getvalue().count(b"mpsfix"), sorted(vars(model)), list(model.state_dict())

    expected = saved(small_gpt())
    mpsfix.enable()
    model = mpsfix.prepare(small_gpt())
    assert one_step(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert type(twin) is GPT and saved(twin) == expected


def test_without_mps_it_does_nothing():
    code = """
        import mpsfix, torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        before = dict(vars(type(model)))
        assert mpsfix.prepare(model) is model and dict(vars(type(model))) == before
    """
    assert support.python(code, without_mps=True).stderr == ""


def test_it_needs_no_transformers():
    support.python("""
        import sys, mpsfix
        from mpsfix.device import budget
        from other_models import programs
        budget.live_ceiling = lambda _: 1
        programs.next_word(mpsfix.prepare(programs.GPT(width=16, depth=2)).to("mps"), 8).backward()
        assert mpsfix.status()["fit"].figures["layers_recomputed"]
        assert mpsfix.status()["loss"].figures["losses_in_chunks"]
        assert "transformers" not in sys.modules
    """)


def test_anything_but_a_module_is_refused():
    with pytest.raises(mpsfix.MpsfixError, match=r"takes a torch\.nn\.Module, and was given a str"):
        mpsfix.prepare("model")


@pytest.mark.parametrize(("is_prepared", "budget_mib", "notices"), [(False, 8, 1), (True, 8, 0), (False, 4096, 0)])
def test_a_run_over_its_budget_is_told_of_prepare_once(said, monkeypatch, is_prepared, budget_mib, notices):
    monkeypatch.setattr(mps, "recommended_bytes", lambda: budget_mib * MIB)
    mpsfix.enable()
    caller = programs.prepared if is_prepared else programs.unchanged
    caller(small_gpt(), lambda model: programs.next_word(model, 2))
    assert len(said("mpsfix.prepare(model)")) == notices
    assert not said("from_pretrained") and not said("LoRA")


def test_an_out_of_memory_error_tells_of_prepare():
    mpsfix.configure(memory_limit="128MB")
    mpsfix.enable()
    loss = programs.next_word(small_gpt(), 1)
    loss.register_hook(lambda _: torch.empty(2**28, device="mps"))
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        loss.backward()
    assert "mpsfix.prepare(model)" in caught.value.__notes__[0]


def test_a_transformers_model_inside_keeps_its_own_step_and_the_head_around_it_is_chunked(no_room):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = support.language_model(vocab_size=8192, use_cache=False).model
            self.top, self.words = programs.Block(16), nn.Linear(16, 8192)

        def forward(self, ids):
            return self.words(self.top(self.backbone(ids).last_hidden_state))

    def run():
        return programs.prepared(Wrapper(), lambda model: programs.next_word(model, 8))

    stock, fixed = stock_and_fixed(run)
    assert fixed == pytest.approx(stock, rel=1e-4)
    assert figure("fit", "layers_recomputed") == 2 * 2 and figure("loss", "losses_in_chunks") == 2
