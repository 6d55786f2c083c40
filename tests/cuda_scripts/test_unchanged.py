"""Programs that never say "cuda" cannot tell the stand-ins from torch's builtins."""

import contextlib
import copy
import io
import pickle
import typing

import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import mpsfix
import support
from support import COMPATIBILITY_FIXES, stock_and_fixed, tokens

NAMES = [fix.name for fix in COMPATIBILITY_FIXES]
# A library that was imported before mpsfix has such a table.
EARLY_TABLE = {torch.Tensor.to: "to", torch.zeros_like: "zeros_like", torch.Tensor.numpy: "numpy"}


def busy(x):
    made = torch.zeros(3, device=x.device) + torch.arange(3, device=x.device) + torch.tensor(2.0, device=x.device)
    made = made + torch.full((3,), 2.0, device=x.device) + torch.ones_like(x) + x.new_ones(3)
    return (x.to(torch.float16).to(x.dtype) + made).cumsum(0) + torch.sum(x) + x.sum()


def under_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x @ x


def compiles_whole():
    def step(x):
        with torch.autocast("mps", enabled=False), torch.cuda.amp.autocast(enabled=False):
            return busy(x) + torch.Tensor.to(x, torch.float32) + torch.cuda.is_available()

    torch._dynamo.reset()
    return torch.compile(step, backend="aot_eager", fullgraph=True)(torch.ones(3, device="mps")).tolist()


def compiles_a_model_with_its_cache():
    torch._dynamo.reset()
    model = torch.compile(support.language_model().to("mps").eval(), backend="eager", fullgraph=True)
    with torch.no_grad():
        return model(tokens(1, 4).to("mps")).logits.tolist()


def compiles_as_many_graphs():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return x.to(torch.float16).sum() + torch.zeros(3)

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch._dynamo.reset()
    torch.compile(lambda x: busy(uncompiled(busy(x))), backend=backend)(torch.ones(3))
    return graphs


def compiles_as_many_graphs_around_a_break_in_autocast():
    graphs = []

    def broken(x):
        with torch.autocast("cpu", enabled=False):
            torch._dynamo.graph_break()
            return x @ x

    torch._dynamo.reset()
    with torch.autocast("mps"):
        torch.compile(broken, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2, 2))
    return len(graphs)


def compiles_under_a_default_device():
    torch._dynamo.reset()
    with torch.device("mps"):
        compiled = torch.compile(lambda x: x.to(torch.float16) + torch.ones(3), backend="eager", fullgraph=True)
        return compiled(torch.ones(3)).device


def scripts():
    class Module(nn.Module):
        def forward(self, x, generator: torch.Generator | None = None):
            return busy(x)

    scripted, file = torch.jit.script(Module()), io.BytesIO()
    torch.jit.save(scripted, file)
    return scripted(torch.ones(3)).tolist(), torch.jit.script(under_autocast)(torch.ones(2, 2)).tolist()


def traces():
    return torch.jit.trace(busy, torch.ones(3))(torch.arange(3.0)).tolist()


def traces_symbolically():
    traced = torch.fx.symbolic_trace(lambda x: torch.zeros_like(x).to(torch.float16) + torch.sum(x) + torch.ones(1))
    return traced.code, pickle.loads(pickle.dumps(traced))(torch.ones(2)).tolist()


def exports():
    module = type("Module", (nn.Module,), {"forward": lambda self, x: busy(x) + torch.tensor(x.shape[0])})()
    return [str(node.target) for node in torch.export.export(module, (torch.ones(3),)).graph.nodes]


def transforms():
    return torch.vmap(torch.func.grad(lambda x: busy(x).sum()))(torch.ones(2, 3)).tolist()


def pickles():
    things = torch.zeros, torch.Tensor.to, torch.ones(1).to, torch.Generator, torch.Generator().manual_seed(3)
    assert b"mpsfix" not in pickle.dumps((things, torch.cuda.empty_cache))
    assert pickle.loads(pickle.dumps(torch.cuda.empty_cache)) is torch.cuda.empty_cache
    assert copy.deepcopy(things[:2]) == things[:2]
    zeros, to, bound, kind, generator = pickle.loads(pickle.dumps(things))
    return to(zeros(1), torch.int8).dtype, bound(torch.int8).dtype, kind().device, generator.initial_seed()


def loads_a_generator_as_weights_only():
    torch.save(torch.Generator().manual_seed(7), "state.pt")
    with torch.serialization.safe_globals([torch.Generator]):
        return torch.load("state.pt", weights_only=True).initial_seed()


def tries_cuda_and_falls_back():
    try:
        return torch.ones(1, device="cuda").device
    except (AssertionError, RuntimeError):
        return "cpu"


def tries_cuda_at_length():
    model, place = nn.Linear(1, 1), "cuda"
    try:
        model.eval()
        model.to(place)
        model.half()
        model.zero_grad()
    except AssertionError:
        place = "cpu"
    return place


