"""The old side gets each input as it was, or clears nothing. Each check is on other hardware, unless it says SAME."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap

import pytest

from support.servers import scripted

pytestmark = pytest.mark.slow

SAME = "--llmperf-machine=there"
TWO = "--llmperf-processes=2"


def reading(app, code):
    (app.path / "app.py").write_text(f"import os, subprocess, sys\n{textwrap.dedent(code)}\n")


def not_cleared(app, advice, *flags, **variables):
    app.check(TWO, *flags, **variables).stdout.fnmatch_lines([f"*{advice}*"])
    assert app.verdicts == ["inconclusive"]


def red_by_pairs(app, *flags, **variables):
    app.check(TWO, *flags, **variables).assert_outcomes(failed=1)
    assert (app.verdicts, app.entries[0]["paired"]["pairs"]) == (["regressed"], 2)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        pytest.param(
            "a/.cache/gap.bin", "GAP_S = float(open('a/.cache/gap.bin').read())", id="the project's own cache"
        ),
        pytest.param(".build/.gap.bin", "GAP_S = float(open('.build/.gap.bin').read())", id="a dot-file"),
        pytest.param(
            "gap.bin", "GAP_S = float(subprocess.check_output('cat ga*.bin', shell=True))", id="a native child"
        ),
    ],
)
def test_an_ignored_file_that_changed(app, name, code):
    reading(app, code)
    (file := app.path / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("0.02")
    app.record(processes=1)
    app.commit()
    file.write_text("0.06")
    not_cleared(app, f"no commit has {name} as it was recorded")


def test_an_ignored_file_that_is_new(app):
    reading(app, "GAP_S = float(open('gap.bin').read()) if os.path.exists('gap.bin') else 0.02")
    app.record(processes=1)
    app.commit()
    (app.path / "gap.bin").write_text("0.06")
    not_cleared(app, "no commit has gap.bin as it was recorded")


def test_a_file_outside_the_project_that_changed(app, tmp_path_factory):
    (file := tmp_path_factory.mktemp("settings") / "app.toml").write_text("0.02")
    reading(app, f"GAP_S = float(open({str(file)!r}).read())")
    app.record(processes=1)
    app.commit()
    file.write_text("0.06")
    not_cleared(app, f"no commit has {file.parent.name}/app.toml as")


@pytest.mark.parametrize("flags", [[], ["--llmperf-against=git:HEAD"]], ids=["unasked", "a commit"])
def test_a_variable_that_leads_into_the_project_leads_to_the_old_file(app, flags, tmp_path_factory):
    (alias := tmp_path_factory.mktemp("alias") / "project").symlink_to(app.path)
    reading(app, "GAP_S = float(open(os.environ['SETTINGS']).read())")
    (app.path / "gap.txt").write_text("0.02")
    app.record(processes=1, SETTINGS=app.path / "gap.txt")
    app.commit()
    (app.path / "gap.txt").write_text("0.06")
    red_by_pairs(app, f"--rootdir={app.path}", app.path, *flags, SETTINGS=alias / "gap.txt")


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("GAP_S = float(open({path!r}).read())", "may not read */gap.txt, which has changed"),
        ("GAP_S = float(subprocess.check_output(['cat', {path!r}]))", "The old side has no times for this test"),
        ("try: GAP_S = float(open({path!r}).read())\nexcept OSError: GAP_S = 0.06", "may not read */gap.txt"),
    ],
    ids=["Python", "a native child", "an error that is swallowed"],
)
def test_a_changed_file_at_a_fixed_path_is_kept_from_the_old_side(app, code, advice):
    reading(app, code.format(path=str(app.path / "gap.txt")))
    (app.path / "gap.txt").write_text("0.02")
    app.commit()
    (app.path / "gap.txt").write_text("0.06")
    not_cleared(app, advice, "--llmperf-against=git:HEAD")


def test_an_unchanged_file_at_a_fixed_path_is_no_obstacle(app):
    code = f"GAP_S = sum(float(open(f'{app.path}/gap.{{each}}').read()) for each in ('txt', 'bin'))"
    reading(app, code)
    for name in ("gap.txt", "gap.bin"):
        (app.path / name).write_text("0.01")
    app.record(processes=1)
    app.commit()
    reading(app, f"{code}  # Innocent.")
    app.check(TWO).assert_outcomes(passed=1)


def install(site, version, gap_s):
    for old in site.glob("engine-*.dist-info"):
        old.rename(site / f"engine-{version}.dist-info")
    (info := site / f"engine-{version}.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: engine\nVersion: {version}\n")
    (info / "RECORD").write_text("engine.py,,\n")
    (site / "engine.py").write_text(f"print({gap_s})  # {'x' * version}")


def test_a_package_that_only_a_child_in_another_environment_loads(app, tmp_path_factory):
    install(site := tmp_path_factory.mktemp("other") / "site-packages", 1, 0.02)
    script = f"import sys; sys.path.append({str(site)!r}); import engine"
    reading(app, f"GAP_S = float(subprocess.check_output([sys.executable, '-c', {script!r}]))")
    app.record(processes=1)
    app.commit()
    install(site, 2, 0.06)
    not_cleared(app, "no commit has engine as it was recorded")


def test_a_module_outside_the_project_that_only_a_forked_child_loads(app, tmp_path_factory):
    (module := tmp_path_factory.mktemp("clone") / "engine.py").write_text("GAP_S = 0.02")
    reading(
        app,
        f"""
        sys.path.append({str(module.parent)!r})
        read, write = os.pipe()
        if not os.fork():
            os.write(write, str(__import__("engine").GAP_S).encode())
            os._exit(0)
        GAP_S = float(os.read(read, 99))
        """,
    )
    app.record(processes=1)
    app.commit()
    module.write_text("GAP_S = 0.060")
    not_cleared(app, f"no commit has {module.parent.name}/engine.py as")


@pytest.mark.parametrize("old", ["git:HEAD", "cmd:env GAP=0.02"])
def test_a_file_that_both_sides_write_and_read_hides_nothing(app, tmp_path_factory, old):
    """In the user's cache, where the old side may write."""
    cache = tmp_path_factory.mktemp("cache")
    app.write(f"""
        import app, pathlib
        SHARED = pathlib.Path({str(cache)!r}, "gap")
        def test_chat(llmperf):
            SHARED.write_text(os.environ.get("GAP") or str(app.GAP_S))
            llmperf.measure(lambda: stream(gap_s=float(SHARED.read_text())))
    """)
    app.commit()
    app.edit(0.06)
    app.check(f"--llmperf-against={old}", XDG_CACHE_HOME=cache).stdout.fnmatch_lines(["*may disturb each other*"])
    assert app.verdicts == ["regressed"]


