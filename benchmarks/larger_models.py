"""`mpsfix plan` against simulated peaks, Qwen3 8B's QLoRA, and the largest model for each Mac. Prints Markdown."""

import argparse
import contextlib
import gc
import io
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import bitsandbytes
import peft
import torch
import transformers
from accelerate.state import AcceleratorState

import mpsfix
import mpssim
import one_job
from mpsfix import cli
from mpsfix.cli.bench.jobs import MODELS
from mpsfix.features import self_checks
from mpsfix.sizes import GIB, MIB

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
#: The class, its sizes, and whether the head is tied.
SHAPES = {
    "SmolLM2-135M": ("LlamaForCausalLM", (49152, 576, 1536, 9, 3, 64), True),
    "Qwen3-0.6B": ("Qwen3ForCausalLM", (151936, 1024, 3072, 16, 8, 128), True),
    "Gemma3-270M": ("Gemma3ForCausalLM", (262144, 640, 2048, 4, 1, 256), True),
    "TinyLlama-1.1B": ("LlamaForCausalLM", (32000, 2048, 5632, 32, 4, 64), False),
    "GPT-2": ("GPT2LMHeadModel", (), True),
    "Qwen3-1.7B": ("Qwen3ForCausalLM", (151936, 2048, 6144, 16, 8, 128), True),
    "Qwen3-4B": ("Qwen3ForCausalLM", (151936, 2560, 9728, 32, 8, 128), True),
    "Qwen3-14B": ("Qwen3ForCausalLM", (151936, 5120, 17408, 40, 8, 128), False),
    "Qwen3-32B": ("Qwen3ForCausalLM", (151936, 5120, 25600, 64, 8, 128), False),
    "Qwen3-8B": ("Qwen3ForCausalLM", (151936, 4096, 12288, 32, 8, 128), False),
}
#: Shape, layers, method, dtype, rows, length.
RUNS = (
    ("SmolLM2-135M", 30, "full", "float32", 2, 512),
    ("SmolLM2-135M", 30, "full_8bit", "float32", 1, 256),
    ("SmolLM2-135M", 30, "lora", "bfloat16", 4, 512),
    ("Qwen3-0.6B", 6, "lora", "float32", 1, 1024),
    ("Qwen3-0.6B", 4, "qlora", "bfloat16", 1, 512),
    ("Gemma3-270M", 6, "full", "bfloat16", 2, 512),
    ("TinyLlama-1.1B", 3, "full_8bit", "bfloat16", 1, 1024),
    ("TinyLlama-1.1B", 4, "qlora", "bfloat16", 2, 512),
    ("GPT-2", 12, "lora", "float32", 2, 512),
)
_GEMMA4 = dict(hidden_size=1536, intermediate_size=6144, num_hidden_layers=35, num_attention_heads=8)
_GEMMA4 |= dict(num_key_value_heads=1, num_kv_shared_layers=20, use_double_wide_mlp=True)
_EXPERTS = dict(vocab_size=49155, hidden_size=1024, intermediate_size=512, num_hidden_layers=24)
_EXPERTS |= dict(num_attention_heads=16, num_key_value_heads=8, num_local_experts=32, num_experts_per_tok=8)
#: These run at full size in the dry mode, in bfloat16.
ARCHITECTURES = {
    "Qwen3-0.6B": MODELS["qwen3-0.6b"],
    "Qwen3.5-0.8B": MODELS["qwen3.5-0.8b"],
    "Gemma4-E2B": ("gemma4_text", _GEMMA4),
    "GraniteMoE-1B": ("granitemoe", _EXPERTS | dict(tie_word_embeddings=True)),
    "Qwen3-30B-A3B, 3 layers": ("qwen3_moe", dict(num_hidden_layers=3)),
}
TOKENS_OF_ARCHITECTURES = 1024
LAYERS_OF_QWEN3 = {"0.6B": 28, "1.7B": 28, "4B": 36, "8B": 36, "14B": 40, "32B": 64}
LAYERS_OF_8B, TOKENS_OF_8B, BUDGET_OF_16_GB = LAYERS_OF_QWEN3["8B"], 2048, 9.6 * GIB
METHODS = {"full": "Full fine-tune", "full_8bit": "Full, 8-bit optimizer", "lora": "LoRA", "qlora": "QLoRA"}


def save(shape, layers, dtype, folder, with_weights=True):
    name, sizes, is_tied = SHAPES[shape]
    model_class = getattr(transformers, name)
    options = dict(num_hidden_layers=layers, tie_word_embeddings=is_tied, use_cache=False, architectures=[name])
    config = model_class.config_class(**dict(zip(_SIZES, sizes, strict=False)), **options, dtype=dtype)
    transformers.set_seed(0)
    (transformers.AutoModelForCausalLM.from_config(config) if with_weights else config).save_pretrained(folder)


def load(folder, method, attention=None):
    if attention:  # A dry run needs no weights.
        with torch.device("mps"):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    elif method != "qlora":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    else:
        bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=bits, device_map="auto")
        model = peft.prepare_model_for_kbit_training(model)
    if method.endswith("lora"):
        dropout = 0 if model.config.model_type == "qwen3_moe" else 0.05  # PEFT has none for experts.
        adapter = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapter)
    return model


