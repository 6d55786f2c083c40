import numpy as np
import pytest
import torch

import mpsfix


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def saved_doubles(**options):
    torch.save({"x": doubles(9, 0.5, 9, 2)[1::2]}, "doubles.pt")
    return torch.load("doubles.pt", **options)["x"]


def test_a_scripts_own_moves_are_narrowed_and_the_first_line_is_named(said):
    moves = [
        lambda: doubles(0.5, 2).to("mps", non_blocking=True),
        lambda: torch.tensor(np.array([0.5, 2]), device="mps"),
        lambda: torch.as_tensor([np.float64(0.5), np.float64(2)], device="mps"),
        lambda: torch.ones_like(doubles(0, 0), device="mps") * doubles(0.5, 2).float().to("mps"),
        lambda: torch.nn.Embedding.from_pretrained(doubles(0.5, 2)[None]).to("mps").weight[0],
        lambda: saved_doubles(map_location="mps"),
    ]
    for move in moves:
        with pytest.raises(TypeError, match="float64"):
            move()
    mpsfix.enable()
    for moved in (move() for move in moves):
        assert (moved.device.type, moved.dtype, moved.tolist()) == ("mps", torch.float32, [0.5, 2])
    (notice,) = said("float32")
    assert f"{__file__}:{moves[0].__code__.co_firstlineno}." in notice


REQUESTS = [
    "x.double()",
    "x.to(torch.float64)",
    "x.cpu().to(device=x.device, dtype=float)",
    "x.type(torch.double)",
    "x.cumsum(0, dtype=torch.float64)",
    "x.new_tensor([1.0], dtype=torch.float64)",
    "torch.arange(1, 2, dtype=torch.float64, device=x.device)",
    "torch.ones_like(x, dtype=torch.float64)",
    "torch.nn.LayerNorm(1).to(x.device).double().weight",
]


def test_a_librarys_requests_are_narrowed_and_a_scripts_keep_their_error(said):
    names = {"__name__": "anything", "torch": torch, "x": torch.ones(1, device="mps", dtype=torch.float16)}
    mpsfix.enable()
    for request in REQUESTS:
        with pytest.raises(TypeError, match="float64") as caught:
            eval(compile(request, "train.py", "eval"), names)
        assert "MPSFIX_DEVICE=cpu" in caught.value.__notes__[0]
        made = eval(compile(request, "site-packages/library.py", "eval"), names)
        assert (made.device.type, made.dtype, made.tolist()) == ("mps", torch.float32, [1]), request
    (notice,) = said("float32")
    assert "library.py:1" in notice


@pytest.mark.parametrize(
    "request_",
    [
        "torch.tensor(np.array([1.7e9 + 0.25]), device='cuda')",
        "torch.tensor([1e-60j], dtype=torch.complex128).cuda()",
        "torch.arange(1.7e9, 1.7e9 + 3, dtype=torch.float64, device='cuda')",
        "torch.full((1,), 1e-300, dtype=torch.float64, device='cuda')",
        "ids.double()",
        "ids.to(torch.float64)",
        "torch.as_tensor(ids, dtype=torch.float64)",
        "(ids // 2 + torch.arange(2).cuda()).cumsum(0, dtype=torch.float64)",
    ],
)
def test_a_value_that_would_collapse_is_refused(request_):
    mpsfix.configure(device="cuda")
    mpsfix.enable()
    with pytest.raises(mpsfix.MpsfixError, match="cannot hold"):
        eval(request_, {"torch": torch, "np": np, "ids": torch.tensor([2**24 + 1]).cuda()})
