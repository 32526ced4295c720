import pytest

TEST = """
    import app
    def test_chat(llmperf):
        llmperf.measure(lambda: stream(gap_s=app.GAP_S))
"""


@pytest.fixture
def app(project):
    """A project whose speed lies in app.py. `edit()` writes that file."""
    project.edit = lambda gap_s, more="": (project.path / "app.py").write_text(f"GAP_S = {gap_s}  # {more}\n")
    project.record = lambda *flags, **variables: project.update("--llmperf-machine=there", *flags, **variables)
    project.edit(0.02)
    project.write(TEST)
    return project
