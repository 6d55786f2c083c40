"""NCCL, DistributedDataParallel, collectives and Lightning's ddp, in a world of one process."""

import contextlib
import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import mpsfix
import support
from other_models.programs import on_an_arm_processor


@pytest.fixture(autouse=True)
def no_group_is_left(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which a group replaces
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def start(backend="nccl", world_size=1, **options):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=world_size, **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def gradients(model, device="cpu"):
    model(torch.randn(8, 4).to(device)).square().sum().backward()
    return [weight.grad.cpu() for weight in model.parameters()]


def test_nccl_becomes_gloo_and_says_so_once(said):
    with pytest.raises(RuntimeError, match=r"(?i)nccl"):
        start()
    mpsfix.enable()
    start("cuda:nccl,cpu:gloo", device_id=torch.device("cuda", 0))
    assert dist.get_world_size(dist.new_group(backend="nccl")) == 1 and dist.barrier(device_ids=[0]) is None
    assert len(said("no NCCL")) == 1


def test_a_collective_that_was_imported_under_another_name(monkeypatch):
    mpsfix.enable()
    monkeypatch.setitem(sys.modules, "script", script := type(sys)("script"))
    exec("from torch.distributed import all_reduce as add_up", vars(script))
    start()
    script.add_up(tensor := torch.ones(2, device="mps"))
    assert tensor.tolist() == [1, 1]


def test_a_script_that_tries_nccl_gets_its_error():
    mpsfix.enable()
    try:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    except RuntimeError:
        start("gloo")
    assert not support.notes("distributed")


def test_more_processes_get_a_clear_error():
    mpsfix.enable()
    with pytest.raises(mpsfix.MpsfixError, match=r"2 processes.*--nproc_per_node 1"):
        start(world_size=2)


COLLECTIVES = {
    "all_reduce": lambda out, x, **more: dist.all_reduce(out.copy_(x), **more),
    "broadcast": lambda out, x, **more: dist.broadcast(out.copy_(x), 0, **more),
    "all_gather": lambda out, x, **more: dist.all_gather([out], x, **more),
    "all_gather_into_tensor": lambda out, x, **more: dist.all_gather_into_tensor(out, input_tensor=x, **more),
    "gather": lambda out, x, **more: dist.gather(x, gather_list=[out], **more),
    "scatter": lambda out, x, **more: dist.scatter(out, [x], **more),
    "reduce_scatter": lambda out, x, **more: dist.reduce_scatter(out, [x], **more),
    "all_to_all_single": lambda out, x, **more: dist.all_to_all_single(out, x, **more),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_gives_what_gloo_gives_on_the_cpu(name):
    def result(device, **more):
        work = COLLECTIVES[name](out := torch.zeros(3, device=device), torch.arange(3.0, device=device), **more)
        return work and work.wait(), out.tolist()

    start("gloo")
    expected = [result("cpu"), result("cpu", async_op=True)]
    with pytest.raises(RuntimeError):
        result("mps")
    mpsfix.enable()
    assert [result("mps"), result("mps", async_op=True)] == expected


def test_ddp_has_the_gradients_keys_and_random_numbers_that_it_has_on_the_cpu(said):
    start("gloo")
    reference = DistributedDataParallel(network())
    expected = gradients(reference)
    with pytest.raises(RuntimeError):
        DistributedDataParallel(network().to("mps"), device_ids=[0])
    mpsfix.enable()
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(network()).cuda(), device_ids=[0])
    with model.no_sync():
        torch.testing.assert_close(gradients(model), expected, atol=1e-4, rtol=1e-4)
    twin = copy.deepcopy(model)
    assert type(twin) is DistributedDataParallel and list(twin.state_dict()) == list(reference.state_dict())
    assert gradients(twin, "mps") and len(said("calls its module directly")) == 1


def test_a_collective_that_is_no_plain_copy_is_refused():
    mpsfix.enable()
    start()
    x = torch.ones(2).cuda()
    for collective in (
        lambda: dist.all_reduce(x, dist.ReduceOp.PREMUL_SUM(2.0)),
        lambda: dist.broadcast(x, 1),
        lambda: dist.all_gather([x.long()], x),
    ):
        with pytest.raises(mpsfix.MpsfixError):
            collective()
    dist.all_reduce(x, dist.ReduceOp.AVG)
    assert x.tolist() == [1, 1]


def test_ddp_refuses_a_hook_that_would_never_run():
    mpsfix.enable()
    start()
    model = DistributedDataParallel(network().cuda(), device_ids=[0])
    with pytest.raises(mpsfix.MpsfixError, match="communication hook"):
        model.register_comm_hook(None, lambda state, bucket: None)
    model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(mpsfix.MpsfixError, match="join"), model.join():
        pass


def test_ddp_in_a_group_that_names_no_backend_tells_its_device():
    mpsfix.enable()
    start(None)
    model = DistributedDataParallel(network().cuda(), device_ids=[0])
    assert gradients(model, model.device) and (model.device.type, model.device_ids) == ("mps", [0])


def test_a_script_that_tries_a_collective_gets_its_error():
    mpsfix.enable()
    start("gloo")
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(1, device="mps"))
    assert not support.notes("distributed") and isinstance(dist.barrier(async_op=True), dist.Work)


def test_data_parallel_moves_its_inputs():
    mpsfix.enable()
    assert nn.DataParallel(network()).cuda()(torch.ones(2, 4)).is_mps


def test_torchrun():
    Path("train.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "torch.cuda.set_device(rank := int(os.environ['LOCAL_RANK']))\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(rank), device_ids=[rank])\n"
        "dist.all_reduce(loss := model(torch.ones(2)).sum())\n"
        "print(loss.device.type, *model.state_dict())\n"
    )
    torchrun = Path(sys.executable).with_name("torchrun")
    printed = support.run(torchrun, "--standalone", "--nproc_per_node=gpu", "train.py", MPSFIX="1").stdout
    assert printed == "mps module.weight module.bias\n"


def test_a_standalone_torchrun_does_not_use_the_macs_name(monkeypatch):
    from torch.distributed import run

    def address():
        launches = []
        monkeypatch.setattr(run, "elastic_launch", lambda config, **_: lambda *_: launches.append(config))
        run.run(run.parse_args(["--standalone", "train.py"]))
        return launches[0].local_addr

    assert support.stock_and_fixed(address) == (None, "127.0.0.1")


@pytest.mark.parametrize(
    "options", [{"strategy": "ddp"}, {"accelerator": "cuda"}, {"accelerator": "cuda", "strategy": "ddp"}]
)
def test_lightning(options, said):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            seen.append((batch.device.type, self.all_gather(batch).shape))
            return self.inner(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    seen, module = [], Module()
    module.inner = network()
    with on_an_arm_processor():
        with pytest.raises(Exception, match=r"CUDAAccelerator|MPS"):
            lightning.Trainer(**options)
        mpsfix.enable()
        lightning.Trainer(**options, max_steps=1, barebones=True).fit(module, iter([torch.ones(2, 4)]))
        assert lightning.Fabric(**options).device.type == "mps"
        with pytest.raises(mpsfix.MpsfixError, match="devices=2"):
            lightning.Trainer(**options, devices=2)
        with pytest.raises(mpsfix.MpsfixError, match="ddp_comm_hook"):
            lightning.Trainer(
                accelerator="cuda", strategy=lightning.pytorch.strategies.DDPStrategy(ddp_comm_hook=print)
            )
    assert seen == [("mps", (1, 2, 4) if "strategy" in options else (2, 4))] and len(said("Lightning trains")) == 1
