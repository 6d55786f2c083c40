"""Stock, checkpointing, TRL and mpsfix on a fine-tune of real proportions, on the simulated device. Prints Markdown."""

import argparse
import contextlib
import functools
import gc
import io
import json
import os
import random
import tempfile
from pathlib import Path

import datasets
import tokenizers
import transformers
import trl
from accelerate.state import AcceleratorState

import modelled_time
import mpsfix
import mpssim
from mpsfix.cli.bench import workloads
from mpsfix.device import mps
from mpsfix.sizes import MIB

STEPS = 2  # the second has the optimizer's state
STOCK, CHECKPOINTING, TRL, MPSFIX, LIMITED = "stock", "stock, checkpointing", "TRL", "mpsfix", "mpsfix, limit"
COLUMNS = ("Run", "Tensors, MiB", "Driver, MiB", "Flops", "Bytes moved", "Launches", "Compiles", "Results differ by")
COLUMNS += (*modelled_time.COLUMNS, "Saving that mpsfix reports, MiB")
PICTURE_LABELS = {STOCK: "without mpsfix", CHECKPOINTING: "with gradient checkpointing", MPSFIX: "with mpsfix"}
PICTURE_LABELS[TRL] = "TRL's SFTTrainer"
KINDS = {"usual": "LoRA on every linear layer", "lora": "LoRA", "full": "Full fine-tuning"}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.readings = []

    def on_step_end(self, *_, **__):
        self.readings.append(mpssim.modelled_ms())


def trainer_for(way, workload, folder):
    settings = dict(workload.arguments, max_steps=STEPS, learning_rate=1e-4, logging_steps=1, label_names=["labels"])
    settings |= dict(save_strategy="no", report_to=[], disable_tqdm=True)
    if way != TRL:
        settings |= workloads.checkpoint_every_layer(workload.model) if way == CHECKPOINTING else {}
        arguments = transformers.TrainingArguments(folder, **settings)
        return transformers.Trainer(workload.model, arguments, workload.collator(1), workload.rows)
    # TRL as it comes, which checkpoints every layer, but without autocast. It only asks for a tokenizer.
    arguments = trl.SFTConfig(
        folder, bf16=False, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **settings
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    rows = datasets.Dataset.from_list(workload.rows).with_format("torch")
    return trl.SFTTrainer(workload.model, arguments, workload.collator(1), rows, processing_class=tokenizer)


def train(way, release, chip, tuning, limit, options):
    mpsfix.disable()
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.collect()
    mpssim.reset(release, chip)
    assert mpssim.stats().live < MIB, "the run before has left tensors on the device"
    if way in (MPSFIX, LIMITED):
        mpsfix.configure(strict=True, memory_limit=f"{limit}MB" if way == LIMITED else None)
        mpsfix.enable()
    transformers.set_seed(0)
    build = workloads.lora if tuning == "usual" else functools.partial(workloads.tuning, lora=tuning == "lora")
    workload = build(STEPS, random.Random(0), options.layers, options.length)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trainer_for(way, workload, folder)
        trainer.add_callback(clock := Clock())
        try:
            trainer.train()
        except RuntimeError as error:
            if mps.is_out_of_memory(error):
                return None
            raise
    results = [float(entry[name]) for entry in trainer.state.log_history[:STEPS] for name in ("loss", "grad_norm")]
    times = modelled_time.between(clock.readings[0], clock.readings[-1])  # the first step pays for starting up
    reported = mpsfix.status()["summary"].figures.get("estimated_saving")
    return {**mpssim.stats()._asdict(), "results": results, "modelled_ms": times, "reported_saving": reported}


def measure(way, release, tuning, limit, options):
    """One run's figures; None if it runs out of memory. With --keep, a run that is on file is not repeated."""
    name = f"{label(way, limit)} {release} {tuning} {options.layers} {options.length}".replace(",", "")
    file = options.keep and options.keep / f"{name.replace(' ', '-')}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    figures = modelled_time.on_every_chip(lambda chip: train(way, release, chip, tuning, limit, options))
    if file:
        file.write_text(json.dumps(figures))
    return figures


def label(way, limit):
    return f"mpsfix within {limit:,} MiB" if way == LIMITED else way


def row(name, run, stock):
    if run is None:
        return name, "out of memory", *[""] * (len(COLUMNS) - 2)
    difference = max(abs(ours / theirs - 1) for ours, theirs in zip(run["results"], stock["results"], strict=True))
    return (
        name,
        *(f"{run[figure] // MIB:,}" for figure in ("peak_live", "peak_reserved")),
        *(f"{run[figure] / stock[figure]:.2f}x" for figure in ("flops", "bytes_moved", "launches")),
        f"{run['compiles']:,}",
        f"{difference:.0g}",
        *modelled_time.cells(run["modelled_ms"], stock["modelled_ms"]),
        f"{run['reported_saving'] // MIB:,}" if run["reported_saving"] else "",
    )


def draw(runs, title, path):
    from matplotlib.figure import Figure

    runs = {name: run for name, run in runs.items() if run}
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    peaks = [run["peak_live"] // MIB for run in runs.values()]
    labels = [PICTURE_LABELS.get(name) or name.replace("mpsfix within", "with mpsfix, limited to") for name in runs]
    bars = axes.barh(labels, peaks, color=["tab:blue" if name.startswith(MPSFIX) else "0.7" for name in runs])
    axes.bar_label(bars, [f"{peak:,}" for peak in peaks], padding=4)
    axes.set(xlabel="peak tensor memory, MiB (simulated MPS device, not a Mac)", xlim=(0, max(peaks) * 1.15))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=120)


def main():
    ways = (STOCK, CHECKPOINTING, TRL, MPSFIX, LIMITED)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="the real model has 30 (default: %(default)s)")
    parser.add_argument("--length", type=int, default=1000, help="of the longest chat (default: %(default)s)")
    parser.add_argument(
        "--releases", nargs="+", choices=mpssim.RELEASES, default=[mpssim.RELEASES[-1], mpssim.RELEASES[0]]
    )
    parser.add_argument("--tunings", nargs="+", choices=KINDS, default=["lora", "full"])
    parser.add_argument("--lora-limit", type=int, default=768, help="in MiB, for the last row (default: %(default)s)")
    parser.add_argument("--full-limit", type=int, default=1408, help="the same for full fine-tuning")
    parser.add_argument("--keep", type=Path, help="a folder for each run's raw figures; runs found there are reused")
    parser.add_argument("--picture", type=Path, help="draw the first table into this file")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"

    print(modelled_time.NOTICE)
    for release in options.releases:
        for tuning in options.tunings:
            limit = options.full_limit if tuning == "full" else options.lora_limit
            runs = {label(way, limit): measure(way, release, tuning, limit, options) for way in ways}
            rows = [row(name, run, runs[STOCK]) for name, run in runs.items()]
            kind = KINDS[tuning]
            print(f"\n{kind}, {options.layers} layers, torch {release}:\n")
            print(
                "\n".join(f"| {' | '.join(cells)} |" for cells in (COLUMNS, ["---"] * len(COLUMNS), *rows)), flush=True
            )
            if options.picture:
                size = f"SmolLM2-135M's shape, {options.layers} layers, up to {options.length:,} tokens"
                draw(runs, f"{kind} on torch {release}\n{size}", options.picture)
                options.picture = None


if __name__ == "__main__":
    main()