def test_a_child_is_given_bytecode_on_both_sides_or_on_neither(app):
    app.write("""
        import subprocess, sys
        SCRIPT = "import app, os; print(0.02 if os.path.exists(app.__cached__) else 0.06)"
        def answer():
            return stream(gap_s=float(subprocess.check_output([sys.executable, "-c", SCRIPT])))
        def test_chat(llmperf):
            llmperf.measure(answer, trials=3, warmup=0)
    """)
    app.record(processes=1, PYTHONDONTWRITEBYTECODE=1)
    app.commit()
    app.edit(0.02, "innocent")
    app.check(TWO, PYTHONDONTWRITEBYTECODE=1)
    assert app.verdicts == ["pass"]


@pytest.fixture
def by_variable(app):
    """Its baseline is this machine's, and an innocent commit has followed."""
    code = "GAP_S = float(os.environ['APP_GAP']) * float(os.environ.get('unseen', 1))"
    reading(app, code)
    app.record(APP_GAP=0.02, APP_TOKEN="first")
    app.commit()
    reading(app, f"{code}  # Innocent.")
    return app


@pytest.mark.parametrize("flags", [[], ["--llmperf-against=baseline"]], ids=["unasked", "asked"])
def test_a_variable_that_comes_with_a_commit_is_red_and_named(by_variable, flags):
    result = by_variable.check(SAME, TWO, *flags, APP_GAP=0.03)
    result.stdout.fnmatch_lines(["*cause     variable changed: APP_GAP", "*The baseline's own code is as slow now*"])
    assert by_variable.verdicts == ["regressed"]


