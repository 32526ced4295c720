"""What the plugin adds to a pytest run that does not ask for it."""

from statistics import median

from benchmarks.project import opened


def add_arguments(parser):
    parser.add_argument("--pairs", type=int, default=40)


def main(asked):
    with opened() as project:
        project.write({"test_nothing.py": "def test_nothing(): pass\n"})
        project.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        # By module and not by entry point, whose look-up pytest does once for all plugins.
        commands = [[project.python, "-m", "pytest", *flags] for flags in (["-p", "pytest_llmperf.plugin"], [])]
        pairs = [[project.run(*command).seconds for command in commands] for _ in range(asked.pairs)]
    print(f"pytest alone: {median(without for _, without in pairs) * 1e3:.0f} ms")
    print(f"the plugin adds: {median(loaded - without for loaded, without in pairs) * 1e3:.1f} ms")
