"""Training programs whose models are not from transformers. The tests and benchmarks/any_model.py share them."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mpsfix


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden):
        heads = self.mix(self.norms[0](hidden)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return hidden + self.feed(self.norms[1](hidden))


class GPT(nn.Module):
    """Its parts have no usual names."""

    def __init__(self, words=8192, width=64, depth=16):
        super().__init__()
        self.body = nn.ModuleDict({"table": nn.Embedding(words, width)})
        self.body["rest"] = nn.ModuleList(nn.ModuleList(Block(width) for _ in range(depth // 2)) for _ in range(2))
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))

    def forward(self, ids):
        hidden = self.body["table"](ids)
        for block in (block for half in self.body["rest"] for block in half):
            hidden = block(hidden)
        return self.last(hidden)


def convolutions(inputs, outputs):
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Pair(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(*convolutions(inputs, outputs), *convolutions(outputs, outputs))


class UNet(nn.Module):
    """No list at all, and skip connections."""

    def __init__(self, width=16):
        super().__init__()
        self.one, self.two, self.three = Pair(3, width), Pair(width, 2 * width), Pair(2 * width, 2 * width)
        self.four, self.five, self.six = Pair(4 * width, width), Pair(2 * width, width), nn.Conv2d(width, 3, 1)

    def forward(self, images):
        near = self.one(images)
        far = self.two(F.max_pool2d(near, 2))
        hidden = self.four(torch.cat([far, F.interpolate(self.three(F.max_pool2d(far, 2)), scale_factor=2)], 1))
        return self.six(self.five(torch.cat([near, F.interpolate(hidden, scale_factor=2)], 1)))


def chain(width=16, depth=16):
    return nn.Sequential(
        *convolutions(3, width),
        *(one for _ in range(depth) for one in convolutions(width, width)),
        nn.Conv2d(width, 3, 1),
    )


def diffusion_unet():
    import diffusers

    kinds = dict(down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"], layers_per_block=2)
    kinds |= dict(up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"], cross_attention_dim=16, attention_head_dim=1)
    return with_lora(diffusers.UNet2DConditionModel(**kinds, block_out_channels=[32, 64]))


def diffusion_transformer():
    import diffusers

    sizes = dict(num_attention_heads=2, attention_head_dim=32, num_layers=12, sample_size=16, num_embeds_ada_norm=10)
    return diffusers.DiTTransformer2DModel(**sizes)


def with_lora(model):
    import peft

    model.requires_grad_(False).add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"]))
    return model


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=10, **options)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to("mps")


def next_word(model, rows):
    ids = torch.randint(8192, (rows, 129), generator=torch.Generator().manual_seed(0)).to("mps")
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def same_image(model, rows):
    return F.mse_loss(model(images := noise(rows, 3, 48, 48)), images)


def classify(model, rows):
    return F.cross_entropy(model(noise(rows, 3, 96, 96)), torch.arange(rows).to("mps") % 10)


def denoise_by_prompt(model, rows):
    return F.mse_loss(model(latents := noise(rows, 4, 16, 16), 1, noise(rows, 3, 16)).sample, latents)


def denoise_by_class(model, rows):
    steps = torch.arange(rows).to("mps") % 10
    return F.mse_loss(model(latents := noise(rows, 4, 16, 16), steps, steps).sample, latents)


def checkpoint_each(kind):
    def enable(model):
        for block in (part for part in model.modules() if isinstance(part, kind)):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    return enable


def checkpoint_in_segments(model):
    members = list(model)
    parts = [nn.Sequential(*members[start : start + 12]) for start in range(0, len(members), 12)]
    model.forward = lambda images: functools.reduce(
        lambda hidden, part: checkpoint(part, hidden, use_reentrant=False), parts, images
    )


def diffusers_checkpointing(model):
    model.enable_gradient_checkpointing()


def timms_checkpointing(model):
    model.set_grad_checkpointing()


def in_a_loop(model, loss_of, backward=torch.Tensor.backward):
    """Two steps; each one's loss and gradient norm."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, numbers = torch.optim.AdamW(weights, 1e-4), []
    for _ in range(2):
        backward(loss := loss_of(model))
        numbers += [loss.item(), float(nn.utils.clip_grad_norm_(weights, 1.0))]
        optimizer.step()
        optimizer.zero_grad()
    return numbers


def unchanged(model, loss_of):
    return in_a_loop(model.to("mps"), loss_of)


def prepared(model, loss_of):
    return in_a_loop(mpsfix.prepare(model).to("mps"), loss_of)


def with_accelerate(model, loss_of):
    import accelerate

    accelerator = accelerate.Accelerator()
    return in_a_loop(accelerator.prepare(model), loss_of, accelerator.backward)


def with_trainer(model, loss_of):
    import transformers

    import support

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, labels):
            return {"loss": loss_of(self.inner)}

    parts = {"data_collator": None}
    trainer = support.trainer(WithLoss(), [{"labels": 0}], with_trainer=parts, logging_steps=1)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [float(entry[name]) for entry in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]


def on_an_arm_processor():
    """Lightning uses MPS on no other."""
    return mock.patch("platform.processor", lambda: "arm")


def with_lightning(model, loss_of):
    import lightning

    numbers = []

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            numbers.append((loss := loss_of(self.inner)).detach())
            return loss

        def on_before_optimizer_step(self, optimizer):
            numbers.append(float(nn.utils.clip_grad_norm_(self.parameters(), 1.0)))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    module = Module()
    module.inner = model
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    # After an error Lightning may leave its signal handlers, which would keep the model.
    with on_an_arm_processor(), mock.patch("signal.signal"):
        lightning.Trainer(accelerator="mps", max_steps=2, barebones=True).fit(module, [0, 1])
    return list(map(float, numbers))


@dataclass(frozen=True)
class Program:
    build: Callable
    loss: Callable
    rows: int
    caller: Callable
    enable_checkpointing: Callable

    def run(self, share_of_rows=1.0, checkpointing=False):
        torch.manual_seed(0)
        model = self.build().train()
        if checkpointing:
            self.enable_checkpointing(model)
        return self.caller(model, functools.partial(self.loss, rows=int(self.rows * share_of_rows)))


small_vit = functools.partial(from_timm, "vit_tiny_patch16_224", img_size=96, patch_size=8, embed_dim=96)
PROGRAMS = {
    "GPT, accelerate": Program(GPT, next_word, 16, with_accelerate, checkpoint_each(Block)),
    "GPT, accelerate, larger batch": Program(GPT, next_word, 40, with_accelerate, checkpoint_each(Block)),
    "GPT, Trainer": Program(GPT, next_word, 16, with_trainer, checkpoint_each(Block)),
    "GPT, Lightning": Program(GPT, next_word, 16, with_lightning, checkpoint_each(Block)),
    "U-Net, prepare": Program(UNet, same_image, 128, prepared, checkpoint_each(Pair)),
    "Sequential, prepare": Program(chain, same_image, 96, prepared, checkpoint_in_segments),
    "diffusers UNet, LoRA": Program(diffusion_unet, denoise_by_prompt, 64, unchanged, diffusers_checkpointing),
    "diffusers DiT": Program(diffusion_transformer, denoise_by_class, 192, unchanged, diffusers_checkpointing),
    "timm ResNet": Program(functools.partial(from_timm, "resnet26t"), classify, 24, prepared, timms_checkpointing),
    "timm ViT": Program(small_vit, classify, 64, with_accelerate, timms_checkpointing),
}
