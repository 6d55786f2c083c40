"""A LoRA on a pretrained model in bfloat16, with and without mpsfix: one step's gradient, and the loss after 100."""

import argparse
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers
from accelerate.state import AcceleratorState

import mpsfix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ACCUMULATED_ROWS, LONGEST, HELD_OUT = 4, 80, 32


class FirstGradient(transformers.TrainerCallback):
    gradient = None

    def on_pre_optimizer_step(self, *_, model, **__):
        if self.gradient is None:
            self.gradient = torch.cat([one.grad.flatten().cpu() for one in model.parameters() if one.grad is not None])


def train(with_mpsfix, dtype, steps, new_adapter):
    """On paragraphs of Python's reference manual. Without dropout, so that runs can be compared step by step."""
    mpsfix.enable() if with_mpsfix else mpsfix.disable()
    AcceleratorState._reset_state(reset_partial_state=True)
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    draw = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_A" in name or ("lora_B" in name and not new_adapter):  # a new one's first matrix gets no gradient
            weight.data = torch.randn(weight.shape, generator=draw) * 0.02
    texts = sorted(
        {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 80}
    )
    rows = [
        tokenizer(texts[at], truncation=True, max_length=LONGEST) for at in torch.randperm(len(texts), generator=draw)
    ]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    settings = dict(max_steps=steps, learning_rate=5e-4, logging_steps=1)
    settings |= dict(per_device_train_batch_size=1, gradient_accumulation_steps=ACCUMULATED_ROWS)
    settings |= dict(max_grad_norm=0, save_strategy="no", report_to=[], disable_tqdm=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(
            model, arguments, collator, rows[HELD_OUT:], callbacks=[first := FirstGradient()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        used = [mpsfix.status()[name].figures for name in ("lean", "unpadding", "merging")]
        assert all(used) or not with_mpsfix, "a rewrite stood aside"
        if not new_adapter:
            return first.gradient
        losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        mpsfix.disable()
        return {"losses": losses, "held_out": float(trainer.evaluate(rows[:HELD_OUT])["eval_loss"])}


def long_run(with_mpsfix, options):
    file = options.keep and options.keep / f"convergence-{options.steps}-{'mpsfix' if with_mpsfix else 'stock'}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    run = train(with_mpsfix, torch.bfloat16, options.steps, new_adapter=True)
    if file:
        file.write_text(json.dumps(run))
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a folder for each long run's losses; runs found there are reused")
    options = parser.parse_args()
    exact = train(False, torch.float32, 1, new_adapter=False)
    print("| Run | Gradient's distance from float32's | First loss | Mean of the last 10 | Held-out loss at the end |")
    print("| --- " * 5 + "|")
    for label, with_mpsfix in (("stock", False), ("mpsfix", True)):
        distance = (train(with_mpsfix, torch.bfloat16, 1, new_adapter=False) - exact).norm() / exact.norm()
        run = long_run(with_mpsfix, options)
        losses = run["losses"][0], sum(run["losses"][-10:]) / len(run["losses"][-10:]), run["held_out"]
        print(f"| {label} | {distance:.2%} | {' | '.join(f'{loss:.4f}' for loss in losses)} |", flush=True)


if __name__ == "__main__":
    main()
