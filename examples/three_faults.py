"""Shows three faults of accelerate and transformers on a Mac. Run it as it is, and again with MPSFIX=1."""

import contextlib
import io
import os
import tempfile

import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def trainer_in(folder, **options):
    arguments = TrainingArguments(folder, max_steps=1, report_to=[], **options)
    return Trainer(Model(1, 1), arguments, train_dataset=[{"x": [1.0]}])


def memory_after_freeing():
    accelerator = Accelerator()
    accelerator.prepare(torch.nn.Linear(4096, 4096))
    accelerator.free_memory()
    return f"{torch.mps.driver_allocated_memory() // 2**20:,} MiB still held"


def memory_metrics(folder):
    trainer = trainer_in(folder, skip_memory_metrics=False)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        metrics = trainer.train().metrics
        try:
            trainer.log_metrics("train", metrics)
        except TypeError:
            return "log_metrics raises TypeError"
    return "logged"


def devices(folder):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    trainer = trainer_in(folder)
    batch = next(iter(trainer.get_train_dataloader()))
    return f"model on {trainer.model.weight.device.type}, batch on {batch['x'].device.type}"


with tempfile.TemporaryDirectory() as folder:
    print("free_memory:", memory_after_freeing())
    print("memory metrics:", memory_metrics(folder))
    print("ACCELERATE_USE_CPU:", devices(folder))
