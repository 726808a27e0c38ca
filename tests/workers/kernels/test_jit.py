import os
import shutil
import subprocess
import sys
from pathlib import Path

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
