"""A Python on a simulated host with GPUs: `python -m support.with_gpus -u -c CODE`, as execnet starts one."""

import sys

from support import gpus

gpus.pytest_addoption()
exec(sys.argv[-1])
