"""Where the old side would be as slow as the new one, pairs clear nothing. Each check here is on other hardware."""

import json
import shutil
import time

import pytest

from support.servers import chunk, scripted

pytestmark = pytest.mark.slow


def unguarded(app, advice, *flags, setup=True, **variables):
    result = app.check(*flags, **variables)
    assert app.verdicts == ["inconclusive"]
    result.stdout.fnmatch_lines([f"*Running the baseline's code cannot rule out a regression: {advice}"])
    if setup:
        doubt = "--llmperf-machine=there", "--llmperf-strict", "--llmperf-processes=1"
        app.check(*doubt, HOST=2.5, **variables).assert_outcomes(failed=1)
        assert app.verdicts == ["inconclusive"]


def without_digests(app):
    ((path, baseline),) = app.baselines().items()
    path.write_text(json.dumps({name: value for name, value in baseline.items() if name != "source"}))


@pytest.mark.parametrize("has_digests", [True, False])
def test_in_a_shallow_clone(app, tmp_path_factory, has_digests):
    app.record()
    has_digests or without_digests(app)
    app.commit()
    app.edit(0.03)
    app.commit()
    clone = tmp_path_factory.mktemp("clone")
    app.git("clone", "--depth=1", app.path.as_uri(), clone)
    shutil.rmtree(app.path / ".git")
    shutil.move(clone / ".git", app.path)
    unguarded(app, "this clone is shallow*git fetch --unshallow*")


def test_with_no_git(app):
    app.record()
    app.edit(0.03)
    unguarded(app, "app.py changed, and no git repository*Keep the project in git.")


def test_with_a_dirty_tree_at_recording(app):
    app.edit(0.03)
    app.commit()
    app.edit(0.02)
    app.record()
    app.git("checkout", "app.py")
    app.commit()
    unguarded(app, "no commit has app.py as it was recorded*llmperf accept*")


@pytest.mark.parametrize("has_digests", [True, False])
def test_after_a_squash(app, has_digests):
    app.record()
    has_digests or without_digests(app)
    app.edit(0.03)
    app.commit()
    advice = "no commit has app.py*" if has_digests else "the baseline does not say which*--llmperf-against=git:REF"
    unguarded(app, advice, setup=has_digests)


def test_a_baseline_without_digests_guards_where_its_commit_is_there(app):
    app.record()
    without_digests(app)
    app.commit()
    app.edit(0.02, "innocent")
    app.check("--llmperf-strict").assert_outcomes(passed=1)
    app.edit(0.03)
    app.check().assert_outcomes(failed=1)


def test_with_an_untracked_model_file_that_changed(app):
    (app.path / "app.py").write_text("GAP_S = float(open('model.bin').read())")
    (app.path / "model.bin").write_text("0.02")
    app.record()
    app.commit()
    (app.path / "model.bin").write_text("0.03")
    unguarded(app, "no commit has model.bin as it was recorded*")


def test_with_a_model_or_a_module_outside_the_project_that_changed(app, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for name, text in {"config.json": "0.01", "model.safetensors": "", "helper.py": "GAP_S = 0.01"}.items():
        (folder / name).write_text(text)
    (app.path / "app.py").write_text(
        f"import sys; sys.path.append({str(folder)!r}); import helper\n"
        f"GAP_S = helper.GAP_S + float(open({str(folder / 'config.json')!r}).read())"
    )
    app.record()
    app.commit()
    assert str(folder.parent) not in json.dumps(list(app.baselines().values()))
    (folder / "config.json").write_text("0.02")
    (folder / "helper.py").write_text("GAP_S = 0.020")
    unguarded(app, f"no commit has helper, {folder.name}/config.json as*", setup=False)


@pytest.mark.parametrize("committed", [True, False])
def test_with_a_new_conftest(app, committed):
    app.record()
    app.commit()
    app.pytester.makeconftest("import app; app.GAP_S = 0.03")
    committed and app.commit()
    app.check()
    assert app.verdicts == ["regressed"]


def test_where_the_old_side_imports_todays_code(app):
    (app.path / "lib").mkdir()
    (app.path / "lib/speed.py").write_text("GAP_S = 0.02")
    (app.path / "app.py").write_text(f"import sys; sys.path.append({str(app.path / 'lib')!r})\nfrom speed import GAP_S")
    app.record()
    app.commit()
    (app.path / "lib/speed.py").write_text("GAP_S = 0.030")
    unguarded(app, "*may not read */lib/speed.py, which has changed*", setup=False)


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("llmperf_models.load('m', backend='openai', options={'base_url': url}), new_tokens=4", []),
        ("lambda: httpx.post(f'{url}/chat/completions', json={}).iter_lines()", ["--llmperf-against=baseline"]),
    ],
    ids=["the backend", "a callable"],
)
def test_in_a_server_that_we_did_not_start(app, target, flags):
    app.configure(injected=False)
    app.write(f"""
        import app, httpx
        def test_chat(llmperf, llmperf_models):
            url = os.environ["URL"]
            llmperf.measure({target}, trials=3, warmup=0)
    """)

    def answer(_request):
        for _ in range(4):
            time.sleep(0.02)
            yield chunk(content="a")
        yield chunk("length")

    with scripted(answer) as server:
        app.record(URL=server.url, processes=1)
        app.commit()
        app.edit(0.02, "innocent")
        unguarded(
            app,
            "the work is done in a server that both sides use*",
            "--llmperf-processes=2",
            *flags,
            setup=False,
            URL=server.url,
        )


def test_with_another_driver_on_the_same_hardware(app):
    app.pytester.makepyfile(driver="from pytest_llmperf.machine import nvml; nvml.driver_version = lambda: '580.1'")
    app.record()
    ((path, baseline),) = app.baselines().items()
    path.write_text(json.dumps(baseline | {"driver": "550.54"}))
    app.commit()
    unguarded(app, "*GPU driver: 550.54 -> 580.1*", "-p", "driver", "--llmperf-machine=there", setup=False, HOST=2.5)
