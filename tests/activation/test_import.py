import importlib.util
import json
import sys

import pytest

from support import python, run

STATES = "import json; print(json.dumps({name: fix.state for name, fix in mpsfix.status().items()}))"


def states(code, **options):
    return json.loads(python(f"{code}\n{STATES}", **options).stdout.splitlines()[-1])


def test_the_import_loads_none_of_the_libraries():
    code = (
        "import sys, mpsfix; print([m for m in ('torch', 'transformers', 'accelerate', 'numpy') if m in sys.modules])"
    )
    assert python(code).stdout.strip() == "[]"
    assert states("import mpsfix")["governor"] == "waiting"


@pytest.mark.every_stack
def test_before_or_after_the_libraries_comes_to_the_same():
    first = states("import mpsfix; from transformers import Trainer")
    assert first == states("from transformers import Trainer; import mpsfix")
    # Trainer imports PEFT where that is installed. Elsewhere `qlora` waits for it.
    waiting = {"lightning", "xformers"} | (set() if importlib.util.find_spec("peft") else {"qlora"})
    assert {name for name, state in first.items() if state not in ("active", "not needed")} == waiting


def test_an_unset_variable_imports_nothing():
    assert python("import sys; print({'mpsfix', 'wrapt'} & set(sys.modules))").stdout.strip() == "set()"


@pytest.mark.parametrize("value", ["1", " TRUE ", "'on'"])
def test_the_variable_activates_with_no_import(value):
    assert python("import sys; print('mpsfix' in sys.modules)", MPSFIX=value).stdout.strip() == "True"


def test_zero_turns_even_the_import_off():
    assert set(states("import mpsfix", MPSFIX="0").values()) == {"skipped"}


def test_a_bad_setting_stops_the_import():
    result = python("import mpsfix; print('went on')", check=False, MPSFIX_PAD="sometimes")
    assert (result.returncode, result.stdout) == (1, "")
    assert "MPSFIX_PAD='sometimes' is not accepted: use auto, always or off." in result.stderr


@pytest.mark.parametrize("name", ["MPSFIX_MEM_LIMIT", "mpsfix_memory_limit"])
def test_a_misspelt_variable_is_named(name):
    assert f"{name} is not a setting, and is ignored" in python("import mpsfix", **{name: "12GB"}).stderr


@pytest.mark.parametrize("library", ["torch", "transformers"])
@pytest.mark.parametrize("variables", [{"MPSFIX": "1", "MPSFIX_MEMORY_LIMIT": "lots"}, {"MPSFIX": "maybe"}])
def test_at_start_up_a_bad_setting_stops_only_programs_that_use_the_libraries(variables, library):
    result = python(f"print('started'); import {library}; print('went on')", check=False, **variables)
    assert (result.returncode, result.stdout) == (1, "started\n")
    name, value = list(variables.items())[-1]
    assert f"{name}={value!r} is not accepted" in result.stderr


def test_under_accelerate_launch_and_in_spawned_workers(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import multiprocessing, sys\n"
        "def state():\n"
        "    import accelerate\n"
        "    return sys.modules['mpsfix'].status()['cache'].state\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(state(), pool.apply(state))\n"
    )
    result = run(sys.executable, "-m", "accelerate.commands.launch", script, MPSFIX="1")
    assert result.stdout.split() == ["active", "active"]


def test_in_a_notebook_a_bad_setting_can_be_put_right():
    code = """
        import os
        os.environ["MPSFIX_PAD"] = "sometimes"
        try:
            import mpsfix
        except ValueError:
            os.environ["MPSFIX_PAD"] = "off"
        import mpsfix
        print(mpsfix.status()["cache"].state)
    """
    assert python(code).stdout.strip() == "waiting"


def test_no_fix_needs_torchscript():
    code = """
        import sys, torch, torch._dynamo, transformers
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], num_labels=2)
        model = transformers.ResNetForImageClassification(config).to("mps")
        del torch.jit._builtins._find_builtin, torch.jit.is_tracing
        import mpsfix.device.budget
        mpsfix.device.budget.live_ceiling = lambda _: 1
        model(torch.ones(2, 3, 32, 32).cuda(), labels=torch.zeros(2, dtype=torch.long, device="cuda")).loss.backward()
        assert mpsfix.status()["fit"].figures["layers_recomputed"]
    """
    python(code)
