"""MPSFIX_DEVICE=cuda, and what asks for xformers or flash-attn."""

import importlib.util
import itertools
import sys
from pathlib import Path

import pytest
import torch
import transformers

import mpsfix
import support
from mpsfix.cuda import attention_functions as packages
from other_models.programs import denoise_by_prompt, diffusion_unet


def told():
    mpsfix.configure(device=" CUDA ")
    mpsfix.enable()


def library(source):
    """A module that is installed."""
    path = Path("site-packages/installed.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    specification = importlib.util.spec_from_file_location("installed", path.absolute())
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


def test_the_program_hears_of_one_card_and_libraries_hear_the_truth(said):
    asks = library("import torch\ndef to(): return torch.cuda.is_available(), torch.cuda.device_count()").to
    mpsfix.enable()
    assert not torch.cuda.is_available()
    told()
    assert torch.cuda.device_count() == 1 and torch.cuda.is_available() and torch.cuda.is_available()
    assert asks() == (False, 0) and not transformers.utils.is_torch_cuda_available()
    assert torch.ones(1).to("cuda" if torch.cuda.is_available() else "cpu").is_mps
    on_the_card = torch.ones(1).cuda()
    assert (
        on_the_card.is_cuda and not torch.ones(1).is_cuda and not library("ask = lambda x: x.is_cuda").ask(on_the_card)
    )
    assert len(said("true in your own code")) == 1


def test_without_mps_nobody_is_told():
    code = "import mpsfix, torch; print(torch.cuda.is_available(), torch.cuda.device_count())"
    assert support.python(code, without_mps=True, MPSFIX_DEVICE="cuda").stdout == "False 0\n"


def test_the_programs_float64_is_narrowed():
    mpsfix.enable()
    with pytest.raises(TypeError, match="float64") as caught:
        torch.ones(2, device="mps").double()
    assert "MPSFIX_DEVICE=cuda" in caught.value.__notes__[0]
    told()
    made = (
        torch.ones(2).cuda().double(),
        torch.arange(2, dtype=torch.float64, device="cuda"),
        torch.cuda.DoubleTensor(2),
    )
    assert {one.type() for one in made} == {"torch.mps.FloatTensor"} and torch.ones(2).double().dtype == torch.float64


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_program_that_never_names_cuda_has_the_same_bits_and_device_map(device):
    support.language_model().save_pretrained("saved")

    def run(**settings):
        mpsfix.disable()
        support.start_afresh()
        mpsfix.configure(**settings)
        mpsfix.enable()
        models = [
            transformers.LlamaForCausalLM.from_pretrained("saved", device_map=places, attention_dropout=0.1)
            for places in ("auto", {"": 0}, {"model": 0, "lm_head": "cpu"})
        ]
        support.trainer(models[0], support.text_rows([9, 7])).train()
        return [getattr(model, "hf_device_map", None) for model in models], support.weights(models[0]).tolist()

    skipped = run(skip="cuda_available,legacy_types,distributed,lightning,xformers,attention_packages")
    assert run(skip=None, device=device) == skipped


def test_diffusers_keeps_torchs_attention(said):
    model = diffusion_unet().to("mps")
    expected = denoise_by_prompt(model, 1)
    with pytest.raises(ModuleNotFoundError):
        model.enable_xformers_memory_efficient_attention()
    mpsfix.enable()
    model.enable_xformers_memory_efficient_attention()
    model.set_attention_backend("xformers")
    assert torch.equal(denoise_by_prompt(model, 1), expected) and len(said("uses torch's attention")) == 1


@pytest.mark.parametrize("has_switch", [True, False], ids=["before 0.44", "from 0.46"])
def test_other_releases_of_diffusers(has_switch, monkeypatch, said):
    from diffusers import ModelMixin

    model, name = diffusion_unet(), "set_use_memory_efficient_attention_xformers"
    monkeypatch.setattr(ModelMixin, name, getattr(ModelMixin, f"_{name}"))
    monkeypatch.delattr(ModelMixin, f"_{name}")
    if not has_switch:
        monkeypatch.delattr(ModelMixin, name)
    mpsfix.enable()
    getattr(model, name)(True) if has_switch else model.set_attention_backend("xformers")
    assert said("uses torch's attention")
    mpsfix.disable()


def test_only_the_programs_unguarded_imports_get_the_stand_ins(said):
    def import_both():
        import xformers.ops
        from flash_attn.flash_attn_interface import flash_attn_func

        return flash_attn_func, xformers.ops.memory_efficient_attention

    mpsfix.enable()
    with pytest.raises(ModuleNotFoundError):
        import_both()
    told()
    assert import_both() == (packages.flash_attn_func, packages.memory_efficient_attention)
    assert len(said("from torch")) == 2 and not {"flash_attn", "xformers"} & sys.modules.keys()
    with pytest.raises(ModuleNotFoundError):
        library("import flash_attn")
    try:
        import flash_attn
    except ImportError:
        flash_attn = None
    assert flash_attn is None


def test_a_guard_around_the_programs_own_module_counts_too(monkeypatch):
    Path("fast_path.py").write_text("import os\nimport sys\nimport torch\nimport flash_attn\nused = True")
    monkeypatch.syspath_prepend(Path.cwd())
    told()
    try:
        import fast_path
    except ImportError:
        fast_path = None
    assert fast_path is None


def by_definition(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=None):
    """One query and one head at a time."""
    output = torch.zeros_like(q)
    for row, at, head in itertools.product(*map(range, q.shape[:3])):
        place, shared = at + k.shape[1] - q.shape[1], head * k.shape[2] // q.shape[2]
        before, after = (size if size >= 0 else 99 for size in window_size)
        seen = [key for key in range(k.shape[1]) if place - before <= key <= place + (0 if causal else after)]
        scores = k[row, seen, shared] @ q[row, at, head] * (softmax_scale or q.shape[-1] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[head] * (torch.tensor(seen) - place).abs()
        output[row, at, head] = scores.softmax(0) @ v[row, seen, shared]
    return output


def operands(queries, keys, key_heads=2):
    torch.manual_seed(0)
    return [torch.randn(2, *shape, 8) for shape in ((queries, 4), (keys, key_heads), (keys, key_heads))]


@pytest.mark.parametrize("lengths", [(5, 5), (2, 5), (5, 3)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.2},
        {"window_size": (1, 2)},
        {"causal": True, "window_size": (2, -1), "softcap": 1.5},
        {"causal": True, "alibi_slopes": torch.tensor([0.1, 0.2, 0.4, 0.8])},
    ],
    ids=lambda options: " ".join(options),
)
def test_flash_attention_is_as_defined(lengths, options):
    given = operands(*lengths)
    found = packages.flash_attn_func(*(one.to("mps") for one in given), **support.on_mps(options))
    torch.testing.assert_close(found.cpu(), by_definition(*given, **options))


def test_rows_that_lie_end_to_end_are_kept_apart():
    q, k, v = operands(5, 5, 4)
    mask = torch.tensor([[1, 1, 1, 0, 0], [1] * 5])
    expected = [
        by_definition(*(one[None, row, :length] for one in (q, k, v)), causal=True) for row, length in enumerate((3, 5))
    ]
    packed, places, ends, longest, _ = packages.unpad_input(torch.stack([q, k, v], 2), mask)
    found = packages.flash_attn_varlen_qkvpacked_func(packed, ends, longest, causal=True)
    torch.testing.assert_close(found[None], torch.cat(expected, 1))
    assert torch.equal(packages.pad_input(found, places, 2, 5)[1], found[3:])
    blocks = packages.BlockDiagonalMask.from_seqlens([3, 5]).make_causal()
    torch.testing.assert_close(packages.memory_efficient_attention(*packed[None].unbind(2), blocks)[0], found)


def test_xformers_without_heads_and_with_a_bias():
    q, k, v = (one[:, :, 0] for one in operands(3, 5))
    bias = torch.randn(2, 3, 5)
    expected = (q @ k.mT * 0.3 + bias).softmax(-1) @ v
    torch.testing.assert_close(packages.memory_efficient_attention(q, k, v, bias, scale=0.3), expected)
