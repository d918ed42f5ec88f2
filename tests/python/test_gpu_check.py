"""How tests/gpu_check.py reports its jobs, with shell scripts in place of a build's programs."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "gpu_check.py"
LIBRARY_TESTS = """#!/bin/sh
case $1 in
  "[cuda]") printf '%s\\n' "$TESTS" ;;
  crashes) kill -SEGV $$ ;;
  hangs) sleep 600 ;;
  skips) exit 4 ;;
esac
"""
MNIST_COMPARE = """#!/bin/sh
for out; do :; done
case "$*" in *"--device cpu"*) accuracy=0.9 ;; *) accuracy=$ACCURACY ;; esac
mkdir "$out" && printf 'method,test_accuracy\\nfg,%s\\n' $accuracy > "$out/results.csv"
"""


@pytest.fixture
def check(tmp_path):
    for name, text in {
        "tests/library_tests": LIBRARY_TESTS,
        "apps/mnist_compare": MNIST_COMPARE,
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(tests, accuracy="0.9", limit=60):
        """Returns the exit status, and the results of the two sections in the closing table."""
        command = ["env", f"TESTS={tests}", f"ACCURACY={accuracy}", sys.executable, SCRIPT]
        command += ["cpp", "training", f"--build={tmp_path}", f"--report={tmp_path / 'report'}"]
        ran = subprocess.run(
            [*command, f"--limit={limit}"], capture_output=True, text=True, timeout=300
        )
        return ran.returncode, *(row.split(" | ")[1] for row in ran.stdout.splitlines()[-2:])

    return run


def test_tests_that_all_skip_have_not_passed(check):
    assert check("skips") == (0, "skipped", "passed")
    assert check("passes\nskips") == (0, "passed", "passed")


def test_a_crash_stops_nothing_else(check, tmp_path):
    assert check("crashes\npasses") == (1, "FAILED", "passed")
    assert "cpp, passes: passed" in (tmp_path / "report").read_text()


def test_a_hang_does_not_stop_the_next_section(check):
    assert check("hangs", limit=2) == (1, "TIMED OUT", "passed")


def test_a_list_of_no_tests_fails(check):
    assert check("") == (1, "FAILED", "passed")


@pytest.mark.parametrize("accuracy", ["0.88", "nan", ""])
def test_an_accuracy_unlike_the_cpus_fails(check, accuracy):
    assert check("passes", accuracy) == (1, "passed", "FAILED")
