import re

from support import ROOT, command

EXAMPLE = ROOT / "examples/cuda_script.py"


def test_a_script_for_cuda_teaches_a_pretrained_model():
    """Downloads distilgpt2."""
    assert "import mpsfix" not in EXAMPLE.read_text()
    result = command("run", EXAMPLE, "--steps", 15, HF_HUB_OFFLINE="0")
    assert "The harbour cat is called Biscuit." in result.stdout
    assert re.search(r"Peak memory: [1-9]\d\d+ MiB", result.stdout)
    skips = re.findall(r"MPSFIX_SKIP=(\w+)", result.stderr)
    assert sorted(skips) == ["cuda", "cuda_calls", "flash_attention", "optimizers", "tf32"]
