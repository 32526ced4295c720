"""Our first settings."""

from pytest_llmperf.scaffold.project import Project

BASELINES = "llmperf_baselines"
DEFAULT_FOLDER = "baselines"


def for_project(project: Project, *, discovers_packages: bool) -> dict[str, str]:
    """Nothing for a project that has any of ours."""
    if any(key.startswith("llmperf_") for key in project.config.values):
        return {}
    folder = project.rootdir / DEFAULT_FOLDER
    # Research code often has a folder of that name. And setuptools refuses to build beside a second likely package.
    is_taken = not (folder / "_environments").is_dir() and (folder.exists() or discovers_packages)
    return {BASELINES: "llmperf-baselines" if is_taken else DEFAULT_FOLDER, "llmperf_tolerance": "5%"}
