import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from safetensors import SafetensorError

import mpsfix
import support
from support import COMPATIBILITY_FIXES, ROOT, TRANSFORMERS


def shown(mistake, capsys):
    """What a script that ends in this error prints."""
    with pytest.raises(Exception) as caught:
        mistake()
    sys.excepthook(caught.type, caught.value, None)
    return capsys.readouterr().err


def raising(error):
    def mistake():
        raise error

    return mistake


def test_the_table_of_substitutions_names_every_fix():
    page = (ROOT / "docs/development/cuda.md").read_text()
    assert [fix.name for fix in COMPATIBILITY_FIXES if f"`{fix.name}`" not in page] == []


def test_errors_say_what_to_do(capsys):
    cases = [
        # No stack here can raise the first four.
        (raising(ValueError("Can't infer missing attention mask on `mps` device. Please provide")), "4.45"),
        (raising(Exception("Error while deserializing: device mps:0 is invalid")), "safetensors to 0.8"),
        (raising(AttributeError("module 'torch.mps' has no attribute 'device'")), "sentence-transformers"),
        (raising(RuntimeError("Distributed package doesn't have NCCL built in")), "one GPU"),
        (lambda: importlib.import_module("flash_attn.bert_padding"), "MPSFIX_DEVICE=cuda"),
        (lambda: importlib.import_module("liger_kernel.transformers"), "no Mac version"),
        (lambda: torch.cuda.CUDAGraph(), "no MPS equivalent"),
        (lambda: torch.ones(2, device="mps") == torch.ones(2), "output.cpu()"),
    ]
    mpsfix.enable()
    for mistake, advice in cases:
        assert advice in shown(mistake, capsys).partition("\nmpsfix:")[2]
    assert "\nmpsfix:" not in shown(lambda: importlib.import_module("tritonic"), capsys)


@pytest.mark.every_stack
def test_remote_code_that_imports_flash_attn():
    guard = "if is_flash_attn_2_available():\n    " if TRANSFORMERS < (4, 45) else ""
    Path("modeling.py").write_text(f"{guard}from flash_attn import flash_attn_func\n")
    mpsfix.enable()
    with pytest.raises(ImportError) as caught:
        transformers.dynamic_module_utils.check_imports("modeling.py")
    assert "Upgrade transformers to 4.51" in caught.value.__notes__[0]


@pytest.mark.every_stack
@pytest.mark.skipif(support.ACCELERATE < (0, 21), reason="this accelerate does not place models on MPS")
@pytest.mark.parametrize("free", [100, 40_000])
def test_a_model_that_fits_goes_to_disk_because_little_memory_is_free(free, monkeypatch, said):
    support.language_model(num_hidden_layers=6).save_pretrained("saved")
    mpsfix.enable()
    memory = SimpleNamespace(available=free, total=psutil.virtual_memory().total)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    try:
        transformers.LlamaForCausalLM.from_pretrained("saved", device_map="auto", offload_folder="offloaded")
        (advice,) = said("fit the GPU")
    except (ValueError, SafetensorError) as error:
        (advice,) = error.__notes__
    assert 'device_map="mps"' in advice


@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "LlamaForCausalLM"])
def test_an_mlx_checkpoint_is_named(loader):
    quantization = {"group_size": 64, "bits": 4}
    support.language_model().save_pretrained("mlx")
    config = json.loads(Path("mlx/config.json").read_text())
    Path("mlx/config.json").write_text(
        json.dumps(config | dict.fromkeys(["quantization", "quantization_config"], quantization))
    )

    def notes():
        with pytest.raises(ValueError, match="quant_method") as raised:
            getattr(transformers, loader).from_pretrained("mlx")
        return "".join(getattr(raised.value, "__notes__", ()))

    stock, fixed = support.stock_and_fixed(notes)
    assert not stock and "MLX checkpoint" in fixed and "base_model" in fixed


def test_a_wrong_argument_is_not_blamed_on_mlx():
    support.language_model(quantization={"group_size": 64, "bits": 4}).save_pretrained("mlx")
    mpsfix.enable()
    with pytest.raises(TypeError, match="no_such_option") as raised:
        transformers.LlamaForCausalLM.from_pretrained("mlx", no_such_option=1)
    assert not hasattr(raised.value, "__notes__")
