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


@pytest.mark.parametrize("place", ["monitor.py", "monitor/__init__.py", "src/monitor.py"])
def test_an_application_with_a_monitor_of_its_own_keeps_it_and_is_watched(tmp_path, bank, place):
    (tmp_path / place).parent.mkdir(exist_ok=True)
    (tmp_path / place).write_text("NAME = 'its own'")
    app = """
        import os, sys
        sys.path.insert(0, "src")
        import monitor, requests
        requests.post(os.environ["BANK"], headers={"X-Fault": "error"})
        requests.post(os.environ["BANK"])
        print(monitor.NAME, [name for name in sys.modules if name.startswith("monitor")])
    """
    policy = '[[effect]]\ncall = "POST *"'
    outcome = both_ways(tmp_path, app, policy=policy, env={"BANK": bank.url})
    assert outcome.stdout == "its own ['monitor']\n" and "possible_repeat" in outcome.said


def test_a_monitor_that_the_application_never_imports_leaves_one_rollwatch(tmp_path):
    (tmp_path / "deploy" / "monitor").mkdir(parents=True)
    (tmp_path / "deploy" / "monitor" / "__init__.py").touch()
    check = "from monitor.sdk.watch import Watch\nassert type(watch) is Watch is monitor.Watch"
    outcome = run_once(tmp_path, DAMAGE + check)
    assert outcome.code == 0, outcome.stderr
    assert outcome.said.count("Attached") == 1 and "Alerts: 1 damage" in outcome.said


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("__version__ = '99.0rc1'", "httpx 99.0rc1 is not watched: this rollwatch knows versions"),
        ("__version__ = '0.28'", "httpx is not watched: AttributeError"),
    ],
)
def test_a_library_that_is_not_understood_is_skipped_with_one_line(tmp_path, source, said):
    (tmp_path / "httpx.py").write_text(source)
    app = "import httpx; print(type(httpx.__loader__), httpx.__spec__.loader is httpx.__loader__)"
    lines = both_ways(tmp_path, app, faults=True).said.splitlines()
    assert lines[0].startswith(said) and lines[1] == "Attached: nothing."


def test_settings_that_go_bad_later_never_reach_the_application(tmp_path, bank):
    app = """
        import os, requests
        os.environ["ROLLWATCH_RETENTION"] = "soon"
        print([requests.post(os.environ["BANK"]).status_code for _ in range(3)])
    """
    outcome = both_ways(tmp_path, app, env={"BANK": bank.url}, faults=True)
    assert outcome.said.count("ROLLWATCH_RETENTION") == 1


def test_uvicorn_ends_by_its_signal_after_the_summary(tmp_path):
    app = """
        import os, signal, uvicorn
        async def app(scope, receive, send):
            await receive()
            await send({"type": "lifespan.startup.complete"})
            os.kill(os.getpid(), signal.SIGTERM)
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
        uvicorn.run(app, host="127.0.0.1", port=0, log_level="error")
    """
    assert "Attached" in both_ways(tmp_path, app, code=-signal.SIGTERM).said


def test_judging_and_alerting_import_only_the_light_sdks_own_libraries(tmp_path):
    app = f"""{DAMAGE}
import sys
names = {{name.partition(".")[0] for name in sys.modules}} - set(sys.stdlib_module_names)
print(*(name for name in names if name[0] != "_"))
"""
    own = {
        "monitor",
        "sitecustomize",
        "msgspec",
        "mypy_extensions",
        "typing_extensions",
        "zstandard",
    }
    outcome = run_once(tmp_path, app)
    assert "contaminated_read" in outcome.said and set(outcome.stdout.split()) <= own


@pytest.mark.parametrize("is_on_pythonpath", [False, True])
def test_modules_that_are_named_like_standard_ones_stay_the_applications(
    tmp_path, is_on_pythonpath
):
    for name in ("statistics", "secrets", "fractions"):
        (tmp_path / f"{name}.py").write_text(f"print('its own {name} ran')")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "logging.py").touch()
    app = """
        import tenacity
        import secrets
        tenacity.retry(lambda: print("tried"))()
        import asyncio, logging, statistics
        print(asyncio.log.logger is logging.getLogger("asyncio"))
    """
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"} if is_on_pythonpath else {}
    outcome = both_ways(tmp_path, app, "--chdir=elsewhere", env=env)
    assert outcome.stdout == "its own secrets ran\ntried\nits own statistics ran\nTrue\n"
    assert "1 of tenacity" in outcome.said
