"""Fine-tunes distilgpt2 on a text file, in batches of varying length, and prints its memory figures."""

import mpsfix  # noqa: F401  # isort: skip (the one line that this script adds; it goes first)

import argparse
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

BATCH_SIZE, LONGEST, HELD_OUT = 4, 128, 16


def paragraphs_of(file):
    """Blank lines part the paragraphs; in a file with few of them, each line is one."""
    text = "\n\n".join(topics.values()) if file is None else file.read_text("utf-8-sig")
    parts = re.split(r"\n\s*\n", text)
    parts = parts if len(parts) > HELD_OUT else text.splitlines()
    return list(dict.fromkeys(" ".join(part.split()) for part in parts if len(part.split()) > 3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help="UTF-8 text (default: the language reference in Python's help)"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
    options = parser.parse_args()
    try:
        paragraphs = paragraphs_of(options.file)
    except (OSError, UnicodeError) as error:
        parser.error(f"{options.file} must be a UTF-8 text file: {error}")
    if len(paragraphs) < 2 or options.steps < 1:
        parser.error("the file needs two or more paragraphs or lines of four words, and --steps must be 1 or more")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [tokenizer(paragraph, truncation=True, max_length=LONGEST) for paragraph in paragraphs]
    stride = max(2, len(rows) // HELD_OUT)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            logging_steps=10,
            save_strategy="no",
            report_to=[],
            skip_memory_metrics=False,
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=[row for index, row in enumerate(rows) if index % stride],
            eval_dataset=rows[::stride],
        )
        before = trainer.evaluate()["eval_loss"]
        metrics = trainer.train().metrics
        after = trainer.evaluate()["eval_loss"]
        if options.save:
            trainer.save_model(options.save)

    if trainer.args.device.type == "mps" and sys.platform != "darwin":
        print("These figures are from the simulated device, and the times are not a Mac's.")
    trainer.log_metrics("train", metrics)
    print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after.")


if __name__ == "__main__":
    main()
