"""Two branches that have both recorded a baseline."""

import subprocess

import pytest

pytestmark = pytest.mark.slow

APP = "FIRST_S = 0.1\n\n\n\n\nGAP_S = 0.02\n"


def set_in_app(project, old, new):
    (project.path / "app.py").write_text((project.path / "app.py").read_text().replace(old, new))


@pytest.fixture
def merged(project, request):
    """One branch has halved the first token's time, and the other that of each later token."""
    (project.path / "app.py").write_text(APP)
    project.write("import app\ndef test_chat(llmperf):\n    llmperf.measure(lambda: stream(app.FIRST_S, app.GAP_S))")
    project.update()
    base, tips = project.commit(), []
    for old, new in [("0.1", "0.050"), ("0.02", "0.010")]:
        project.git("checkout", base)
        set_in_app(project, f"= {old}\n", f"= {new}\n")
        project.update()
        tips.append(project.commit())
    with pytest.raises(subprocess.CalledProcessError):
        project.git("-c", f"merge.conflictStyle={getattr(request, 'param', 'merge')}", "merge", tips[0])
    assert any(b"<<<<<<<" in text for text in project.files().values())
    return project


@pytest.mark.parametrize("merged", ["merge", "diff3"], indirect=True)
def test_an_update_records_the_merged_code_with_both_gains(merged):
    merged.check().stderr.fnmatch_lines(["*merge-conflict markers*--llmperf-update*"])
    result = merged.update()
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Resolved the merge conflict in baselines/*"])
    (baseline,) = merged.baselines().values()
    assert (baseline["summary"]["ttft_s"], baseline["summary"]["tokens_per_second"]) == (0.05, 100)
    assert "carried" not in baseline


@pytest.mark.parametrize(("gain", "undone"), [("0.050", "0.1"), ("0.010", "0.02")])
def test_a_merge_that_loses_either_gain_is_red_and_stays_so(merged, gain, undone):
    set_in_app(merged, gain, undone)
    assert merged.update().ret == 1
    merged.commit()
    assert merged.check().ret == 1
    assert merged.verdicts == ["regressed"]
