import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workers
from workers.kernels.cpu import rowwise  # noqa: F401  (compiles them, unless they are kept)


def test_a_copy_of_the_package_at_another_path_compiles_nothing(tmp_path):
    shutil.copytree(Path(workers.__file__).parent, tmp_path / "workers", copy_function=shutil.copy)
    load = "import workers.kernels.cpu.rowwise as it; print(it.__file__)"
    env = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    said = subprocess.check_output([sys.executable, "-c", load], cwd=tmp_path, env=env, text=True)
    assert str(tmp_path) in said
    assert "data loaded" in said
    assert "data saved" not in said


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
