"""Whatever a program does with deferred logits gives stock's result."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import mpssim
from loss.bare import assert_same, cross_entropy, head

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Tagged(torch.Tensor):
    pass


@program
def own_autograd_function(z, y):
    return [cross_entropy(Reversal.apply(z), y)]


@program
def writes_reach_views_and_not_copies(z, y):
    doubled, view = z * 2, z[:, 1:]
    z[..., 0] = -3
    z /= 2
    return [cross_entropy(doubled, y) + cross_entropy(view, y[:, 1:]) + cross_entropy(z, y)]


@program
def written_between_loss_and_backward(z, y):
    loss = cross_entropy(z, y)
    z.mul_(2)
    return [loss + z.mean()]


@program
def gradient_penalty_on_the_logits(z, y):
    loss = cross_entropy(torch.tanh(z), y, label_smoothing=0.1)
    (gradient,) = torch.autograd.grad(loss, z, create_graph=True)
    return [loss + 100 * gradient.square().sum(), gradient]


@program
def gradient_of_the_log_probabilities(z, y):
    log_probs = z.flatten(0, 1).log_softmax(1)
    loss = F.nll_loss(log_probs, y.flatten())
    gradients = torch.autograd.grad(loss, [log_probs, z], create_graph=True)
    return [loss + 100 * gradients[1].square().sum(), *gradients]


@program
def entries_picked_without_a_softmax(z, y):
    return [F.nll_loss(z.flatten(0, 1), y.flatten()), z.gather(2, y[..., None].clamp(min=0))]


@program
def gradient_retained_after_the_loss(z, y):
    loss = cross_entropy(z[:, 1:], y[:, :-1])
    z.retain_grad()
    loss.backward(retain_graph=True)
    return [loss, z.grad.clone()]


@program
def backward_into_the_logits_alone(z, y):
    loss = cross_entropy(z, y)
    loss.backward(inputs=[z], retain_graph=True)
    return [loss, z.grad.clone()]


@program
def hook_that_changes_the_gradient(z, y):
    scaled = z * 2
    scaled.register_hook(lambda gradient: gradient.clamp(min=-1e-3))
    return [cross_entropy(scaled, y)]


@program
def backward_twice(z, y):
    loss = cross_entropy(z, y)
    (3 * loss).backward(retain_graph=True)
    return [loss]


@program
def detached_and_made_a_leaf(z, y):
    leaf = z.detach().requires_grad_()
    cross_entropy(leaf, y).backward()
    return [cross_entropy(z, y), leaf.grad]


@program
def read_in_inference_mode(z, y):
    with torch.inference_mode():
        numbers = cross_entropy(z[:, 1:].contiguous().to(torch.float32), y[:, 1:]).item(), z[0].sum().item()
    return [cross_entropy(z, y), *numbers]


@program
def copied_and_stored(z, y):
    file = io.BytesIO()
    torch.save(z, file)
    copies = [
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        pickle.loads(pickle.dumps(z)),
        copy.deepcopy(z.detach()),
        copy.copy(z.detach()),
    ]
    assert all(type(one) is torch.Tensor for one in copies) and copies[0].requires_grad
    return [cross_entropy(z, y), *copies]


@program
def many_copied_at_once(z, y):
    return [cross_entropy(z, y), *copy.deepcopy([z.detach()[row] for row in range(len(z))])]


@program
def printed_and_converted(z, y):
    text = repr(z.detach()) + f"{z[0, 0, 0]:.3f}" + str(z).partition("grad_fn")[0]
    assert "Deferred" not in text and isinstance(z, torch.Tensor)
    return [z.sum(), torch.tensor(z.tolist()), np.asarray(z.detach().cpu()), z.numpy(force=True), len(text)]


@program
def memory_is_shared(z, y):
    assert z[1].data_ptr() - z.data_ptr() == z[0].nbytes
    z.data.mul_(2)
    z.detach()[0] = 1
    return [cross_entropy(z, y), z]


@program
def data_is_replaced(z, y):
    z.data = torch.ones_like(z)
    return [cross_entropy(z, y), z]


@program
def reshaped_in_place(z, y):
    z.unsqueeze_(0).transpose_(1, 2)
    return [z.square().sum(), z]


@program
def made_into_other_classes(z, y):
    early = torch.nn.Parameter(z)
    tagged = z.as_subclass(Tagged) + z
    assert type(tagged) is Tagged and isinstance(torch.nn.Parameter(z), torch.nn.Parameter)
    return [cross_entropy(z, y), early, tagged]


@program
def mixed_with_a_subclass_that_dispatches(z, y):
    pair = TwoTensor(torch.ones_like(y[..., None]), 2 * torch.ones_like(y[..., None]))
    return [cross_entropy(z, y), (z.detach() * pair).b]


@program
def gathered(z, y):
    joined = torch.cat([z, z * 2])
    return [joined.square().mean(), torch.stack(list(z)), y[..., None] + z, *z.chunk(2)]


@program
def soft_targets(z, y):
    return [F.cross_entropy(z.flatten(0, 1), (z.detach() * 2).softmax(-1).flatten(0, 1))]


@program
def transformed(z, y):
    return [torch.vmap(cross_entropy)(z, y).sum(), torch.func.grad(cross_entropy)(z, y)]


@program
def loss_in_a_checkpoint(z, y):
    losses = [checkpoint(cross_entropy, z, y, use_reentrant=reentrant) for reentrant in (False, True)]
    return [sum(losses), z.argmax(-1)]


@program
def read_by_several_threads(z, y):
    with ThreadPoolExecutor(4) as pool:
        return [cross_entropy(z, y), *pool.map(lambda row: (z[row] * 2).sum(), range(4))]


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    results = []
    for deferred in (True, False):
        run = head(deferred)
        values = PROGRAMS[name](run.logits, run.labels)
        values[0].backward()
        results.append([*values, *run.gradients()])
    assert_same(*results)


def test_a_second_derivative_of_the_weights():
    results = []
    for deferred in (True, False):
        run = head(deferred)
        first = torch.autograd.grad(cross_entropy(run.logits * 2, run.labels), run.operands, create_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()
        results.append([*first, *run.gradients()])
    assert_same(*results)


def test_a_vectorized_jacobian_of_the_weights():
    results = []
    for deferred in (True, False):
        run = head(deferred)
        losses = cross_entropy(run.logits, run.labels, reduction="none").view(run.labels.shape).sum(1)
        rows = torch.eye(len(losses), device="mps")
        results.append(torch.autograd.grad(losses, run.operands, rows, is_grads_batched=True))
    assert_same(*results)


@pytest.mark.simulated
@pytest.mark.parametrize("learning", [True, False])
def test_reading_takes_no_more_memory_than_stock(learning):
    peaks = []
    for deferred in (True, False):
        mpssim.reset()
        with torch.set_grad_enabled(learning):
            run = head(deferred, shape=(4, 64, 128, 8000))
            run.logits.sum()
        peaks.append(mpssim.stats().peak_live)
        del run
    assert peaks[0] <= peaks[1] + 4 * 64 * 128 * 4 + 8000 * 4 + 4096  # copies of the hidden states and the bias


def leading(z, draw):
    return draw.randrange(z.dim() - 1) if z.dim() > 1 else 0


def cut(z, draw):
    return z[(slice(None),) * leading(z, draw) + (slice(draw.randrange(2), None, draw.choice([1, 1, 2])),)]


def drawn(z, draw, size):
    return torch.rand(size, generator=torch.Generator().manual_seed(draw.randrange(99))).to(z.device)


NOTED = [
    cut,
    lambda z, draw: z.select(leading(z, draw), 0) if z.dim() > 2 else z,
    lambda z, draw: z.transpose(leading(z, draw), leading(z, draw)),
    lambda z, draw: z.unsqueeze(leading(z, draw)),
    lambda z, draw: z.reshape(-1, z.shape[-1]),
    lambda z, draw: z.contiguous(),
    lambda z, draw: z.clone(),
    lambda z, draw: z.to(draw.choice([torch.half, torch.bfloat16])).float(),
    lambda z, draw: z * draw.choice([2, -0.5]),
    lambda z, draw: z / 3,
    lambda z, draw: z.tanh(),
    lambda z, draw: z + drawn(z, draw, z.shape[-1]),
    lambda z, draw: z[drawn(z, draw, z.shape[:-1]) < 0.9],
    lambda z, draw: z.detach(),
    lambda z, draw: z.log_softmax(-1),
]
OTHERS = [
    lambda z, draw: z.mul_(0.5),
    lambda z, draw: z.masked_fill_(drawn(z, draw, z.shape) < 0.1, -2),
    lambda z, draw: z.transpose(0, -1),
    lambda z, draw: z[..., : z.shape[-1] // 2 + 1],
    lambda z, draw: z.expand(2, *z.shape),
    lambda z, draw: z.log_softmax(0),
    lambda z, draw: z - z.mean(),
    lambda z, draw: z * 0,
    lambda z, draw: Reversal.apply(z).clone(),
]


def random_program(seed, deferred):
    draw = random.Random(seed)
    run = head(deferred, trained=draw.random() < 0.5, seed=seed)
    tensors, losses = [run.logits], [run.operands[0].sum() * 0]
    for _ in range(draw.randrange(2, 12)):
        z = draw.choice(tensors[-3:])
        if draw.random() < 0.3 and z.numel():
            labels = (drawn(z, draw, z.shape[:-1]) * z.shape[-1]).long()
            labels[drawn(z, draw, labels.shape) < 0.3] = -100
            options = dict(reduction=draw.choice(["sum", "none"]), label_smoothing=draw.choice([0.0, 0.1]))
            if draw.random() < 0.25:
                tensors.append(z.log_softmax(-1))
                loss = torch.gather(tensors[-1], dim=-1, index=labels.clamp(min=0)[..., None])
            else:
                loss = cross_entropy(z, labels, **options)
            losses.append((loss * drawn(z, draw, loss.shape)).sum())
        elif z.numel():
            tensors.append(draw.choice(NOTED if draw.random() < 0.88 else OTHERS)(z, draw))
    kept = [z for z in tensors if draw.random() < 0.15 and z.grad_fn is not None]
    for z in kept:
        z.retain_grad()
    sum(losses).backward()
    with torch.no_grad():
        run.operands[1].add_(1)
    layouts = [(z.shape, z.dtype, z.requires_grad, z.is_contiguous()) for z in tensors]
    return layouts, [*losses, *tensors], [*run.gradients(), *(z.grad for z in kept)], run.figures


def test_random_chains_of_operations():
    chunked = 0
    for seed in range(250):
        try:
            layouts, values, gradients, _ = random_program(seed, False)
        except RuntimeError:  # such as a write to a tensor that backward needs
            continue
        ours = random_program(seed, True)
        assert ours[0] == layouts, seed
        assert_same(ours[1], values, 1e-4)
        assert_same(ours[2], gradients, 1e-2)  # stock rounds a gradient at each cast to half precision
        chunked += "losses_in_chunks" in ours[3]
    assert chunked > 90
