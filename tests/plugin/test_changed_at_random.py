"""Random edits to a small project. A test whose result they change is never `unaffected`."""

import os
import re
import textwrap
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

FILES = {
    "shop/__init__.py": "from shop.models import Large, Small\nfrom shop.steps import *\n",
    "shop/settings.py": "WIDTH = 11\nSPARE = 12\n",
    "shop/fast.py": "def kernel(value):\n    return value + 13\n",
    "shop/slow.py": "def kernel(value):\n    return value + 14\n",
    "shop/models.py": """
        from shop import settings
        from shop.fast import kernel

        class Base:
            depth = 15

            def forward(self, extra=16):
                return kernel(self.layer() + extra + self.depth)

            def layer(self):
                return settings.WIDTH + 17

            def describe(self):
                return 18

        class Small(Base):
            name = "small"

        class Large(Base):
            def layer(self):
                return super().layer() * 19

            def __len__(self):
                return 20
    """,
    "shop/steps.py": """
        import functools, json, pathlib, threading

        HERE = pathlib.Path(__file__).parent
        STEPS = {}

        def scaled(factor):
            def decorate(function):
                return functools.wraps(function)(lambda: function() * factor + 21)
            return decorate

        def step(function):
            STEPS[function.__name__] = function
            return function

        @step
        def clean():
            return 22

        @scaled(23)
        def rank():
            return max(24, 25)

        @functools.cache
        def vocabulary():
            return json.loads((HERE / "words.json").read_text())

        def pipeline():
            return [each() for each in STEPS.values()], sorted(path.name for path in (HERE / "prompts").iterdir())

        def in_a_thread():
            found = []
            thread = threading.Thread(target=lambda: found.append(_count()))
            thread.start()
            thread.join()
            return found

        def _count():
            return 26

        def tuned():
            try:
                from shop import tuning
            except ImportError:
                return (HERE / "local.txt").exists()
            return tuning.VALUE

        def spare():
            return 27
    """,
    "shop/words.json": "[28]",
    "shop/prompts/one.txt": "A prompt.",
    "conftest.py": """
        import pytest

        @pytest.fixture(scope="session")
        def batch():
            return 29

        @pytest.fixture
        def idle():
            return 30
    """,
    "test_app.py": """
        import engine, shop

        def test_small(llmperf, batch):
            llmperf.measure(lambda: (shop.Small().forward(), batch, shop.vocabulary()))

        def test_large(llmperf, batch):
            llmperf.measure(lambda: (shop.Large().forward(31), batch, bool(shop.Large()), shop.vocabulary()))

        def test_steps(llmperf):
            llmperf.measure(lambda: (shop.rank(), shop.pipeline(), shop.in_a_thread(), shop.tuned(), engine.run()))
    """,
}
# A file, a text in it, and what takes its place. With no text it is added at the end.
EDITS = [
    *((name, each, f"{each}0") for name, text in FILES.items() for each in re.findall(r"\b\d\d\b", text)),
    ("shop/models.py", "shop.fast", "shop.slow"),
    ("shop/models.py", 'name = "small"', "def layer(self):\n        return 0"),
    ("shop/models.py", "def describe(self):\n        return 18", "def __bool__(self):\n        return False"),
    ("shop/models.py", "def layer(self):\n        return super", "def old_layer(self):\n        return super"),
    ("shop/models.py", "", "def kernel(value):\n    return 0"),
    ("shop/steps.py", "def spare", "@step\ndef spare"),
    ("shop/steps.py", "def _count", "@scaled(2)\ndef _count"),
    ("shop/steps.py", "@step\ndef clean", "def clean"),
    ("shop/steps.py", "", "def max(*values):\n    return 0"),
    ("shop/steps.py", "", "def Small():\n    return type('Other', (), {'forward': int})"),
    ("shop/steps.py", "", "# A comment."),
    ("shop/tuning.py", "", "VALUE = 1"),
    ("shop/local.txt", "", "Any."),
    ("shop/prompts/two.txt", "", "Another."),
    ("engine.py", "", "def run():\n    return 0"),
    ("conftest.py", "", "@pytest.fixture(autouse=True)\ndef wide():\n    import shop\n    shop.settings.WIDTH = 0"),
    ("conftest.py", "", "def pytest_runtest_setup():\n    import shop\n    shop.settings.WIDTH = 1"),
    ("test_app.py", "", "import pytest\n@pytest.fixture\ndef batch():\n    return 0"),
    ("README.md", "", "Words."),
    ("a pin", "", ""),
]


def install_engine(site, version):
    (site / "engine.dist-info").mkdir(parents=True, exist_ok=True)
    (site / "engine.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: engine\nVersion: {version}\n")
    (site / "engine.dist-info/RECORD").write_text("engine.py,,\n")
    (site / "engine.py").write_text(f"def run():\n    return {version}\n")


@pytest.mark.slow
def test_no_edit_that_changes_what_a_test_does_is_unaffected(project, tmp_path_factory, monkeypatch):
    site, seen = tmp_path_factory.mktemp("env") / "site-packages", Counter()
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{site}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    install_engine(site, 1)
    for name, text in FILES.items():
        (project.path / name).parent.mkdir(exist_ok=True)
        (project.path / name).write_text(textwrap.dedent(text))
    project.configure(addopts="", injected=False)
    project.commit()
    assert project.update("--llmperf-budget=0", processes=1).ret == 0
    project.commit()

    def results():
        output = project.pytest("-s", "-oaddopts=", "-psupport.stand_ins").stdout.str()
        return dict(re.findall(r"(?m)^(test_\w+) gave (.*)", output))

    def check(edits):
        project.git("checkout", ".")
        project.git("clean", "-xfd")
        install_engine(site, 2 if EDITS[-1] in edits else 1)
        for name, old, new in edits:
            text = path.read_text() if (path := project.path / name).exists() else ""
            path.write_text(text.replace(old, new) if old else f"{text}\n{new}\n")
        now = results()
        project.pytest("--llmperf-changed", "--llmperf-json=run.json", "--llmperf-budget=0", "-psupport.stand_ins")
        left_out = {each["id"].partition("::")[2] for each in project.entries}
        differing = {name for name in before if now.get(name) != before[name]}
        assert not left_out & differing, edits
        seen.update(left_out=len(left_out), differing=len(differing))

    before = results()
    assert len(before) == 3
    for each in EDITS:
        check([each])
    pairs = st.lists(st.sampled_from(EDITS), min_size=2, max_size=3, unique=True)
    settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])(given(pairs)(check))()
    assert seen["differing"] > 50
    assert seen["left_out"] > 30
