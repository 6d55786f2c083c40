import numpy as np
import pytest
import torch

import mpsfix
import support
from support import tokens


def test_outputs_become_arrays_after_trainer_has_moved_the_model(said):
    run = support.trainer()
    run.train()
    with torch.no_grad():
        with pytest.raises(TypeError, match="numpy"):
            run.model.eval()(tokens(2, 4).to("mps")).logits.numpy()
        mpsfix.enable()
        logits = run.model(tokens(2, 4)).logits
    assert logits.is_mps
    assert logits.numpy().tolist() == np.asarray(logits).tolist() == np.array(list(logits)).tolist() == logits.tolist()
    assert len(said("is a copy")) == 1


def test_a_write_that_would_be_lost_is_refused():
    mpsfix.enable()
    tensor = torch.zeros(2, device="mps")
    with pytest.raises(ValueError, match="read-only"):
        tensor.numpy()[:] = 1
    assert np.array(tensor).flags.writeable and tensor.numpy(force=True).flags.writeable


def test_a_tensor_that_needs_a_gradient_is_refused_as_on_the_cpu():
    mpsfix.enable()
    with pytest.raises(RuntimeError, match="detach"):
        torch.ones(1, device="mps", requires_grad=True).numpy()
