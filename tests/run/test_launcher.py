"""`rollwatch run` and `instrument()` leave the application as it is, and say what they saw."""

import os
import signal
import sys

import pytest

from tests.run.both_ways import ROOT, both_ways, run_once
from tests.support.processes import run_rollwatch

DAMAGE = """
import monitor
watch = monitor.instrument()
prices = watch.mapping("prices", {"price": 100})
with watch.run("task") as run:
    a, b = run.branch("a"), run.branch("b")
    with b:
        prices["price"] = 1
    with a:
        prices["price"]
    b.rollback()
    a.commit()
"""


def test_arguments_output_and_exit_code_are_the_applications(tmp_path):
    app = """
        import signal, sys
        print(sys.argv[1:], sys.path, [signal.getsignal(n) for n in range(1, 16)])
        print("its own", file=sys.stderr)
        sys.exit(7)
    """
    outcome = both_ways(tmp_path, app, "--record", "x", "--", "-h", code=7)
    assert "gave no events" in outcome.said and "imported no library" in outcome.said


def test_a_signal_ends_it_as_it_would_unwatched(tmp_path):
    app = "import os, signal; os.kill(os.getpid(), signal.SIGTERM)"
    both_ways(tmp_path, app, code=-signal.SIGTERM)


def test_it_imports_no_library(tmp_path):
    app = """
        import sys
        names = {name.partition(".")[0] for name in sys.modules}
        print(sorted(names - set(sys.stdlib_module_names) - {"monitor", "sitecustomize"}))
    """
    both_ways(tmp_path, app)


def test_the_usual_sitecustomize_still_runs(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("import os; os.environ['CUSTOM'] = 'yes'; MARK = 1")
    app = "import os, sitecustomize; print(os.environ['CUSTOM'], sitecustomize.MARK)"
    outcome = both_ways(tmp_path, app, env={"PYTHONPATH": f"{own}{os.pathsep}{ROOT}"})
    assert outcome.stdout == "yes 1\n" and "Attached" in outcome.said


def test_instrument_gives_the_one_watch_and_alerts_go_to_stderr(tmp_path):
    app = DAMAGE + "assert monitor.instrument() is watch"
    for watched in (True, False):
        outcome = run_once(tmp_path, app, watched=watched)
        assert (outcome.code, outcome.stdout, outcome.stderr) == (0, "", "")
        assert outcome.said.count("contaminated_read") == 1
        assert "Alerts: 1 damage" in outcome.said


@pytest.mark.parametrize("method", ["fork", "spawn", "subprocess"])
def test_children_are_watched_and_their_stderr_stays_the_applications(tmp_path, method):
    (tmp_path / "child.py").write_text(DAMAGE)
    app = """
        import multiprocessing, runpy, subprocess, sys
        if __name__ == "__main__":
            if sys.argv[1] == "subprocess":
                print(subprocess.run([sys.executable, "child.py"], capture_output=True).stderr)
            else:
                start = multiprocessing.get_context(sys.argv[1]).Process
                child = start(target=runpy.run_path, args=["child.py"])
                child.start()
                child.join()
    """
    outcome = run_once(tmp_path, app, method, env={"TMPDIR": str(tmp_path)})
    assert outcome.stdout in ("", "b''\n") and outcome.stderr == ""
    assert outcome.said.count("contaminated_read") == 1 and outcome.said.count("Attached") == 1
    assert "Alerts: 1 damage" in outcome.said
    assert outcome.rules() == (["contaminated_read"], [])
    assert not list(tmp_path.glob("rollwatch-*"))


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "give the command"),
        (["--", "/no/such/program"], 127, "cannot run"),
        (["--config", "/no/such.toml", "--", sys.executable], 2, "cannot read the settings"),
        (["--record", "/no/such/events.jsonl", sys.executable], 2, "cannot record"),
        (["--", "true"], 0, "only the Python processes"),
    ],
)
def test_mistakes_are_told_before_the_application_starts(words, code, message):
    done = run_rollwatch("run", *words)
    assert done.returncode == code and message in done.stderr
