"""The record of what a measurement depended on."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pytest_llmperf.machine import kernel_files, packages, process_trees, source, user_cache
from pytest_llmperf.machine.distribution import Origin
from pytest_llmperf.machine.inputs import owners, places, variables
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.machine.process_trees import ServerFiles
from pytest_llmperf.records.limits import MAX_SOURCE_FILES
from pytest_llmperf.records.measurement import OF_THE_MACHINE, Source
from pytest_llmperf.records.scrubbing import scrub

# The user `git` of an SSH address is no secret, and the address fails without it.
_PRIVATE = re.compile(r"(?<=://)(?!git@[^@/]*/)[^/]*@|[?#].*")
# A short prompt, such as "test", is a part of many names by chance.
_SHORTEST_PRIVATE_NAME = 16
_NEVER_INPUTS = (f"{Path(os.__file__).parent}{os.sep}", f"{places.OURS}{os.sep}")
_LONGEST_SCRIPT = 2**16
_WEIGHTS = (".safetensors", ".gguf")


def of(watch: Watch, baselines: Path, server: ServerFiles | None = None, timed_since: int | None = None) -> Source:
    """The record of all that the process has used so far. `timed_since` is the watch's mark from before the trials."""
    root, modules = watch.root, {path: name for name, path in _modules()}
    children = process_trees.loaded(process_trees.of(os.getpid())[1:], ())
    opened = {*modules, *watch.read()}
    paths = {*opened, *kernel_files.mapped_files(), *children.files, *children.programs}
    paths |= set(server.files if server else ())
    files, outside = _split_by_place(paths, modules, watch, f"{places.relative(baselines.resolve(), root)}/")
    for name in _private([*files, *outside]):
        watch.has_unrecorded_inputs = True
        outside[f"<...>{source.digest_of(os.fsencode(name))}"] = (files if name in files else outside).pop(name)
    timed = [] if timed_since is None else [path for each in watch.commands("ran", since=timed_since) for path in each]
    for path in filter(process_trees.does_work, [*timed, *children.programs]):
        outside |= {f"{OF_THE_MACHINE}{Path(path).name}": path} if places.is_of_the_machine(path) else {}
    for path in server.programs if server else ():
        outside |= {} if places.in_project(path, root) else {f"server/{Path(path).name}": path}
    # A mapped library shows by its real path, which may lie beyond the links of its environment.
    used, elsewhere = owners.of(opened)
    used = tuple(sorted({*used, *owners.of(paths - opened)[0]}))
    origins = {name: _address(each.origin, root) for name, each in packages.distributions().items() if each.origin.url}
    models = list(_model_files(paths, root))
    others = {name: told for name, told, _ in models}
    others |= {"server/Python's packages": server.python} if server and server.python else {}
    every = files | outside
    watch.inputs |= {*every.values(), *(each for _, _, path in models for each in _files_that_select(path))}
    watch.has_unrecorded_inputs |= bool(server and server.python)
    of_files = _digests({name: path for name, path in files.items() if not watch.limits.is_own_build(path)})
    of_outside = _digests(outside)
    return Source(
        files=of_files,
        origins=dict(sorted(origins.items())),
        outside=dict(sorted((of_outside | others).items())),
        used=used,
        elsewhere=elsewhere,
        programs=tuple(
            sorted(name for name, path in every.items() if _is_built(path, watch.limits.todays_root, name in files))
        ),
        todays=tuple(sorted(name for name in of_files | of_outside if watch.limits.is_todays(every[name]))),
        variables=variables.of(watch.inherited, every.values(), places.work_tree(root)),
        whole_tree=watch.sees_native_code and len(files) <= MAX_SOURCE_FILES,
        unseen_imports=_has_unseen_imports(watch),
        refused=tuple(map(scrub, [*watch.noted("refused"), *watch.limits.broken_by(paths)][:MAX_SOURCE_FILES])),
        root=source.way_to(root, baselines),
    )


def _split_by_place(
    paths: set[str], modules: dict[str, str], watch: Watch, baselines: str
) -> tuple[dict[str, str], dict[str, str]]:
    """The project's files and those outside it, each by the name that it has in the record. Code comes first."""
    files, outside, installed = dict[str, str](), {}, owners.not_from_an_index()
    # This spares the work on an engine's thousands of modules, and on Python's.
    others = (each for each in paths if os.path.isabs(each) and not each.startswith(_NEVER_INPUTS))
    candidates = {each for each in others if not owners.is_in_a_site(each)} | (installed.keys() & paths)
    for path in sorted(candidates, key=lambda path: (not path.endswith(".py"), path)):
        name = _installed_copy_of(path, watch.limits.todays_root) or places.in_project(path, watch.root)
        name = name or places.in_project(path, watch.limits.todays_root)
        is_foreign = places.is_outside(os.path.dirname(path), watch.root, watch.limits.todays_root)
        is_outside = path in installed or (is_foreign and not owners.is_installed(path))
        if not (name or is_outside) or not os.path.isfile(path) or watch.is_written(path):
            continue
        if places.may_hold_keys(path):
            watch.has_unrecorded_inputs |= bool(name)
        elif name and not name.startswith(baselines):
            files[name] = path if name not in files or watch.limits.is_todays(path) else files[name]
        elif not (name or path.endswith(_WEIGHTS)):
            outside[modules.get(path) or _label(path)] = path
    return files, outside