def tries_to_load_onto_cuda():
    torch.save(torch.ones(1), "state.pt")
    support.language_model().save_pretrained("saved")
    found = []
    with contextlib.suppress(RuntimeError):
        found.append(torch.load("state.pt", map_location="cuda:0"))
    with contextlib.suppress(Exception):
        found.append(transformers.AutoModel.from_pretrained("saved", device_map="cuda"))
    return found


def keeps_float64_where_it_cannot_move():
    value = torch.tensor(2**30 + 0.5, dtype=torch.float64)
    with contextlib.suppress(TypeError):
        value = value.to("mps")
    return value.item()


def knows_its_types():
    class Own(torch.Generator):
        factory = torch.zeros

    kinds = torch.Generator, torch.Generator | None, typing.Optional[torch.Generator], Own  # noqa: UP045
    answers = [isinstance(value, kind) for value in (torch.Generator(), Own(), None) for kind in kinds]
    device = torch.device("cuda")
    return answers, issubclass(Own, torch.Generator), Own().factory(2).shape, type(device) is torch.device, device.type


def matches_a_generator():
    match generator := torch.Generator():
        case torch.Generator():
            return type(generator) is type(torch.default_generator) is torch.Generator, repr(torch.Generator)


def has_a_default_device():
    torch.utils._device._device_constructors.cache_clear()
    with torch.device("meta"):
        return (
            torch.zeros(1).device,
            torch.tensor([1]).device,
            nn.Linear(1, 1).weight.device,
            torch.ones(1, device="cpu"),
        )


def moves_a_lazy_module():
    return nn.LazyLinear(2).to("mps")(torch.ones(1, 3, device="mps")).shape


def subclasses():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append((EARLY_TABLE.get(func), func is torch.Tensor.to, func is torch.zeros_like, func.__name__))
            return super().__torch_function__(func, types, args, kwargs)

    tensor = torch.ones(2).as_subclass(Watched)
    return [type(one).__name__ for one in (tensor.to("mps"), torch.zeros_like(tensor), tensor.numpy())], seen


def has_a_mode():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func is torch.ones, func is torch.Tensor.to, len(args), kwargs or {}))
            return func(*args, **(kwargs or {}))

    with Mode():
        torch.ones(1, dtype=torch.int8).to("mps")
    return seen


def gets_its_own_errors():
    errors = []
    for mistake in (lambda: torch.zeros("a"), lambda: torch.ones(1).to("gpu"), nn.Linear(1, 1).weight.numpy):
        with pytest.raises((TypeError, RuntimeError)) as caught:
            mistake()
        errors.append((str(caught.value), caught.value.__context__))
    return errors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        compiles_whole,
        compiles_a_model_with_its_cache,
        compiles_as_many_graphs,
        compiles_as_many_graphs_around_a_break_in_autocast,
        compiles_under_a_default_device,
        pytest.param(scripts, marks=support.needs_torchscript),
        pytest.param(traces, marks=support.needs_torchscript),
        traces_symbolically,
        exports,
        transforms,
        pickles,
        loads_a_generator_as_weights_only,
        tries_cuda_and_falls_back,
        tries_cuda_at_length,
        tries_to_load_onto_cuda,
        keeps_float64_where_it_cannot_move,
        knows_its_types,
        matches_a_generator,
        has_a_default_device,
        moves_a_lazy_module,
        subclasses,
        has_a_mode,
        gets_its_own_errors,
    ],
)
def test_a_program_that(program, said):
    stock, fixed = stock_and_fixed(program)
    assert stock == fixed
    assert not said("MPSFIX_SKIP")


def test_training_and_decoding_give_the_same_bits():
    def run(skip):
        mpsfix.configure(skip=skip)
        mpsfix.enable()
        trainer = support.trainer(support.language_model(attention_dropout=0.1), support.text_rows([8] * 8))
        trainer.train()
        sampled = trainer.model.generate(tokens(1, 4).to("mps"), max_new_tokens=4, do_sample=True)
        return support.weights(trainer.model).tolist(), sampled.tolist()

    assert run([*NAMES, "float64"]) == run(None)


def test_disable_gives_torch_its_builtins_back():
    def everything():
        owners = torch, torch.fft, torch.Tensor, torch.cuda, torch.cuda.Event, torch.autocast, torch.serialization
        names = {(owner, name): id(value) for owner in owners for name, value in vars(owner).items()}
        return names, type(torch.Generator)

    mpsfix.enable()
    mpsfix.disable()
    before = everything()
    mpsfix.enable()
    zeros = torch.zeros
    torch.ones(1).cuda()
    mpsfix.disable()
    assert everything() == before
    with pytest.raises(AssertionError, match="CUDA"):
        zeros(1, device="cuda")


def test_a_torch_with_cuda_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch._C, "_has_mps", False)
    monkeypatch.delattr(torch._C, "_mps_simulated_release", raising=False)
    before = torch.Tensor.to, torch.zeros, torch.cuda.synchronize, torch.autocast.__init__
    mpsfix.configure(device="cpu")
    mpsfix.enable()
    after = torch.Tensor.to, torch.zeros, torch.cuda.synchronize, torch.autocast.__init__
    assert list(map(id, before)) == list(map(id, after))
    assert "active" not in {mpsfix.status()[name].state for name in NAMES}
