"""What commit bbac211 offered, and the files that it wrote, which are beside this one."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import mpsfix
import support
from mpsfix import errors

HERE = Path(__file__).parent


def test_its_errors_are_all_still_there():
    kinds = dict(Setting=ValueError, Device=RuntimeError, Spill=OSError, Timeline=ValueError, Patch=Exception)
    for name, kind in kinds.items():
        assert {mpsfix.MpsfixError, kind} <= set(getattr(errors, f"{name}Error").__mro__)


@pytest.mark.simulated
def test_a_run_resumes_from_its_checkpoint_files(said):
    def trainer(**options):
        model, rows = support.translator(dropout_rate=0.3), support.translation_rows(8)
        return support.trainer(model, rows, per_device_train_batch_size=1, **options)

    class FirstStep(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            seen["generator"] = bytes(torch.mps.get_rng_state().tolist())
            # Only the file tells that a longer source has been run.
            model.encoder(support.tokens(1, longest - 1).to("mps"))
            seen["padded"] = support.padded_positions()

    seen = {}
    longest = json.loads((HERE / "mpsfix_padding.json").read_text())["state"]["0"]["train source"]
    trainer(save_strategy="steps", save_steps=2).train()
    for file in HERE.glob("mpsfix_*.json"):
        shutil.copy(file, "out/checkpoint-2")
    mpsfix.enable()
    trainer(max_steps=3, with_trainer={"callbacks": [FirstStep()]}).train(resume_from_checkpoint="out/checkpoint-2")
    stored = base64.b64decode(json.loads((HERE / "mpsfix_generator.json").read_text())["state"])
    assert seen == {"generator": stored, "padded": 1}
    assert not said("cannot be used")
