"""Things that users do around a model call. Each works without mpsfix, alone and with any other."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

WORDS = 1024
HABITS = {}


class Habit:
    needs_transformers = False

    def __init_subclass__(cls):
        HABITS[cls.__name__] = cls

    def __init__(self, model):
        self.model, self.kept = model, []
        self.layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
        self.linear = [module for module in self.layers[1].modules() if getattr(module, "weight", None) is not None]
        self.linear = [module for module in self.linear if module.weight.dim() == 2]
        self.set_up()

    def set_up(self):
        pass

    def around_forward(self):
        return contextlib.nullcontext()

    def after_forward(self, batch, outputs, loss):
        return loss

    def before_backward(self, loss):
        pass


class HookThatScales(Habit):
    def set_up(self):
        self.linear[0].register_forward_hook(lambda _, inputs, output: output * 1.5)


class HookThatWritesInPlace(Habit):
    def set_up(self):
        self.linear[0].register_forward_hook(lambda _, inputs, output: (output * 2).tanh().clone().mul_(0.5))


class HookThatWritesThroughData(Habit):
    def set_up(self):
        def gate(_, inputs, output):
            soft = output.sigmoid()
            soft.data = soft.data * 0.5
            scale = output.tanh()
            scale.data.mul_(0.9)
            return soft + scale

        self.linear[0].register_forward_hook(gate)


class HookWithItsOwnGenerator(Habit):
    def set_up(self):
        generator = torch.Generator("mps").manual_seed(1)

        def noisy(_, inputs, output):
            if torch._C._current_graph_task_id() == -1:  # a checkpoint's replay must not draw again
                self.scale = torch.normal(output.new_ones(output.shape[-1]), 0.1, generator=generator)
            return output * self.scale

        self.linear[0].register_forward_hook(noisy)


class HookOnTheHead(Habit):
    def set_up(self):
        self.model.get_output_embeddings().register_forward_hook(lambda _, inputs, output: output / 2)


class CountsFlops(Habit):
    def around_forward(self):
        return FlopCounterMode(display=False)


class ScalesByAFunctionMode(Habit):
    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * 0.8 if function is F.linear and result.shape[-1] == WORDS else result

    def around_forward(self):
        return self.Mode()


class OffloadsSavedTensors(Habit):
    def around_forward(self):
        return torch.autograd.graph.save_on_cpu()


class HasADefaultDevice(Habit):
    def around_forward(self):
        return torch.device("mps")


class Checkpoints(Habit):
    reentrant = False
    needs_transformers = True

    def set_up(self):
        self.model.activation_checkpointing_enable({"use_reentrant": self.reentrant})
        self.model.enable_input_require_grads()


class KeepsTheLastToken(Habit):
    def after_forward(self, batch, outputs, loss):
        self.kept.append(outputs.logits[:, -1].detach().clone())
        return loss


class KeepsMaskedLogits(Habit):
    def after_forward(self, batch, outputs, loss):
        self.kept.append(outputs.logits.detach()[batch["labels"] % 9 == 0])
        return loss


class LogsTheBestLogits(Habit):
    def after_forward(self, batch, outputs, loss):
        self.kept += [outputs.logits.detach().max(-1).values, outputs.logits.detach().topk(3).values]
        return loss


class LogsAnAccuracy(Habit):
    def after_forward(self, batch, outputs, loss):
        self.kept.append(outputs.logits.argmax(-1))
        return loss


class AddsALossOnAllLogits(Habit):
    def after_forward(self, batch, outputs, loss):
        return loss + 0.1 * outputs.logits.float().logsumexp(-1).square().mean()


class AddsALossOnASlice(Habit):
    def after_forward(self, batch, outputs, loss):
        return loss + F.cross_entropy(outputs.logits[:, 30:40].flatten(0, 1), batch["input_ids"][:, 30:40].flatten())


class MasksLogitsInPlace(Habit):
    def after_forward(self, batch, outputs, loss):
        logits = outputs.logits * 1
        logits[..., :3] = -20
        return loss + F.cross_entropy(logits.transpose(1, 2), batch["labels"])


class CallsTwice(Habit):
    def after_forward(self, batch, outputs, loss):
        return loss + self.model(**{name: value[:, :70].contiguous() for name, value in batch.items()}).loss


class RunsBackwardTwice(Habit):
    def before_backward(self, loss):
        loss.backward(retain_graph=True)


class ShrinksWeightsThroughData(Habit):
    def before_backward(self, loss):
        for module in self.linear:
            module.weight.data.mul_(0.9)


class ReplacesLinear(Habit):
    @contextlib.contextmanager
    def around_forward(self):
        original = F.linear
        F.linear = functools.wraps(original)(lambda *args: original(*args) * (0.8 if len(args[1]) == WORDS else 1))
        try:
            yield
        finally:
            F.linear = original
