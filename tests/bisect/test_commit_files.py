"""An earlier commit's files, with its submodules and what it keeps in Git LFS."""

import hashlib
import shutil
import subprocess

import pytest

from pytest_llmperf.environments import checkouts, commit_files
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.records.errors import InputError

needs_lfs = pytest.mark.program("git-lfs", install="apt-get install git-lfs")


def git(folder, *arguments):
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    command = ["git", *settings, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, **files):
    if not (folder / ".git").exists():
        git(folder.parent, "init", folder)
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "-m", "Any")
    return git(folder, "rev-parse", "HEAD")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Old:
    def __init__(self, root, used=None):
        self.folder, scratch, self.said = root.parent / "old", root.parent / "scratch", []
        scratch.mkdir()
        before = contents(root)
        self.lacking = commit_files.write(root, "HEAD~1", self.folder, scratch, self.said.append, used)
        assert contents(root) == before

    def __getitem__(self, name):
        return (self.folder / name).read_text()


@pytest.fixture(autouse=True)
def no_settings_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))


@pytest.fixture
def bumped(tmp_path):
    """Its last commit bumps the submodule vendor, and vendor/inner within that."""
    root = tmp_path / "project"
    for name in ("inner", "vendor", "project"):
        commit(tmp_path / name, code="old", same="same")
    git(tmp_path / "vendor", "submodule", "add", tmp_path / "inner")
    commit(tmp_path / "vendor")
    git(root, "submodule", "add", tmp_path / "vendor")
    git(root, "submodule", "update", "--init", "--recursive")
    commit(root)
    for folder in (root / "vendor/inner", root / "vendor"):
        commit(folder, code="new")
    commit(root)
    return root


def test_each_submodule_is_at_its_recorded_commit(bumped):
    old = Old(bumped)

    assert (old["vendor/code"], old["vendor/inner/code"]) == ("old", "old")


def test_the_variables_of_a_hook_do_not_lead_to_the_wrong_repository(bumped, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(bumped / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(bumped / ".git/index"))

    assert Old(bumped)["vendor/inner/code"] == "old"


@pytest.mark.parametrize("change", [("mv", "vendor", "elsewhere"), ("rm", "vendor")])
def test_a_submodule_that_has_since_gone_from_its_place(bumped, change):
    git(bumped, *change)
    git(bumped, "commit", "--amend", "-m", "Gone")

    assert Old(bumped)["vendor/inner/code"] == "old"


def test_a_submodule_that_is_not_checked_out_stays_empty(bumped, tmp_path):
    git(tmp_path, "clone", bumped, "clone")

    assert list((Old(tmp_path / "clone").folder / "vendor").iterdir()) == []


def test_a_submodule_that_lacks_its_commit_is_refused(bumped):
    missing = "1234567" + "0" * 33
    git(bumped, "update-index", "--cacheinfo", f"160000,{missing},vendor")
    git(bumped, "commit", "-m", "Unknown")
    commit(bumped)

    with pytest.raises(InputError, match=f"submodule vendor lacks its earlier commit 1234567.*fetch origin {missing}"):
        Old(bumped)


def test_edits_and_untracked_files_are_listed_within_submodules(bumped):
    git(bumped, "config", "submodule.vendor.ignore", "all")
    (bumped / "vendor/same").write_text("edited")
    (bumped / "vendor/inner/build").mkdir()
    for name in ("model", "vendor/inner/build/kernel"):
        (bumped / name).touch()

    edited = checkouts.edited_since(Checkout(bumped, bumped, "HEAD~1"))

    assert set(edited) == {bumped / name for name in ("vendor/code", "vendor/same", "vendor/inner/code")}
    assert checkouts.untracked(bumped) == ["model", "vendor/inner/build/"]


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def pointer(text):
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256(text)}\nsize {len(text)}\n"


