import os
import re
import sys
from pathlib import Path

import pytest

from support import ROOT, run

EXAMPLE = (sys.executable, ROOT / "examples/finetune.py")


def tiny_model(folder):
    """In place of distilgpt2, which would have to be downloaded."""
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *letters])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=257, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_the_loss_falls_and_the_memory_figures_are_printed():
    tiny_model("tiny")
    printed = run(*EXAMPLE, "--model", "tiny", "--save", "tuned").stdout
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before
    assert all(figure in printed for figure in ("train_mem_gpu_peaked_delta", "train_mem_footprint"))
    assert "governor" not in printed  # no table of fixes
    assert "model.safetensors" in os.listdir("tuned")


@pytest.mark.simulated
def test_the_readme_quotes_the_three_faults_and_their_cures(monkeypatch):
    table = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("| ")][2:5]
    for column, switch in ((2, "0"), (3, "1")):
        monkeypatch.setenv("MPSFIX", switch)
        printed = run(sys.executable, ROOT / "examples/three_faults.py").stdout.splitlines()
        for line, row in zip(printed, table, strict=True):
            assert f"`{line.partition(': ')[2]}`" in row.split("|")[column]


@pytest.mark.parametrize("name", ["absent.txt", "utf-16.txt"])
def test_a_file_that_cannot_be_read_is_named(name):
    Path("utf-16.txt").write_text("one two three four\n\nfive six seven eight", "utf-16")
    result = run(*EXAMPLE, name, check=False)
    assert result.returncode == 2
    assert f"{name} must be a UTF-8 text file" in result.stderr


def test_the_diffusion_lora_learns_and_is_saved():
    printed = run(sys.executable, ROOT / "examples/diffusion_lora.py", "--steps=10", "--batch=4", "--save=lora").stdout
    first, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < 0.9 * first and os.listdir("lora") == ["pytorch_lora_weights.safetensors"]
