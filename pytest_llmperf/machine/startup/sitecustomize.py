"""A worker puts this folder on PYTHONPATH, so that each Python that a test starts reports what it uses."""

import os
import sys

_watch = os.environ.get("_LLMPERF_WATCH")
if _watch and not os.path.exists(os.path.join(_watch, "paused")):
    __import__("llmperf_audit").start(_watch)

# The user's own sitecustomize comes next, and sys.path is as it would have been.
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _this
