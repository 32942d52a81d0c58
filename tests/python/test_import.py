import re
import subprocess
import sys
from pathlib import Path

import stepcast

ROOT = Path(__file__).parents[2]


def test_the_version_is_that_of_the_distribution():
    assert f'\nversion = "{stepcast.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_importing_loads_no_pytorch_cuda_mpi_or_gl():
    program = "import stepcast; print(open('/proc/self/maps').read())"
    mapped = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "/stepcast/_core." in mapped
    assert not re.findall(r"/lib(?:torch|c10|cuda|cublas|nccl|mpi|GL|glfw|gomp)\S*", mapped)
