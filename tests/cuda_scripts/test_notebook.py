"""In a real IPython kernel."""

import textwrap

import pytest

from support import MIB, ROOT

pytestmark = pytest.mark.simulated

SET_UP = f"""
    import gc, sys, mpsfix, torch
    sys.path.insert(0, {str(ROOT / "tests")!r})
    import accelerate, support
    trainer = support.trainer(max_steps=1)
    torch.mps.set_per_process_memory_fraction(0.1)
    def step():
        activations, closed_over = torch.ones(2**23, device="mps"), torch.ones(2**23, device="mps")
        (lambda: (closed_over, torch.empty(2**30, device="mps")))()
    gc.collect(), gc.freeze()
"""


@pytest.fixture
def cell():
    from jupyter_client.manager import start_new_kernel  # the older stacks collect this file, and lack it

    manager, client = start_new_kernel(startup_timeout=120)

    def run(code):
        """The name of the cell's error, and the bytes of live tensors after it."""
        options = {"timeout": 600, "output_hook": lambda message: None}
        error = client.execute_interactive(textwrap.dedent(code), **options)["content"].get("ename")
        asked = {"live": "torch.mps.current_allocated_memory()"}
        reply = client.execute_interactive("gc.collect()", user_expressions=asked, **options)
        return error, int(reply["content"]["user_expressions"]["live"]["data"]["text/plain"])

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_what_a_failed_cell_holds_is_freed(cell):
    def held_after(code):
        error, live = cell("step()")
        assert error == "RuntimeError" and live >= 64 * MIB
        error, live = cell(code)
        assert error is None
        return live >= 32 * MIB

    assert cell(SET_UP)[0] is None
    for code in ("accelerate.utils.release_memory()", "trainer.accelerator.free_memory()", "trainer.train()"):
        assert not held_after(code), code
    cell("mpsfix.configure(skip='cache')")
    assert held_after("accelerate.utils.release_memory()")
