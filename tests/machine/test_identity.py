import pytest

from pytest_llmperf.machine import packages
from pytest_llmperf.machine.identity import cpu_from_cpuinfo

XEON = "cpu family\t: 6\nmodel\t\t: {}\nmodel name\t: Intel(R) Xeon(R) CPU @ 2.20GHz\ncpu MHz\t\t: 2200.1\n"


def test_cloud_cpus_that_share_a_name_are_told_apart_without_their_clock():
    assert cpu_from_cpuinfo(XEON.format(143)) == "Intel Xeon (family 6, model 143)"
    assert cpu_from_cpuinfo(XEON.format(207)) == "Intel Xeon (family 6, model 207)"


def test_arm_has_no_model_name():
    assert cpu_from_cpuinfo("CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n") == "Arm 0x41 part 0xd4f"
    assert cpu_from_cpuinfo("") is None


def test_the_copy_of_a_package_that_an_import_finds_is_the_one_listed(tmp_path, monkeypatch):
    info = tmp_path / "Num_py.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: NumPy\nVersion: 0.1\n\nVersion: in the description\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = packages.installed.__wrapped__()
    assert (found["numpy"], found["pytest"]) == ("0.1", pytest.__version__)
