"""`rollwatch trace FILE`, and the spread in the report of `check --html`."""

import json
import subprocess

import pytest
from msgspec.structs import replace

from monitor.cli.main import main
from monitor.codec.jsonl import event_to_json
from tests.engine.histories import EXPECTED, case, history
from tests.support.processes import ROLLWATCH
from tests.support.waiting import PATIENCE
from tests.trace.test_spread import SHOP


@pytest.fixture
def save(tmp_path):
    def save(events, name="events.jsonl", more=""):
        path = tmp_path / name
        path.write_text("".join(event_to_json(event) + "\n" for event in events) + more)
        return str(path)

    return save


def test_several_files_are_one_history_with_one_incident_a_line(save, capsys):
    other = history("u/x write k bad before=ok; u/x abort", "other")
    files = [save(SHOP[9:] + other, "later.jsonl"), save(SHOP[:9])]
    assert main(["trace", *files, "--format", "json"]) == 0
    shop, leftover = lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(each["run"], each["branch"], each["hops"]) for each in shop["branches"]][-1] == (
        ("t", "d", 3)
    )
    assert [(each["namespace"], each["key"]) for each in leftover["keys"]] == [("other", "k")]
    assert all(each["complete"] for each in lines)

    assert main(["trace", *files, "--incident", leftover["incident"]]) == 0
    assert capsys.readouterr().out.count("[ ]") == 1
    assert main(["trace", *files, "--incident", "inc-unknown"]) == 2


def test_a_bad_line_makes_the_trace_incomplete(save, capsys):
    assert main(["trace", save(SHOP, more="{nope\n"), "--format", "json"]) == 2
    assert json.loads(capsys.readouterr().out)["complete"] is False


def test_the_report_draws_the_spread(save, tmp_path):
    assert main(["check", save(SHOP), "--html", str(report := tmp_path / "report.html")]) == 1
    assert "3 keys to repair and 4 branches to run again" in report.read_text("utf-8")


def test_the_report_says_that_damage_was_muted(save, tmp_path):
    config, report = tmp_path / "policy.toml", tmp_path / "report.html"
    config.write_text('[[mute]]\nnamespace = "*"\nrules = ["contaminated_read"]\nreason = "-"')
    assert main(["check", save(SHOP), "--config", str(config), "--html", str(report)]) == 0
    assert "<title>Damage muted" in report.read_text("utf-8")


def test_the_report_is_written_though_the_reader_of_the_output_leaves(save, tmp_path):
    events = history(";".join(f"r{n}/x write k{n} bad before=ok; r{n}/x abort" for n in range(200)))
    command = [*ROLLWATCH, "check", save(events), "--html", report := tmp_path / "report.html"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(PATIENCE) == 141
    assert report.read_text("utf-8").count("<article") == 200


def test_no_events_at_all_is_not_clean(save, tmp_path):
    assert main(["check", save([]), "--html", str(report := tmp_path / "report.html")]) == 3
    assert main(["trace", save([])]) == 3
    assert "<title>No verdict" in report.read_text("utf-8")


def plans_in(capsys, *files):
    main(["trace", *files, "--format", "json"])
    out, plans_in.said = capsys.readouterr()
    return sorted(json.dumps(json.loads(line)["plan"]) for line in out.splitlines())


def test_recordings_that_share_their_runs_names_are_kept_apart(save, capsys, tmp_path):
    def with_shared_names(name):
        runs = list(dict.fromkeys(event.run for event in case(name) if event.run))
        events = (replace(e, run=e.run and f"run-{runs.index(e.run)}") for e in case(name))
        return save(events, f"{name}.jsonl")

    files = list(map(with_shared_names, EXPECTED))
    alone = sorted(plan for file in files for plan in plans_in(capsys, file))
    assert plans_in(capsys, *files) == alone
    assert "taken as separate recordings" in plans_in.said
    main(["check", *files, "--html", str(report := tmp_path / "report.html")])
    assert report.read_text("utf-8").count('<section class="advice') == len(alone)


def test_one_file_for_each_namespace_is_still_one_recording(save, capsys):
    names = {event.namespace for event in SHOP}
    files = [save([e for e in SHOP if e.namespace == name], f"{name}.jsonl") for name in names]
    assert plans_in(capsys, *files) == plans_in(capsys, save(SHOP))