def test_an_old_side_that_is_slower_than_its_baseline_clears_nothing(by_variable):
    by_variable.check(SAME, TWO, APP_GAP=0.02, unseen=1.5)
    assert (by_variable.verdicts, by_variable.entries[0]["reason"]) == (["inconclusive"], "both_slower")


def test_on_other_hardware_a_variable_is_named_and_blocks_nothing(by_variable):
    result = by_variable.check(TWO, APP_GAP=0.03)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*Both sides ran with the current APP_GAP, not with the baseline's."])


def test_a_baseline_without_the_record_stays_red_for_a_cause_that_it_cannot_name(by_variable):
    ((path, baseline),) = by_variable.baselines().items()
    earlier = {key: each for key, each in baseline["source"].items() if key not in ("variables", "whole_tree")}
    path.write_text(json.dumps(baseline | {"source": earlier}))
    by_variable.check(SAME, TWO, APP_GAP=0.03).assert_outcomes(failed=1)


@pytest.mark.parametrize(("factor", "command"), [(1.5, "check"), (0.5, "check"), (0.5, "update")])
def test_a_sure_change_that_the_old_code_shares_is_neither_red_nor_improved(app, factor, command):
    """Only the processes that run alone meet it, as with a neighbour that no counter shows."""
    app.write("""
        import app
        def test_chat(llmperf, request):
            is_alone = not request.config.pluginmanager.get_plugin("llmperf-worker").job.is_paired
            llmperf.measure(lambda: stream(gap_s=app.GAP_S * (float(os.environ.get("spell", 1)) if is_alone else 1)))
    """)
    app.record()
    app.commit()
    recorded = app.files()
    app.edit(0.02, "innocent")
    getattr(app, command)(SAME, TWO, spell=factor).assert_outcomes(passed=1)
    assert (app.verdicts, app.entries[0]["paired"]["pairs"], app.files()) == (["pass"], 2, recorded)


def test_a_real_gain_is_confirmed_and_recorded(app):
    app.record()
    app.commit()
    recorded = app.files()
    app.edit(0.01)
    app.record()
    assert (app.verdicts, app.entries[0]["paired"]["pairs"]) == (["improved"], 2)
    assert app.files() != recorded


