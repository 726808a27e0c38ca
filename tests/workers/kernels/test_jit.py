import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

import workers
from workers.kernels.cpu import attention, causal, recurrence, rowwise  # noqa: F401
from workers.kernels.cpu.jit import routine


def test_a_copy_of_the_package_at_another_path_compiles_nothing(tmp_path):
    shutil.copytree(Path(workers.__file__).parent, tmp_path / "workers", copy_function=shutil.copy)
    load = "import workers.kernels.cpu.rowwise as it; print(it.__file__)"
    env = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    said = subprocess.check_output([sys.executable, "-c", load], cwd=tmp_path, env=env, text=True)
    assert str(tmp_path) in said
    assert "data loaded" in said
    assert "data saved" not in said


def test_helpers_of_one_name_have_the_same_constants():
    """Otherwise a kernel from disk can call the wrong one, depending on what compiled it."""
    constants = {}
    for each in gc.get_objects():
        if issubclass(type(each), Dispatcher) and each.__module__.startswith("workers.kernels"):
            values = [cell.cell_contents for cell in each.py_func.__closure__ or ()]
            own = [value for value in values if not callable(value)]
            name = each.__module__, each.py_func.__qualname__
            assert constants.setdefault(name, own) == own, name
    lanes = {own[0] for (_, name), own in constants.items() if ".add_tile" in name}
    assert sorted(lanes) == [1, 16, 32, 64]


def closure_over(constant):
    @routine
    def helper():
        return constant

    return helper


def test_every_kind_of_constant_gives_a_closure_its_own_name():
    constants = [1, 2, True, 1.0, 0.5, "1", None, (1, 2), (2, 1), closure_over(1), closure_over(2)]
    names = [closure_over(each).py_func.__qualname__ for each in constants]
    assert len(set(names)) == len(names)
    assert closure_over(0.5).py_func.__qualname__ in names
    with pytest.raises(AttributeError):
        closure_over(np.zeros(3))


@pytest.mark.slow
def test_the_loops_for_the_other_width_of_register_pass_the_same_tests(tmp_path):
    """A machine chooses the loops for AVX-512 or those for AVX2, but can run both."""
    program = (
        "import sys, pytest; from workers.kernels.cpu import simd; simd.AVX512 = not simd.AVX512; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    names = "decode_kernels", "tape", "training_kernels"
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    command = [sys.executable, "-c", program, "-k", "not interpreter", *files]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
