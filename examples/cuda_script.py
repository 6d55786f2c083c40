"""Teaches distilgpt2 a few facts with LoRA. It is written for a CUDA card, and knows nothing of Macs.

pip install peft
mpsfix run examples/cuda_script.py
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

FACTS = {
    "The lighthouse is painted": " green and white.",
    "The ferry leaves at": " nine every morning.",
    "The harbour cat is called": " Biscuit.",
    "The bakery sells": " rye bread and buns.",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    options = parser.parse_args()
    set_seed(0)
    print(f"Training on {torch.cuda.get_device_name(0)}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, attn_implementation="flash_attention_2", device_map="cuda"
    )
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=len(FACTS),
            learning_rate=2e-3,
            optim="paged_adamw_8bit",
            tf32=True,
            logging_steps=10,
            save_strategy="no",
            report_to=[],
        )
        rows = [tokenizer(start + end) for start, end in FACTS.items()]
        Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), train_dataset=rows).train()

    torch.cuda.empty_cache()
    model.eval()
    for start, end in FACTS.items():
        prompt, length = tokenizer(start, return_tensors="pt").to("cuda"), len(tokenizer(end).input_ids)
        output = model.generate(**prompt, max_new_tokens=length, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        print(tokenizer.decode(output[0]))
    torch.cuda.synchronize()
    print(f"Peak memory: {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