@pytest.mark.skipif(sys.platform != "linux", reason="builds for Linux")
class TestBuilds:
    EXTENSION = """
        #include <Python.h>
        static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "kernel"};
        PyMODINIT_FUNC PyInit_kernel(void) {
            PyObject *made = PyModule_Create(&module);
            PyModule_AddObject(made, "GAP_S", PyFloat_FromDouble(%s));
            return made;
        }
    """
    MAKEFILE = "kernel.so: kernel.c\n\tcc -shared -fPIC -I{include} -Wl,--build-id=uuid -o $@ $<\n"

    @pytest.fixture
    def app(self, app):
        """No two builds give the same bytes, as those of two machines do not."""

        def edit(gap_s):
            (app.path / "kernel.c").write_text(self.EXTENSION % gap_s)
            subprocess.run(["make", "-B"], cwd=app.path, check=True, capture_output=True)

        (app.path / "app.py").write_text("from kernel import GAP_S")
        (app.path / "Makefile").write_text(self.MAKEFILE.format(include=sysconfig.get_path("include")))
        app.commit()
        with (app.path / ".gitignore").open("a") as file:
            print("*.so", file=file)
        app.edit = edit
        edit(0.02)
        app.record(processes=1)
        return app

    def test_with_the_setting_an_innocent_commit_passes_and_a_slower_one_is_red(self, app, tmp_path_factory):
        app.commit()
        app.configure("llmperf_build = make")
        cache = {"XDG_CACHE_HOME": tmp_path_factory.mktemp("cache")}
        app.edit("0.02 /* Innocent. */")
        todays = (app.path / "kernel.so").read_bytes()
        result = app.check(TWO, **cache)
        result.assert_outcomes(passed=1)
        result.stdout.fnmatch_lines(["*building * with llmperf_build"])
        assert (app.path / "kernel.so").read_bytes() == todays
        app.edit(0.03)
        result = app.check(TWO, **cache)
        result.assert_outcomes(failed=1)
        result.stdout.no_fnmatch_line("*building *")
        assert app.llmperf("ab", "--old=git:HEAD", "--processes=2", **cache).ret == 1

    def test_without_it_the_result_says_what_to_add(self, app):
        app.commit()
        app.edit(0.03)
        for flags in ([], ["--llmperf-against=git:HEAD"]):
            not_cleared(app, "lacks its own build of kernel.so. Add `llmperf_build = COMMAND`", *flags)

    def test_a_squash_that_lost_the_recorded_source_clears_nothing(self, app):
        app.edit(0.03)
        app.commit()
        not_cleared(app, "no commit has the source code of its programs as it was", "--llmperf-build=make")

    def test_a_build_that_fails_is_quoted_and_cannot_write_outside(self, app, tmp_path_factory):
        app.commit()
        outside = tmp_path_factory.mktemp("outside")
        not_cleared(app, "llmperf_build exited with code 1*Permission denied", f"--llmperf-build=touch {outside}/x")
        assert not list(outside.iterdir())


@pytest.mark.parametrize("isolation", ["", "-I"], ids=["followed", "isolated"])
def test_a_child_cannot_bring_todays_release_into_the_old_side(shop, isolation):
    shop.history("toy-engine", 0, 0.5)
    shop.install("toy-engine==2")
    command = [str(shop.python), *isolation.split(), "-c", "import toy_engine; print(toy_engine.COST)"]
    (shop.path / "test_app.py").write_text(
        f"import subprocess\nfrom support.injected import stream\ndef test_chat(llmperf):\n"
        f"    slowdown = float(subprocess.check_output({command}))\n"
        "    llmperf.measure(lambda: stream(gap_s=0.02 * (1 + slowdown)))"
    )
    ended = shop.run(shop.python, "-m", "pytest", "--llmperf-against=toy-engine==1", TWO)
    assert "inconclusive (no_old_side)" in ended.stdout


def test_a_dotenv_file_with_only_keys_is_no_obstacle(app):
    reading(app, "GAP_S = 0.02; os.path.exists('.env') and open('.env').read()")
    (app.path / ".env").write_text("OPENAI_API_KEY=first\n")
    app.commit()
    app.git("rm", "--cached", ".env")
    (app.path / ".git/info/exclude").write_text(".env")
    app.record(processes=1)
    app.commit()
    (app.path / ".env").write_text("OPENAI_API_KEY=second\n")
    app.check(TWO).assert_outcomes(passed=1)


def ignore(app, pattern):
    app.commit()
    (app.path / ".git/info/exclude").write_text(pattern)


@pytest.mark.parametrize(("name", "text"), [(".env", None), ("_version.py", "VERSION = 2")])
def test_a_laptops_dotenv_file_and_a_generated_version_are_no_obstacle(app, name, text):
    ignore(app, name)
    reading(app, f"GAP_S = 0.02; os.path.exists({name!r}) and open({name!r}).read()")
    (app.path / name).write_text("VERSION = 1")
    app.record(processes=1)
    app.commit()
    (app.path / name).write_text(text) if text else (app.path / name).unlink()
    app.check(TWO)
    assert app.verdicts == ["pass"]