def measure(folder, method, rows, length, attention=None, with_mpsfix=True):
    """The device's figures after loading, and after two steps. The second has the optimizer's state."""
    mpsfix.disable()
    AcceleratorState._reset_state(reset_partial_state=True)
    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()  # it keeps the last run's embedding
    gc.collect()
    mpssim.reset()
    assert mpssim.stats().live < MIB, "the run before has left tensors on the device"
    mpsfix.configure(strict=True)
    if with_mpsfix:
        mpsfix.enable()
    model = load(folder, method, attention)
    loaded = mpssim.stats()
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 32000, (2 * rows, length))]
    options = dict(per_device_train_batch_size=rows, max_steps=2, save_strategy="no", report_to=[], disable_tqdm=True)
    options |= dict(optim="adamw_8bit" if method == "full_8bit" else "adamw_torch_fused", bf16=method == "qlora")
    with contextlib.redirect_stdout(io.StringIO()):
        transformers.Trainer(model, transformers.TrainingArguments(folder, **options), train_dataset=examples).train()
    return loaded, mpssim.stats()


def plan_of(folder, rows, length, *more):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["plan", folder, "--json", "--batch", str(rows), "--length", str(length), *more]) == 0
    return json.loads(output.getvalue())["methods"]


def planned(folder, method, rows, length, *more):
    return plan_of(folder, rows, length, *more)[method]["peak"]


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def compare_with_plan(runs):
    print_heading("Shape", "Layers", "Method", "Weights", "Batch", "Simulated, MiB", "Planned, MiB", "Error")
    for shape, layers, method, dtype, rows, length in runs:
        with tempfile.TemporaryDirectory() as folder:
            save(shape, layers, dtype, folder)
            peak, plan = measure(folder, method, rows, length)[1].peak_live, planned(folder, method, rows, length)
        figures = f"{peak // MIB:,}", f"{plan // MIB:,}", f"{plan / peak - 1:+.0%}"
        print_row(shape, layers, method, dtype, f"{rows} x {length:,}", *figures)


def compare_architectures(names):
    ways = ("Simulated, MiB", "Planned, MiB", "Error")
    without = (f"Without mpsfix: {way}" for way in ("simulated, MiB", "error"))
    print_heading("Model", "Method", "Attention", *ways, *without)
    # Each gets a new process, since one that ran them all would take over 23 GB.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        list(pool.map(compare_architecture, names))


def compare_architecture(name):
    self_checks.run = one_job.with_real_values(self_checks.run)
    kind, sizes = ARCHITECTURES[name]
    for method, attention in (("lora", "sdpa"), ("lora", "eager"), ("full", "sdpa")):
        if method == "full" and name.startswith("Gemma4"):  # Its 4.6 billion weights would not fit.
            continue
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoConfig.for_model(kind, **sizes, dtype="bfloat16").save_pretrained(folder)
            plan = plan_of(folder, 1, TOKENS_OF_ARCHITECTURES, "--attention", attention)[method]
            runs = (measure(folder, method, 1, TOKENS_OF_ARCHITECTURES, attention, on) for on in (True, False))
            peak, stock = (trained.peak_live for _, trained in runs)
        ours = f"{peak // MIB:,}", f"{plan['peak'] // MIB:,}", f"{plan['peak'] / peak - 1:+.0%}"
        print_row(name, method, attention, *ours, f"{stock // MIB:,}", f"{plan['without_mpsfix'] / stock - 1:+.0%}")


def save_empty_weights(folder):
    """Writes a bfloat16 checkpoint of zeros for the folder's config. It is a sparse file, which takes no disk space."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    header, end = {}, 0
    for name, weight in model.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    text = json.dumps(header).encode()
    with open(os.path.join(folder, "model.safetensors"), "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def run_qwen3_8b():
    self_checks.run = one_job.with_real_values(self_checks.run)
    print_heading("Layers", "Tensors while loading, MiB", "Tensors in training, MiB", "Driver, MiB")
    with tempfile.TemporaryDirectory() as folder:
        save("Qwen3-8B", LAYERS_OF_8B, "bfloat16", folder, with_weights=False)
        plan = planned(folder, "qlora", 1, TOKENS_OF_8B, "--memory", "16GB")
        save_empty_weights(folder)
        loaded, trained = measure(folder, "qlora", 1, TOKENS_OF_8B)
    sizes = loaded.peak_live, trained.peak_live, trained.peak_reserved
    print_row(LAYERS_OF_8B, *(f"{size // MIB:,}" for size in sizes))
    print(f"\nThe budget is {BUDGET_OF_16_GB / MIB:,.0f} MiB. `mpsfix plan` gives {plan // MIB:,} MiB.")


def largest_for_each_mac():
    print_heading("Mac", *METHODS.values())
    for ram in (8, 16, 32):
        largest = dict.fromkeys(METHODS, "none")
        for size, layers in LAYERS_OF_QWEN3.items():
            with tempfile.TemporaryDirectory() as folder:
                save(f"Qwen3-{size}", layers, "bfloat16", folder, with_weights=False)
                plans = plan_of(folder, 1, TOKENS_OF_8B, "--memory", f"{ram}GB")
            largest |= {method: size + ", barely" * plan["barely"] for method, plan in plans.items() if plan["fits"]}
        print_row(f"{ram} GB", *largest.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part",
        choices=("plan", "architectures", "8b", "largest"),
        help="for architectures and 8b set MPSSIM_DRY=1, and for 8b MPSSIM_RECOMMENDED_GIB=10.67 too",
    )
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--runs", nargs="+", type=int, default=range(len(RUNS)), help="of plan, counted from 0")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch._dynamo.config.disable = True  # the simulated device has no compiler, and bitsandbytes would try it often
    print("Simulated device.\n")
    if options.part == "plan":
        compare_with_plan([RUNS[at] for at in options.runs])
    elif options.part == "architectures":
        compare_architectures(options.models)
    elif options.part == "8b":
        run_qwen3_8b()
    else:
        largest_for_each_mac()


if __name__ == "__main__":
    main()
