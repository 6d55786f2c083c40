"""Attention in blocks against torch's own, in float64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import mpssim
import support
from mpsfix.features.attention import blocks as attention_blocks
from mpsfix.features.attention import function as attention
from mpsfix.features.attention.masks import MaskReader

LENGTH = 300


def tensors(queries=LENGTH, keys=LENGTH, key_heads=4, value_size=8, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (2, queries, 4, 8), (2, keys, key_heads, 8), (2, keys, key_heads, value_size)
    return [torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def causal(length=LENGTH):
    return torch.ones(length, length, dtype=torch.bool).tril()


def real_keys(first, end):
    visible = torch.ones(2, 1, 1, LENGTH, dtype=torch.bool)
    visible[1, ..., :first] = visible[1, ..., end:] = False
    return visible


def additive(mask, hidden):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, hidden)


def bias(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


CASES = {
    "no mask": lambda: (tensors(), {}),
    "no padding": lambda: (tensors(256, 256), {"is_causal": True}),
    "causal, scaled": lambda: (tensors(), {"is_causal": True, "scale": 0.7}),
    "causal, more keys": lambda: (tensors(150, 300), {"is_causal": True}),
    "causal, more queries": lambda: (tensors(300, 150), {"is_causal": True}),
    "causal, grouped, a short last block": lambda: (tensors(600, 600, 2), {"is_causal": True, "enable_gqa": True}),
    "causal, far more keys": lambda: (tensors(140, 700), {"is_causal": True}),
    "early queries see the last keys": lambda: (tensors(700, 700), {"attn_mask": causal(700).flip(0)}),
    "grouped": lambda: (tensors(key_heads=2), {"is_causal": True, "enable_gqa": True}),
    "one key head, broadcast": lambda: (tensors(key_heads=1), {}),
    "cross, other value size": lambda: (tensors(170, value_size=5), {"attn_mask": real_keys(0, 100)}),
    "three axes": lambda: ([t[0] for t in tensors()], {"attn_mask": causal()[None]}),
    "right padding": lambda: (tensors(key_heads=2), {"attn_mask": causal() & real_keys(0, 200), "enable_gqa": True}),
    "rows with no key": lambda: (tensors(), {"attn_mask": causal() & real_keys(140, 300)}),
    "rows of -inf": lambda: (tensors(), {"attn_mask": additive(causal() & real_keys(140, 300), -torch.inf)}),
    "rows of the lowest float": lambda: (tensors(), {"attn_mask": additive(causal() & real_keys(140, 300), -1e300)}),
    "a mild additive mask": lambda: (tensors(), {"attn_mask": additive(causal(), -3)}),
    "nothing visible": lambda: (tensors(), {"attn_mask": causal() & False}),
    "sliding window": lambda: (tensors(700, 700), {"attn_mask": causal(700).triu(-90)}),
    "expanded mask": lambda: (tensors(), {"attn_mask": real_keys(0, 77).expand(2, 4, LENGTH, LENGTH)}),
    "mask of queries": lambda: (tensors(), {"attn_mask": real_keys(0, 77).mT}),
    "mask for each head": lambda: (tensors(), {"attn_mask": torch.rand(2, 4, LENGTH, LENGTH) < 0.01}),
    "learned bias": lambda: (tensors(key_heads=2), {"attn_mask": bias(1, 4, LENGTH, LENGTH), "enable_gqa": True}),
    "learned bias of keys": lambda: (tensors(), {"attn_mask": bias(2, 1, 1, LENGTH)}),
    "frozen keys": lambda: ([t.requires_grad_(i != 1) for i, t in enumerate(tensors())], {"is_causal": True}),
    "only values learn": lambda: ([t.requires_grad_(i == 2) for i, t in enumerate(tensors())], {}),
    "one tensor thrice": lambda: (tensors()[:1] * 3, {"is_causal": True}),
}


def blocked(*args, **kwargs):
    inputs = attention.AttentionInputs(*args, **kwargs)
    assert attention.why_unsupported(inputs) is None
    return attention.in_blocks(inputs, MaskReader(), seed=5)


def stock(*args, **kwargs):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def results(function, args, kwargs, order=1):
    learning = [t for t in (*args, *kwargs.values()) if torch.is_tensor(t) and t.requires_grad]
    found = [output := function(*args, **kwargs)]
    loss = output.sin().sum()
    for remaining in reversed(range(order)):
        found += (gradients := torch.autograd.grad(loss, learning, create_graph=remaining > 0))
        loss = sum(gradient.square().sum() for gradient in gradients)
    return found


@pytest.mark.parametrize("order", [1, 2], ids=["gradient", "gradient of gradient"])
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_are_torchs(case, order):
    args, kwargs = CASES[case]()
    ours = results(blocked, args, kwargs, order)
    torch.testing.assert_close(ours, results(stock, args, kwargs, order))
    assert ours[0].is_contiguous()


@pytest.mark.parametrize("case", ["no mask", "grouped", "causal, more keys", "frozen keys", "only values learn"])
def test_a_backward_pass_that_takes_a_few_heads_at_a_time(case, lower_thresholds):
    lower_thresholds(LARGEST_BLOCK=4 * 4 * 128 * 320)
    args, kwargs = CASES[case]()
    assert attention_blocks.Grid(8, args[0].shape[2], LENGTH).parts_for_usual_rows(args[1].shape[1]) == 2
    torch.testing.assert_close(results(blocked, args, kwargs), results(stock, args, kwargs))


@pytest.mark.parametrize("size", [1, 8], ids=["usual scores", "large scores"])
def test_half_precision_is_computed_in_float32(size):
    args = [(size * tensor).detach().requires_grad_() for tensor in tensors(dtype=torch.bfloat16)]
    exact = results(stock, [t.detach().double().requires_grad_() for t in args], {"is_causal": True})
    errors = [
        [
            float((found - true).detach().norm())
            for found, true in zip(results(way, args, {"is_causal": True}), exact, strict=True)
        ]
        for way in (blocked, stock)
    ]
    assert all(ours < 1.05 * theirs for ours, theirs in zip(*errors, strict=True))


def test_dropout_drops_its_share_and_backward_drops_the_same():
    query, key, _ = tensors(key_heads=2)
    identity = torch.eye(LENGTH, dtype=torch.float64).repeat(2, 2, 1, 1).requires_grad_()
    args, kwargs = (query, key, identity), {"is_causal": True, "enable_gqa": True}
    kept = blocked(*args, **kwargs, dropout_p=0.25) != 0
    assert float(kept[..., causal()].double().mean()) == pytest.approx(0.75, abs=0.005)
    assert not kept[0, 0].equal(kept[0, 1]) and not kept[..., 128:256, :128].equal(kept[..., 172:, :128])

    def with_that_mask(query, key, value, **_):
        return (stock(query, key, identity.detach(), **kwargs) * kept / 0.75) @ value.repeat_interleave(2, 1)

    for order in (1, 2):
        ours = results(blocked, args, {**kwargs, "dropout_p": 0.25}, order)
        torch.testing.assert_close(ours, results(with_that_mask, args, {}, order))


def test_batched_gradients_and_a_retained_graph():
    args = tensors()
    weights = torch.randn(3, 2, 4, LENGTH, 8, dtype=torch.float64)
    found = []
    for way in (blocked, stock):
        output = way(*args, is_causal=True)
        first = torch.autograd.grad(output, args, weights[0], retain_graph=True)
        found.append((first, torch.autograd.grad(output, args, weights, is_grads_batched=True)))
    torch.testing.assert_close(*found)


def test_a_mask_may_be_rewritten_before_backward():
    args, reader = tensors(), MaskReader()

    def twice(function):
        mask = causal()
        first = function(mask)
        second = function(mask.copy_(causal().mT))
        return torch.autograd.grad((first * second).sum(), args)

    ours = twice(lambda mask: attention.in_blocks(attention.AttentionInputs(*args, mask), reader))
    torch.testing.assert_close(ours, twice(lambda mask: stock(*args, mask)))


def test_a_mask_is_read_once_until_it_changes():
    mask, reader, grid = causal(), MaskReader(), attention_blocks.Grid(8, LENGTH, LENGTH)
    first = reader.read(mask[:, :], grid, for_backward=True)
    assert reader.read(mask[:, :], grid, for_backward=True).mask is first.mask
    assert reader.read(mask.fill_(True), grid, for_backward=True).mask.all()


def test_hidden_keys_are_left_out():
    grid = attention_blocks.Grid(8, 2048, 2048)

    def share(mask):
        blocks = attention_blocks.masked_blocks(grid, mask[None, None])
        return sum((b.queries.stop - b.queries.start) * (b.keys.stop - b.keys.start) for b in blocks) / 2048**2

    assert share(causal(2048)) == share(additive(causal(2048), torch.finfo(torch.float16).min)) < 0.6
    assert share(causal(2048).triu(-255)) < 0.25


def test_blocks_come_in_few_shapes():
    shapes = {
        (block.queries.stop - block.queries.start, block.keys.stop - block.keys.start)
        for length in range(257, 4097)
        for block in attention_blocks.unmasked_blocks(attention_blocks.Grid(8, length, length), causal=True)
    }
    assert len(shapes) < 30


@pytest.mark.parametrize(
    "change",
    [
        {"attn_mask": causal(), "is_causal": True},
        {"attn_mask": causal(9)},
        {"attn_mask": causal().long()},
        {"dropout_p": 2},
    ],
)
def test_what_torch_refuses_is_left_to_torch(change):
    with pytest.raises(RuntimeError):
        stock(*tensors(), **change)
    assert attention.why_unsupported(attention.AttentionInputs(*tensors(), **change))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("release", "query", "key"),
    [
        ("2.16", (1, 1, 12_288, 16), (1, 1, 320, 16)),
        ("2.13", (1, 1, 12_288, 16), (1, 1, 320, 16)),
        ("2.4", (1, 48, 260, 64), (1, 1, 260, 64)),
        ("2.16", (6, 8, 257, 128), (6, 8, 257, 128)),
    ],
)
def test_causal_calls_of_unusual_shapes_take_no_more_memory_than_stock(release, query, key):
    def peak():
        support.use_release(release)
        inputs = [torch.ones(shape, device="mps", requires_grad=True) for shape in (query, key, key)]
        torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True).sum().backward()
        return mpssim.stats().peak_live

    stock, fixed = support.stock_and_fixed(peak)
    assert fixed <= stock
