import os
from pathlib import Path
from unittest import mock

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import mpsfix
import support
from support import tokens

CARD = torch.device("cuda", 0)


def load_from_a_card(**options):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:1"):
        torch.save({"weight": torch.ones(2)}, "weights.pt")
    return torch.load("weights.pt", **options)["weight"]


def load_safetensors():
    safetensors.torch.save_file({"weight": torch.ones(2)}, "weights.safetensors")
    return safetensors.torch.load_file("weights.safetensors", device="cuda")["weight"]


def under_a_default_device():
    with torch.device("cuda"):
        return torch.ones(2) * nn.LayerNorm(2).weight


def with_a_generator():
    return torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).ceil()


PLACEMENTS = {
    "cuda": lambda: torch.ones(2).cuda(),
    "cuda with an index": lambda: torch.ones(2).cuda(1, non_blocking=True),
    "to": lambda: torch.ones(2).to("cuda:0", torch.float16, True),
    "to by keyword": lambda: torch.ones(2).to(device=CARD, non_blocking=True),
    "pinned": lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True),
    "module": lambda: nn.LayerNorm(2).cuda().weight,
    "module to": lambda: nn.LayerNorm(2).to(CARD, non_blocking=True).weight,
    "module made there": lambda: nn.LayerNorm(2, device="cuda").weight,
    "factory": lambda: torch.full((2,), 1.0, device="cuda", requires_grad=True),
    "like": lambda: torch.ones_like(torch.zeros(2), device=CARD),
    "new": lambda: torch.zeros(1).new_ones(2, device="cuda"),
    "data": lambda: torch.tensor([1, 1], device="cuda"),
    "float64 data": lambda: torch.as_tensor(np.ones(2), device="cuda"),
    "type": lambda: torch.ones(2).type(torch.cuda.LongTensor),
    "type by name": lambda: torch.ones(2).type("torch.cuda.HalfTensor"),
    "default device": under_a_default_device,
    "generator": with_a_generator,
    "file": load_from_a_card,
    "file with a location": lambda: load_from_a_card(map_location=CARD),
    "safetensors": load_safetensors,
    "batch": lambda: transformers.BatchEncoding({"x": torch.ones(2)}).to("cuda")["x"],
    "accelerate": lambda: accelerate.utils.send_to_device([torch.ones(2)], "cuda")[0],
}


@pytest.mark.parametrize("target", ["mps", "cpu"])
def test_cuda_means_the_target_with_one_notice(target, said):
    for place in PLACEMENTS.values():
        with pytest.raises(Exception, match=r"CUDA|cuda"):
            place()
    mpsfix.configure(device="cpu" if target == "cpu" else None)
    mpsfix.enable()
    for name, place in PLACEMENTS.items():
        mpsfix.configure(skip="cuda")  # so that each is the script's first
        mpsfix.configure(skip=None)
        for tensor in (place(), place()):  # the second no longer waits for torch to raise
            assert (tensor.device.type, tensor.tolist()) == (target, [1, 1]), name
    assert len(said('"cuda" means')) == 1
    assert not torch.cuda.is_available()
    assert not support.SIMULATED or support.mpssim.stats().non_blocking_copies == 0


@pytest.mark.every_stack
def test_device_maps():
    model, ids = support.language_model().eval(), tokens(1, 6)
    model.save_pretrained("saved")
    mpsfix.enable()
    for places in ("cuda", "cuda:0", {"": 0}, {"model": CARD, "lm_head": "cuda:1"}, "auto"):
        loaded = type(model).from_pretrained("saved", device_map=places, max_memory={0: "1GB"})
        assert {weight.device.type for weight in loaded.parameters()} == {"mps"}
        torch.testing.assert_close(loaded(ids.cuda()).logits.cpu(), model(ids).logits)


def test_a_handler_that_only_reports_a_failure_of_the_whole_program_is_no_fallback():
    def main():
        model = nn.Linear(1, 1)
        model.cuda()
        model.eval()
        return model.weight.device.type

    mpsfix.enable()
    try:
        found = main()
    except Exception as error:
        pytest.fail(str(error))
    assert found == "mps"


