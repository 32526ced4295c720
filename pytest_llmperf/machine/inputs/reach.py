"""Which functions a test depends on, of all that its process has run.

Earlier tests may have done a part of its work, as when they filled a cache. So a function counts for a test if code
that counts mentions it. One that ran although nothing mentions it counts for every test.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from pytest_llmperf.machine.inputs.outline import Function, Mentions, Outline

_CALLED_BY_PYTHON_OR_PYTEST = re.compile(r"__\w+__|pytest_\w+|(setup|teardown|setUp|tearDown)\w*")


def mentioned(outlines: Iterable[Outline], names: Iterable[str], functions: Iterable[Function]) -> Mentions:
    """What the top levels and `functions` mention. `names` are those of a test and of its fixtures."""
    found = Mentions(set(names))
    for each in (*(outline.top_mentions for outline in outlines), *(function.mentions for function in functions)):
        found.add(each)
    return found


def grow(mentions: Mentions, counted: set[Function], have_run: Collection[Function]) -> None:
    """Extends `mentions` and `counted` until every function that has run and is mentioned is counted."""
    while more := [each for each in have_run if each not in counted and _may_be_called(each, mentions)]:
        counted.update(more)
        for each in more:
            mentions.add(each.mentions)


def _may_be_called(function: Function, mentions: Mentions) -> bool:
    """A library may call any method of a class that is in use."""
    name = function.node.name
    if mentions.may_use(name):
        return True
    if name.startswith("test"):
        return False
    if function.has_effects or mentions.is_dynamic:
        return True
    return any(map(mentions.may_use, function.classes)) or (
        not function.classes and bool(_CALLED_BY_PYTHON_OR_PYTEST.fullmatch(name))
    )


def rivals(outline: Outline, counted: Collection[Function], mentions: Mentions) -> Iterator[Function]:
    """The counted functions, and those whose mere presence matters, since they could override or shadow another."""
    in_use = {each.classes for each in counted if each.classes and not each.node.name.startswith("test")}
    for each in outline.functions:
        is_named = each.node.name in mentions.imports or _CALLED_BY_PYTHON_OR_PYTEST.fullmatch(each.node.name)
        if each in counted or each.has_effects or each.classes in in_use or is_named or _may_be_called(each, mentions):
            yield each


def may_be_found(file: str, mentions: Mentions, on_the_path: Collection[str]) -> bool:
    """Whether a file's mere presence counts, by its path in the project. It may shadow a module, or be looked for."""
    folder, _, name = file.removesuffix("/__init__.py").rpartition("/")
    if not file.endswith(".py"):
        return mentions.texts.issuperset(re.findall(r"\w+", name))
    module = name.removesuffix(".py")
    if module.startswith("test_"):
        return False
    return module == "conftest" or folder in on_the_path or module in mentions.imports or mentions.may_use(module)
