"""Inference that reads few positions of the logits computes only those."""

import pytest
import torch

import mpssim
import support

pytestmark = pytest.mark.simulated
ENDS = torch.tensor([255, 17, 100, -1])
READERS = {
    "two words of the last position": lambda logits: torch.stack([logits[:, -1, :][:, 5], logits[:, -1, 6]], 1),
    "a list of words": lambda logits: logits[:, -1, [5, 9]],
    "each row's own end": lambda logits: logits[torch.arange(4), ENDS][:, 5] * 2,
    "a softmax": lambda logits: logits[:, -1].softmax(-1)[:, 3],
    "one number": lambda logits: torch.tensor(logits[2, 7, 11].item()),
    "a list": lambda logits: torch.tensor(logits[:, -2:, 10:13].transpose(1, 2).tolist()),
    "a difference": lambda logits: logits[:, -1, 1] - logits[:, -1, 2],
}


def read(reader, mode):
    model = support.language_model(vocab_size=32_000).to("mps").eval()
    with mode():
        return reader(model(support.tokens(4, 256).to("mps")).logits).cpu(), mpssim.stats().peak_live


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reader", READERS)
def test_the_other_positions_are_never_built(reader, mode, without_self_checks):
    (expected, stock_peak), (found, peak) = support.stock_and_fixed(lambda: read(READERS[reader], mode))
    torch.testing.assert_close(found, expected)
    assert peak < stock_peak / 10


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_after_such_a_read_reaches_every_view(mode):
    def reader(logits):
        last = logits[:, -1]
        before = last[:, 5] + 0
        logits[:, -1, 5] = 7
        last.add_(1)
        return torch.stack([before, last[:, 5], logits[:, -1, 5]])

    torch.testing.assert_close(*support.stock_and_fixed(lambda: read(reader, mode)[0]))


def test_a_write_to_a_part_from_unsafe_split_reaches_the_logits():
    def reader(logits):
        logits[:, -1].unsafe_split(2)[0].fill_(7)
        return logits[:, -1, 5]

    stock, fixed = support.stock_and_fixed(lambda: read(reader, torch.no_grad)[0])
    torch.testing.assert_close(fixed, stock)
    assert stock[0] == 7


def test_a_logit_has_one_value_however_it_is_read():
    def reader(logits):
        best = [logits[row, -1].max() for row in range(4)]
        of_last = [(logits[:, -1] == one).sum() for one in best]
        return torch.stack(of_last + [(logits.contiguous().view(-1) == one).sum() > 0 for one in best])

    stock, fixed = support.stock_and_fixed(lambda: read(reader, torch.no_grad)[0])
    assert stock.tolist() == fixed.tolist() == [1] * 8


LAYOUTS = {
    "transposed positions": lambda logits: logits[:, -4:, :10].transpose(0, 1).exp(),
    "transposed indices": lambda logits: logits[torch.arange(4).view(2, 2).T, ENDS.view(2, 2).T],
}


@pytest.mark.parametrize("reader", LAYOUTS)
def test_a_result_has_stocks_strides(reader):
    def strides():
        return read(lambda logits: torch.tensor(LAYOUTS[reader](logits).stride()), torch.no_grad)[0].tolist()

    stock, fixed = support.stock_and_fixed(strides)
    assert stock == fixed