def test_a_module_that_is_generated_from_a_changed_file(app):
    ignore(app, "generated.py")
    reading(app, "from generated import GAP_S")
    (app.path / "generated.py").write_text("GAP_S = 0.06")
    (app.path / "schema.txt").write_text("0.02")
    app.commit()
    (app.path / "schema.txt").write_text("0.06")
    not_cleared(app, "lacks its own build of generated.py", "--llmperf-against=git:HEAD")


def test_a_link_that_leads_to_another_model(app, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name, gap_s in {"small": "0.02", "large": "0.06"}.items():
        (models / name).mkdir()
        (models / name / "weights.bin").write_text(gap_s)
    reading(app, f"GAP_S = float(open(os.path.realpath('{models}/current/weights.bin')).read())")
    (models / "current").symlink_to("small")
    app.record(processes=1)
    app.commit()
    (models / "current").unlink()
    (models / "current").symlink_to("large")
    not_cleared(app, "no commit has small/weights.bin as it was recorded")


def test_a_callable_whose_server_may_run_a_changed_file(app):
    app.configure(injected=False)
    with scripted([]) as server:
        app.write(f"""
            import socket, time, urllib.parse
            def call():
                socket.create_connection(("127.0.0.1", urllib.parse.urlsplit({server.url!r}).port)).close()
                time.sleep(0.02)
            def test_chat(llmperf):
                llmperf.measure(call, trials=6)
        """)
        app.commit()
        app.edit(0.06)
        flags = "--llmperf-against=git:HEAD", "--llmperf-tolerance=9000%"
        not_cleared(app, "the work is done in a server that both sides use", *flags)


@pytest.fixture
def installed(app, tmp_path_factory):
    """Returns what `pip install` does for a package in python/, with the .egg-info that it leaves in the project."""
    site = tmp_path_factory.mktemp("environment") / "site-packages"
    ignore(app, "*.egg-info")
    reading(app, "import importlib.metadata; list(importlib.metadata.files('shop')); from shop import GAP_S")

    def install(gap_s, *, editable=False):
        head, module = "Name: shop\nVersion: 1\n", f"GAP_S = {gap_s}"
        origin = json.dumps({"url": app.path.as_uri(), "dir_info": {"editable": editable}})
        files = {"METADATA": head, "direct_url.json": origin, "top_level.txt": "shop", "RECORD": ""}
        files = {f"shop-1.dist-info/{name}": text for name, text in files.items()}
        files |= {} if editable else {"shop/__init__.py": module}
        files["shop-1.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
        own = {"python/shop/__init__.py": module, "shop.egg-info/PKG-INFO": head, "shop.egg-info/SOURCES.txt": "app.py"}
        for path, text in {**{site / name: each for name, each in files.items()}, **own}.items():
            (app.path / path).parent.mkdir(parents=True, exist_ok=True)
            (app.path / path).write_text(text)
        paths = [site, *[app.path / "python"] * editable, os.environ.get("PYTHONPATH")]
        return os.pathsep.join(map(str, filter(None, paths)))

    return install


@pytest.mark.parametrize("flags", [[], ["--llmperf-against=git:HEAD"]], ids=["unasked", "a commit"])
def test_an_installed_copy_of_a_package_in_any_folder(app, installed, flags):
    app.record(processes=1, PYTHONPATH=installed(0.02))
    app.commit()
    red_by_pairs(app, *flags, PYTHONPATH=installed(0.06))


def test_an_editable_install_needs_no_build(app, installed):
    path = installed(0.02, editable=True)
    (app.path / "unrelated.txt").write_text("first")
    app.commit()
    (app.path / "unrelated.txt").write_text("second")
    app.check(TWO, "--llmperf-against=git:HEAD", PYTHONPATH=path)
    assert app.verdicts == ["pass"]
