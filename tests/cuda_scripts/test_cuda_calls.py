import pytest
import torch
from torch import nn

import mpsfix
import support
from support import MIB, stock_and_fixed


def redirect(**settings):
    mpsfix.configure(**settings)
    mpsfix.enable()
    torch.ones(1).cuda()


def timed_on_a_stream():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(side)
    end.record()
    return start.elapsed_time(end) > 0


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_calls_that_raised_are_answered(device, said):
    claims = [
        lambda: len(torch.cuda.get_device_name(0)) > 0,
        lambda: torch.cuda.get_device_properties("cuda").total_memory == torch.cuda.mem_get_info()[1] > 2**30,
        lambda: torch.cuda.get_device_capability() >= (7, 0),
        lambda: torch.cuda.set_device(0) is None and torch.cuda.current_device() == 0,
        lambda: torch.cuda.reset_peak_memory_stats() is None,
        lambda: "allocated" in torch.cuda.memory_summary(),
        timed_on_a_stream,
    ]
    for claim in claims:
        with pytest.raises((AssertionError, AttributeError, KeyError, RuntimeError)):
            claim()
    mpsfix.configure(device=device)
    mpsfix.enable()
    assert [claim() for claim in claims] == [True] * len(claims)
    assert len(said("synchronize calls go to")) == 1


@pytest.mark.simulated
def test_waiting_and_emptying_reach_the_device_only_for_a_redirected_script():
    def counts():
        torch.cuda.empty_cache()
        return support.mpssim.stats().empty_cache_calls, torch.cuda.device_count()

    mpsfix.enable()
    assert counts() == (0, 0)
    redirect()
    assert counts() == (1, 1)
    waits = support.mpssim.stats().synchronizations
    torch.cuda.synchronize()
    assert support.mpssim.stats().synchronizations == waits + 1


def test_memory_figures(allocator):
    redirect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    held = torch.empty(MIB, device="cuda")
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() == before + 4 * MIB
    del held
    assert torch.cuda.max_memory_reserved() >= torch.cuda.max_memory_allocated() == before + 4 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == before


def test_seeds_and_states_repeat_draws():
    def draw():
        return torch.rand(3, device="cuda").tolist()

    mpsfix.enable()
    torch.manual_seed(1)
    torch.cuda.manual_seed(7)  # before anything has been redirected
    first = draw()
    state, second = torch.cuda.get_rng_state(), draw()
    torch.cuda.manual_seed_all(7)
    assert draw() == first != second
    draw()
    torch.cuda.set_rng_state(state)
    assert draw() == second


@pytest.mark.parametrize("is_early", [False, True])
def test_a_state_from_a_real_card_repeats_its_draws(is_early):
    def draw_from(state):
        torch.cuda.set_rng_state_all([torch.full((16,), state, dtype=torch.uint8)])
        return torch.rand(3, device="cuda").tolist()

    mpsfix.enable() if is_early else redirect()
    assert draw_from(1) == draw_from(1) != draw_from(2)


def test_a_state_that_cannot_be_restored_is_refused():
    mpsfix.enable()
    states = torch.cuda.get_rng_state_all()
    redirect()
    with pytest.raises(mpsfix.MpsfixError, match="no random state"):
        torch.cuda.set_rng_state_all(states)
    with pytest.raises(mpsfix.MpsfixError, match="no random state"):
        torch.cuda.set_rng_state(torch.zeros(5, dtype=torch.uint8))


def test_an_empty_list_of_states_from_a_checkpoint_restores_nothing():
    redirect()
    state = torch.cuda.get_rng_state()
    torch.cuda.set_rng_state_all([])
    assert torch.cuda.get_rng_state().equal(state)


def test_a_state_that_is_read_first_of_all_can_be_restored():
    mpsfix.enable()
    torch.cuda.manual_seed(7)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="mps").tolist()
    torch.cuda.set_rng_state(state)
    assert torch.rand(3, device="mps").tolist() == first and torch.cuda.initial_seed() == 7


@pytest.mark.parametrize("options", [{}, {"device_type": "cuda"}, {"devices": [0], "device_type": "cuda"}])
def test_fork_rng_restores_the_gpus_generator(options):
    redirect()
    with torch.random.fork_rng(**options):
        inside = torch.rand(3, device="cuda").tolist(), torch.rand(3).tolist()
    assert (torch.rand(3, device="cuda").tolist(), torch.rand(3).tolist()) == inside


def test_a_script_for_mps_keeps_its_draws_and_its_precision():
    def run():
        torch.manual_seed(1)
        torch.cuda.manual_seed(7)
        with pytest.warns(UserWarning, match="Disabling"), torch.autocast("cuda"):
            return nn.Linear(2, 2).to("mps")(torch.rand(2, device="mps")).tolist()

    stock, fixed = stock_and_fixed(run)
    assert stock == fixed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("made_early", "device"), [(True, "auto"), (False, "auto"), (True, "cpu")])
def test_autocast_and_the_scaler_follow(made_early, device):
    mpsfix.configure(device=device)
    mpsfix.enable()
    if not made_early:
        redirect()
    autocast, scaler = torch.cuda.amp.autocast(), torch.cuda.amp.GradScaler(init_scale=2.0**20)
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2).cuda()
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), layer.bias.tolist()
    with autocast:
        output = layer(x)
        with torch.autocast(device_type="cuda", enabled=False):
            assert (output.dtype, layer(x).dtype) == (torch.float16, torch.float32)
    scaler.scale(output.float().sum()).backward()  # the gradient overflows
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), layer.bias.tolist()) == (2.0**19, before)
    assert not torch.amp.GradScaler(enabled=False).is_enabled()


@pytest.mark.simulated
def test_mixed_precision_stays_off_on_a_torch_without_it():
    support.mpssim.reset("2.4")
    redirect()
    with pytest.warns(UserWarning, match="Disabling"), torch.autocast("cuda", torch.bfloat16):
        assert nn.Linear(2, 2).cuda()(torch.ones(2).cuda()).dtype == torch.float32


def step_of_a_plain_model(weights):
    torch.optim.SGD([nn.Parameter(torch.empty(weights))], 0.1).step()


def call_of_a_transformer(weights):
    model = support.classifier()
    model.bert.unused = nn.Parameter(torch.empty(weights))
    model(support.tokens(1, 4))


@pytest.mark.parametrize("run", [step_of_a_plain_model, call_of_a_transformer])
def test_a_sizeable_model_beside_an_idle_gpu_gets_one_notice(run, said):
    mpsfix.enable()
    run(30_000_000)
    assert not torch.cuda.is_available()
    run(1000)
    assert not said("idle")
    run(30_000_000)
    run(30_000_000)
    (notice,) = said("idle")
    assert f"{__file__}:" in notice


def test_no_notice_where_the_model_reaches_the_gpu_or_the_cpu_was_chosen(said):
    for arguments in ({}, support.USE_CPU):
        mpsfix.disable()
        support.start_afresh()
        mpsfix.enable()
        torch.cuda.is_available()
        support.trainer(**arguments).train()
        step_of_a_plain_model(30_000_000)
    assert not said("idle")
