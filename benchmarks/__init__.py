"""The commands behind docs/figures.md. In the repository's root, `python -m benchmarks` lists them."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACED_SERVER = str(ROOT / "tests/support/paced_server.py")
# The tests' servers and the examples' GGUF writer are not installed with the package.
sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]
