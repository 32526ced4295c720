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
    added = {BASELINES: "llmperf-baselines" if is_taken else DEFAULT_FOLDER}
    # setuptools reads all of setup.cfg, and refuses to build if it finds a lone percent sign.
    return added if project.config.path.name == "setup.cfg" else added | {"llmperf_tolerance": "5%"}