def _private(names: list[str]) -> set[str]:
    """The file names that hold private text, such as those of a cache that names its files after prompts."""
    long = (name for name in names if len(Path(name).stem) >= _SHORTEST_PRIVATE_NAME and not name.endswith(".py"))
    return {name for name in long if len(scrub(Path(name).stem)) <= len(Path(name).stem) - _SHORTEST_PRIVATE_NAME // 2}


def _digests(paths: dict[str, str]) -> dict[str, str]:
    found = ((name, source.first_digest(Path(path))) for name, path in islice(paths.items(), MAX_SOURCE_FILES))
    return dict(sorted((name, digest) for name, digest in found if digest))


def _label(path: str) -> str:
    """A name for a file that reveals no local path. A module's includes its packages, since all have an __init__.py."""
    names, folder = [Path(path).name], Path(path).parent
    while names[-1].endswith(".py") and (folder / "__init__.py").exists() and folder != folder.parent:
        names, folder = [folder.name, *names], folder.parent
    return "/".join(names if names[1:] else ["~" if folder == Path.home() else folder.name, *names])


def _modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):  # Plain access would make a lazy module load.
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield name, file


def _model_files(paths: Iterable[str], root: Path) -> Iterator[tuple[str, str, Path]]:
    """The name, fingerprint and path of each model file outside the project.

    Weights count by their size, which is what their speed depends on.
    """
    for path in (Path(each) for each in paths if each.endswith(("config.json", *_WEIGHTS))):
        if path.is_file() and not (places.in_project(str(path), root) or owners.is_in_a_site(str(path))):
            beside = [each for suffix in _WEIGHTS for each in path.parent.glob(f"*{suffix}") if each.exists()]
            # The hub's cache has a folder for each revision.
            folder = next((part for part in path.parts if part.startswith("models--")), path.parent.name)
            yield from ((f"{folder}/{each.name}", str(each.stat().st_size), each) for each in beside)
            if beside and path.suffix == ".json":
                yield f"{folder}/{path.name}", str(source.first_digest(path)), path


def _files_that_select(model_file: Path) -> list[str]:
    """The file, and the hub cache's branch that names its revision. A `random:` model is the same everywhere."""
    if model_file.is_relative_to(user_cache.folder("models")):
        return []
    branches = (each / "refs/main" for each in model_file.parents if each.name.startswith("models--"))
    return [str(each) for each in (model_file, *branches)]


def _installed_copy_of(path: str, root: Path) -> str | None:
    """The file of the project that `pip install .` made this one from."""
    installed = owners.not_from_an_index().get(path)
    if installed:
        sources = (each / Path(path).relative_to(installed.site) for each in installed.source_roots)
        return next((places.in_project(str(each), root) for each in sources if each.is_file()), None)
    return None


def _is_built(path: str, root: Path, is_in_project: bool) -> bool:
    """Whether it is a program or a library, or a package that was made from the project."""
    installed = owners.not_from_an_index().get(path)
    if installed and not is_in_project:
        return bool(installed.source_folder and installed.source_folder.is_relative_to(places.work_tree(root)))
    return is_in_project and not path.endswith(".py") and places.is_program(path)


def _has_unseen_imports(watch: Watch) -> bool:
    """A Python is followed only if our folder is on its PYTHONPATH. A server's guardian is ours, and needs none."""
    commands = [
        each for each in watch.commands("ran blind") if not any(path.startswith(str(places.OURS)) for path in each)
    ]
    if any("python" in Path(path).name or _script(path) for each in commands for path in each):
        return True
    return any(b"PYTHONPATH=" in _script(path) for each in watch.commands("ran") for path in each)


def _script(path: str) -> bytes:
    """The start of the file if it is a script, and otherwise nothing."""
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(_LONGEST_SCRIPT) if file.read(2) == b"#!" else b""
    return b""


def _address(origin: Origin, root: Path) -> str:
    """A path within the project starts with a dot, and any other keeps only its last name."""
    path = origin.path
    if path and path.is_relative_to(places.work_tree(root)):
        return origin.pinned(re.sub(r"^(?!\.\.?(/|$))", "./", places.relative(path, root)))
    return origin.pinned(path.name if path else _PRIVATE.sub("", origin.url))
