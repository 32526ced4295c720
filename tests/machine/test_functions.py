"""Finding out which functions have run, on each Python. A fresh process has a free id for its hook."""

import subprocess
import sys

APP = """\
def plain(): pass
def idle(): pass
def generator(): yield
class Model:
    def method(self): pass
    def idle(self): pass
def later(): pass
"""
PROGRAM = f"""
import sys, threading
from pytest_llmperf.machine.inputs.functions import Functions

class Counting(Functions):
    hooks = 0
    def _on_start(self, *event):
        self.hooks += 1
        return super()._on_start(*event)

functions = Counting(lambda file: True)
functions.follow(code := compile({APP!r}, "app.py", "exec"))
exec(code)

def trial():
    plain(), list(generator())
    (thread := threading.Thread(target=Model().method)).start()
    thread.join()

trial()
"""


def printed(more):
    return subprocess.check_output([sys.executable, "-c", PROGRAM + more], text=True).splitlines()


def test_each_function_that_ran_is_told_once():
    more = "print(sorted(functions.take()['app.py'])); trial(); later(); print(functions.take()['app.py'])"
    assert printed(more) == ["[1, 3, 5]", "[7]"]


def test_nothing_of_ours_runs_after_a_functions_first_call():
    more = "hooks = functions.hooks; trial(); trial(); print(functions.hooks - hooks, sys.gettrace(), sys.getprofile())"
    assert printed(more) == ["0 None None"]
