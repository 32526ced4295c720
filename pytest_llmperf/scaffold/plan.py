"""All that `llmperf init` would write and say. Making it changes nothing, so an error leaves no half of a set-up."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments.distributions import OURS
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.scaffold import dependencies, first_test, model_choice, own_source, settings, workflow
from pytest_llmperf.scaffold.dependencies import Dependencies
from pytest_llmperf.scaffold.model_choice import ChosenModel
from pytest_llmperf.scaffold.project import Project

_FOLDED = "# A pull request's diff folds these files.\n*/*.json linguist-generated\n"


@dataclass(frozen=True)
class Plan:
    project: Project
    dependencies: Dependencies
    files: dict[Path, str | None]
    """The test, the settings, the workflow and git's attributes. `None` stays as it is."""
    to_commit: list[Path]
    notes: list[str]


def make(start: Path, model_name: str | None, file: str | None) -> Plan:
    project = Project.at(start)
    test, config, flow = first_test.path_in(project), project.config, workflow.path_in(project)
    new = [path for path in (test, flow) if not os.path.lexists(path)]
    model = model_choice.choose(model_name, file) if new else None
    listed = dependencies.of(project, model.packages if model else ())
    files: dict[Path, str | None] = dict.fromkeys((test, config.path, flow))
    notes: list[str | None] = []

    if model and test in new:
        files[test] = first_test.text(project, model)
        notes.append(model.note)
    elif model_name:
        notes.append(f"{shown(test)} was there already. To measure another model, name it in that file.")

    values = config.values
    if added := settings.for_project(project, discovers_packages=listed.discovers_packages):
        files[config.path] = config.with_added(added)
        if files[config.path]:
            values |= added
        else:
            lines = " and ".join(f'{key} = "{value}"' for key, value in added.items())
            notes.append(f"No line could be put among pytest's settings in {shown(config.path)}. Add {lines}.")

    if model and flow in new:
        source = own_source.of(project, listed, flow)
        files[flow] = workflow.text(project, model, listed, source)
        notes += [source.note, *_about_runners(project, model, listed)]

    baselines = project.rootdir / str(values.get(settings.BASELINES) or settings.DEFAULT_FOLDER)
    attributes = baselines / ".gitattributes"
    files[attributes] = None if os.path.lexists(attributes) else _FOLDED
    # git knows a folder only by what is in it.
    ignored = [
        path
        for path in (*files, baselines)
        if path != attributes and project.ignores(path / "any.json" if path == baselines else path)
    ]
    notes += [f"git ignores {shown(path)}, which a runner needs. Take it out of .gitignore." for path in ignored]
    read = [path for path in listed.files if not project.ignores(path)]
    to_commit = [path for path in dict.fromkeys([*files, *read, baselines]) if path != attributes]
    return Plan(project, listed, files, to_commit, list(filter(None, notes)))


def _about_runners(project: Project, model: ChosenModel, listed: Dependencies) -> Iterator[str]:
    if model.path and not project.tracks(model.path):
        yield f"git does not hold {shown(model.path)}. Add a step to the workflow that fetches it to that place."
    if model.engine.cuda_only:
        yield f"{model.engine.name} needs a GPU. In the workflow, set runs-on to a runner that has one."
    if listed.commands and OURS not in listed.names:
        yield (
            f"pytest now needs {OURS} wherever it runs these tests. "
            "Add it to the project's development dependencies, by its address: it is not on PyPI."
        )
