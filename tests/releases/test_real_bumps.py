"""Slowdowns that transformers really shipped, each far too large for noise to hide."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.releases

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-llmperf", "releases")


def installed(version):
    """A folder with that release and the tokenizers and hub client that it needs."""
    folder = CACHE / f"transformers-{version}-{sys.implementation.cache_tag}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.{os.getpid()}")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={partial}"]
        subprocess.run([*pip, f"transformers=={version}"], check=True)
        partial.rename(folder)
    return folder


@pytest.mark.parametrize(
    ("good", "bad", "marker", "metrics", "cause"),
    [
        pytest.param(
            "4.37.2",
            "4.38.0",
            'model="random:llama-tiny", device="cpu", options={"max_position_embeddings": 4096}, '
            "prompt_tokens=64, new_tokens=8",
            ["tokens_per_second"],
            "_update_causal_mask",
            id="mask-buffer",
        ),
        pytest.param(
            "4.53.3",
            "4.54.1",
            'model="random:llama-1b", device="cuda", options={"dtype": "float32"}, prompt_tokens=4096, new_tokens=4',
            ["ttft_s", "peak_memory_bytes"],
            "math fallback",
            id="attention-fallback",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_a_real_bump_turns_red_and_is_named(project, good, bad, marker, metrics, cause):
    project.configure(injected=False)
    project.write(f"@pytest.mark.llmperf({marker})\ndef test_model(llmperf):\n    llmperf.measure()")
    old, new = (f"{installed(version)}{os.pathsep}{os.environ['PYTHONPATH']}" for version in (good, bad))
    project.update(PYTHONPATH=old).assert_outcomes(passed=1)

    result = project.check(PYTHONPATH=new)

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"  changed   transformers {good} -> {bad}*"])
    assert [project.entries[0]["metrics"][name]["verdict"] for name in metrics] == ["regressed"] * len(metrics)
    assert any(cause in line for line in project.entries[0]["causes"][:3])
