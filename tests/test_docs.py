"""The manual is current, its links lead somewhere, and its examples do what it says."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

from docs import generate
from monitor.cli.main import main, parse
from monitor.relay.config import read_destinations
from monitor.settings import VARIABLES, load_settings
from tests.support.servers import RedisServer
from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *generate.PAGES]

RUN_EXAMPLES = """
import json, re, sys
names = {"__name__": "example"}
for code in json.load(sys.stdin):
    *before, last = code.splitlines()
    expected = re.search(r"# raises (\\w+)$", last)
    try:
        exec(compile(code, "example", "exec"), names)
    except Exception as error:
        frame = error.__traceback__.tb_next
        if not (expected and frame.tb_lineno > len(before) and expected[1] == type(error).__name__):
            raise
    else:
        assert not expected, f"nothing was raised by: {last}"
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def each_block(language):
    found = [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in MANUAL
        for number, text in enumerate(blocks(page, language))
    ]
    return pytest.mark.parametrize("text", found)


def python(folder, *words, tree=ROOT, **options):
    return subprocess.run(
        [sys.executable, *words],
        env=os.environ | {"PYTHONPATH": str(tree), "XDG_STATE_HOME": str(folder / "state")},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * PATIENCE,
        **options,
    )


def leads_somewhere(path, anchor):
    if not (path.exists() and anchor):
        return path.exists()
    prose = re.sub(r"(?ms)^```.*?^```", "", path.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return anchor in {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@each_page(generate.PAGES)
def test_the_generated_parts_are_current(page):
    text = page.read_text("utf-8")
    assert text == generate.up_to_date(text), "run `python -m docs.generate`"


def test_every_generated_part_is_on_a_page():
    manual = "".join(page.read_text("utf-8") for page in generate.PAGES)
    assert sorted(re.findall("<!-- generated: (.*) -->", manual)) == sorted(generate.PARTS)


@each_page([*MANUAL, ROOT / "CHANGELOG.md"])
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    targets = [(page.parent / (path or page.name), anchor) for path, anchor in links]
    assert [each for each in targets if not leads_somewhere(*each)] == []


def test_the_pages_that_other_files_name():
    files = [*ROOT.glob("*.py"), ROOT / "docker-compose.yml", ROOT / "packaging/sdk/README.md"]
    for folder in ("monitor", "deploy", "examples", "benchmarks"):
        for suffix in ("py", "yml", "yaml", "toml", "mjs", "sql"):
            files += (ROOT / folder).rglob(f"*.{suffix}")
    broken = [
        (file, path, anchor)
        for file in files
        for path, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text("utf-8"))
        if not leads_somewhere(ROOT / path, anchor)
    ]
    assert broken == []


@each_page(MANUAL)
def test_command_lines_and_variables(page):
    text = page.read_text("utf-8")
    shell = "".join(blocks(page, "(?:sh|console)"))
    lines = re.findall(r"(?m)^(?:\$ |docker compose exec \w+ )?rollwatch ([^<\n]*)", shell)
    # In a sentence, a command is often named without the arguments that it needs.
    lines += re.findall(r"`rollwatch ([^`]* --?\w[^`]*)`", text)
    for line in lines:
        parse(shlex.split(line, comments=True))
    for command in re.findall(r"`rollwatch ([a-z]+)", text):
        assert command in generate.COMMANDS
    assert set(re.findall(r"\bROLLWATCH_(?!KAFKA_OPTION)[A-Z_]+", text)) <= VARIABLES


@each_block("toml")
def test_settings_policies_and_destinations(text, tmp_path):
    for name in re.findall(r'[._]file"? = "(.*)"', text):
        (tmp_path / name).write_text("a secret")
    (config := tmp_path / "rollwatch.toml").write_text(text)
    settings = load_settings(environ={"ROLLWATCH_CONFIG": str(config)})
    if written := tomllib.loads(text).get("destinations"):
        secrets = defaultdict(lambda: "0" * 32, SLACK_URL="https://slack.example.com/hook")
        environ = {name: secrets[name] for name in re.findall(r'_env = "(.*)"', text)}
        assert [each.name for each in read_destinations(settings, environ=environ)] == [*written]


@each_page([page for page in MANUAL if '{"namespace"' in page.read_text("utf-8")])
def test_events(page, tmp_path, capsys):
    lines = re.findall(r'(?m)^\{"namespace".*\n', page.read_text("utf-8"))
    (events := tmp_path / "events.jsonl").write_text("".join(lines))
    assert main(["check", str(events)]) != 2
    assert "ignored" not in capsys.readouterr().err.lower()


@each_page([page for page in generate.PAGES if blocks(page, "python")])
def test_python_examples(page, tmp_path, request):
    examples = json.dumps(blocks(page, "python"))
    if (sample_url := "redis://localhost:6379") in examples:
        examples = examples.replace(sample_url, request.getfixturevalue("own_redis"))
    done = python(tmp_path, "-c", RUN_EXAMPLES, input=examples)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def own_redis():
    with RedisServer() as server:
        yield server.url


@pytest.mark.parametrize("session", blocks(ROOT / "docs/python-agents.md", "console"), ids="123")
def test_the_guide_catches_a_double_charge(session, tmp_path):
    (tmp_path / "rollwatch.toml").write_text(blocks(ROOT / "docs/python-agents.md", "toml")[0])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command, *shown = session.splitlines()
    words = [sys.executable if each == "python" else each for each in command.split()[2:]]
    printed = python(tmp_path, "-m", "monitor", *words).stdout
    printed = re.sub(r"127.0.0.1:\d+", "127.0.0.1:40885", printed)
    assert [line for line in shown if line not in printed.splitlines()] == [], printed
    assert ("ROLLBACK" in printed) == ("ROLLBACK" in session)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of the package with the rule and the framework of CONTRIBUTING.md in it."""
    tree = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "monitor", tree / "monitor")
    (tree / "schemas").symlink_to(ROOT / "schemas")
    for code in blocks(ROOT / "CONTRIBUTING.md", "python"):
        if path := re.match(r"# (monitor/\S+)", code):
            (tree / path[1]).write_text(code)
    return tree


def test_a_rule_takes_one_file(extended, tmp_path):
    [case] = blocks(ROOT / "CONTRIBUTING.md", "json")
    check = ("-m", "monitor", "check", "-", "--format", "json")
    printed = python(tmp_path, *check, tree=extended, input=case).stdout
    alerts = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    found = {"{rule} {culprit} {victim} {action}".format(**alert) for alert in alerts}
    assert found == set(json.loads(case.splitlines()[0])["labels"]["alerts"].split("; ")), printed


def test_a_framework_takes_one_file(extended, tmp_path):
    (metadata := tmp_path / "jobs-1.0.dist-info/METADATA").parent.mkdir()
    metadata.write_text("Name: jobs\nVersion: 1.0\n")
    (tmp_path / "jobs.py").write_text(
        "import monitor\n"
        "class Job:\n"
        "    id = 7\n"
        "    def run(self, number):\n"
        "        with monitor.instrument().effect('charge/7', 40): pass\n"
    )
    application = "import jobs; jobs.Job().run(1); jobs.Job().run(2)"
    command = ("-m", "monitor", "run", "--", sys.executable, "-c", application)
    assert "repeated_effect" in python(tmp_path, *command, tree=extended).stdout