def test_an_index_in_max_memory_stays_an_index():
    support.language_model(hidden_size=64, num_hidden_layers=6).save_pretrained("saved")

    def places():
        options = dict(device_map="auto", max_memory={0: "300KB", "cpu": "1GB"})
        return transformers.AutoModelForCausalLM.from_pretrained("saved", **options).hf_device_map

    stock, fixed = support.stock_and_fixed(places)
    assert fixed == stock and set(stock.values()) == {0, "cpu"}


@pytest.mark.every_stack
def test_a_pipeline():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n")
    mpsfix.enable()
    parts = {"model": support.classifier(), "tokenizer": transformers.BertTokenizer("vocab.txt")}
    pipe = transformers.pipeline("text-classification", device="cuda:0", **parts)
    assert pipe("hello")[0]["label"].startswith("LABEL")
    assert pipe.device.type == pipe.model.device.type == "mps"


def test_gradients_flow_back_through_the_move():
    mpsfix.enable()
    leaf = torch.ones(2, requires_grad=True)
    (leaf.cuda() * 3).sum().backward()
    assert leaf.grad.tolist() == [3, 3]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_may_say_cuda(backend):
    mpsfix.enable()
    layer = nn.Linear(2, 2).cuda()

    def step(x):
        return layer(x.cuda()) + torch.ones(2, device="cuda") + x.to(CARD)

    torch._dynamo.reset()
    assert torch.equal(torch.compile(step, backend=backend, fullgraph=True)(torch.ones(2)), step(torch.ones(2)))


def test_a_library_that_tries_cuda_learns_that_there_is_none(tmp_path, monkeypatch, said):
    os.mkdir("site-packages")
    Path("site-packages/card_probe.py").write_text(
        "import torch\n"
        "def works(attempt):\n"
        "    try:\n"
        "        torch.ones(1).cuda() if attempt else torch.cuda.synchronize()\n"
        "    except (AssertionError, RuntimeError):\n"
        "        return False\n"
        "    return True\n"
        "def use():\n"
        "    return torch.ones(1).cuda(), torch.cuda.device_count(), torch.cuda.current_device()\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    import card_probe

    mpsfix.enable()
    assert not (card_probe.works(0) or card_probe.works(1) or said("cuda"))
    tensor, cards, current = card_probe.use()
    assert (tensor.device.type, cards, current) == ("mps", 0, 0)


def test_the_fix_can_be_skipped_midway_and_taken_up_again():
    mpsfix.enable()
    torch.ones(1).cuda()
    mpsfix.configure(skip="cuda")
    with pytest.raises(AssertionError, match="CUDA"):
        torch.ones(1).cuda()
    mpsfix.configure(skip=None, device="cpu")
    assert torch.ones(1).cuda().is_cpu


def test_a_generator_is_redirected_where_mpsfix_starts_before_torch():
    code = "import torch; made = torch.Generator('cuda'); print(made.device.type, type(made) is torch.Generator)"
    assert support.python(code, MPSFIX="1").stdout == "mps True\n"


def test_on_older_torch_a_redirected_script_gets_generators_through_a_subclass(monkeypatch):
    monkeypatch.setattr("mpsfix.cuda.generator_class.CAN_CHANGE_IN_PLACE", False)
    mpsfix.enable()
    assert torch.Generator is torch._C.Generator
    torch.ones(1).cuda()
    generator = torch.Generator("cuda")
    assert generator.device.type == "mps" and isinstance(generator, torch.Generator)
    assert isinstance(torch.Generator, type) and type(generator) is torch._C.Generator
    mpsfix.disable()
    assert torch.Generator is torch._C.Generator


def test_a_pinned_tensor_is_a_copy():
    mpsfix.enable()
    (tensor := torch.zeros(1)).pin_memory().add_(1)
    assert tensor.item() == 0