@pytest.fixture
def with_pointers(tmp_path):
    """As git-lfs leaves a repository, with a filter that fails as it does when the remote is out of reach."""
    root = tmp_path / "project"
    files = {"same": "same", "logo": "logo", "stored": "old 1", "absent": "old 2"}
    commit(root, **{name: pointer(text) for name, text in files.items()}, **{".gitattributes": "[!.]* filter=lfs"})
    commit(root, stored=pointer("new 1"), absent=pointer("new 2"))
    for name, text in {"same": "same", "stored": "new 1", "absent": "new 2"}.items():
        (root / name).write_text(text)
    kept = root / ".git/lfs/objects" / sha256("old 1")[:2] / sha256("old 1")[2:4] / sha256("old 1")
    kept.parent.mkdir(parents=True)
    kept.write_text("old 1")
    for key, value in {"smudge": "false", "clean": "false", "required": "true"}.items():
        git(root, "config", f"filter.lfs.{key}", value)
    return root


def test_files_in_lfs_are_copied_from_this_machine(with_pointers):
    old = Old(with_pointers, used=[with_pointers / "same"])

    assert [old[name] for name in ("same", "stored", "logo")] == ["same", "old 1", pointer("logo")]
    assert not any(path.is_symlink() for path in old.folder.iterdir())
    assert (old.lacking, old.said) == (("absent",), [])


def test_an_edit_of_the_same_size_is_not_taken_for_the_old_file(with_pointers):
    (with_pointers / "same").write_text("edit")

    assert Old(with_pointers, used=[]).lacking == ("absent", "same")


def test_only_a_large_file_is_linked(with_pointers, monkeypatch):
    monkeypatch.setattr(commit_files, "MAX_COPIED_BYTES", len("same"))

    old = Old(with_pointers, used=[])

    assert {path.name: path.read_text() for path in old.folder.iterdir() if path.is_symlink()} == {"stored": "old 1"}


def test_a_file_that_cannot_be_fetched_is_lacking(with_pointers):
    old = Old(with_pointers)

    assert old.lacking == ("absent",)
    assert old.said[0] == "fetching the old absent from Git LFS"
    assert old.said[1].startswith("warning: the old side may lack absent. git says: ")


@pytest.fixture
def lfs_clone(tmp_path):
    source, root = tmp_path / "source", tmp_path / "project"
    git(tmp_path, "lfs", "install", "--skip-repo")
    commit(source, **{".gitattributes": "[!.]* filter=lfs -text"}, model="old model", logo="old logo", same="same")
    commit(source, model="new model", logo="new logo")
    git(tmp_path, "clone", source.as_uri(), root)
    shutil.rmtree(root / ".git/hooks")
    return root


@needs_lfs
def test_only_what_differs_and_is_used_is_fetched(lfs_clone):
    old = Old(lfs_clone, used=[lfs_clone / "model", lfs_clone / "same"])

    assert (old["model"], old["same"], old.lacking) == ("old model", "same", ("logo",))
    assert old.said == ["fetching the old model from Git LFS"]


@needs_lfs
def test_a_file_that_todays_tests_do_without_is_not_fetched(lfs_clone):
    (lfs_clone / "logo").write_text(pointer("new logo"))

    old = Old(lfs_clone)

    assert (old["model"], old.lacking) == ("old model", ("logo",))


@needs_lfs
def test_listing_edits_stores_nothing_in_lfs(lfs_clone):
    (lfs_clone / "same").write_text("edit")
    before = contents(lfs_clone / ".git/lfs")

    assert checkouts.edited_since(Checkout(lfs_clone, lfs_clone, "HEAD")).count(lfs_clone / "same") == 1
    assert contents(lfs_clone / ".git/lfs") == before


def test_a_slower_submodule_is_red(shop):
    vendor = shop.path / "vendor"
    commit(vendor, **{"__init__.py": "GAP_S = 0.02"})
    shop.write("import vendor\ndef test_chat(llmperf):\n    llmperf.measure(lambda: stream(gap_s=vendor.GAP_S))")
    shop.commit("Quick")
    commit(vendor, **{"__init__.py": "GAP_S = 0.2"})
    shop.commit("Slow")

    ended = shop.llmperf("ab", "--old", "git:HEAD~1")

    assert (ended.returncode, [each["verdict"] for each in ended.json["tests"]]) == (1, ["regressed"])
