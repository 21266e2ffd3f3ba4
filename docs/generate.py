"""Writes the generated parts of the manual from the source: `python -m docs.generate`.

Such a part stands between `<!-- generated: NAME -->` and `<!-- end -->`, and `PARTS` has the
function that writes it.
"""

import argparse
import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from prometheus_client import CollectorRegistry

from monitor.cli.main import COMMANDS
from monitor.config import values
from monitor.engine.verdicts.catalog import CLASS_TITLES, RULES
from monitor.relay.metrics import REGISTRY as RELAY_METRICS
from monitor.sdk.integrations import all_integrations
from monitor.settings import OPTIONS, Option
from monitor.worker.health.metrics import Metrics

PAGES = sorted(Path(__file__).parent.glob("*.md"))
_PART = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:].removesuffix(".") + "."


def rules() -> Iterator[str]:
    for event_class, title in CLASS_TITLES.items():
        yield f"## {title}s"
        for name, rule in sorted(RULES.items()):
            if rule.event_class == event_class:
                refusal = f" Guard: `{rule.refusal}`." if rule.refusal else ""
                yield f"### {name}"
                yield f"{rule.meaning} Action: `{rule.action}`.{refusal}"
                yield f"- **Remedy:** {rule.remedy}\n- **Blind to:** {rule.blind_spot}"


def _default(option: Option) -> str:
    shown = values.show(option.default, option.metavar)
    return shown.lower() if isinstance(option.default, bool) else shown


def settings() -> Iterator[str]:
    rows = [
        (
            f"`{name}`",
            "" if option.default in (None, ()) else f"`{_default(option)}`",
            _sentence(option.help) + " Secret." * option.secret,
        )
        for name, option in OPTIONS.items()
    ]
    yield _table(("setting", "default", "meaning"), rows)


def commands() -> Iterator[str]:
    for name, purpose in COMMANDS.items():
        parser = argparse.ArgumentParser(prog=name, description=purpose)
        import_module(f"monitor.cli.{name}").add_arguments(parser)
        yield from _command(parser, "##", set())


def _command(parser: argparse.ArgumentParser, level: str, shown: set[str]) -> Iterator[str]:
    """An argument that several subcommands share is explained under the first of them."""
    lines, children = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            children += action.choices.values()
        elif action.dest != "help" and not action.dest.startswith("setting_"):
            choices = "|".join(action.choices or ())
            value = "" if action.nargs == 0 else choices or action.metavar or action.dest.upper()
            value = " ".join(value) if isinstance(value, tuple) else value
            form = " ".join([*action.option_strings[-1:], value]).strip()
            purpose = f": {action.help % vars(action)}" if action.help else ""
            lines.append((f"`{form}`", f"- `{form}`{purpose}"))
    shared = [form for form, line in lines if line in shown]
    also = f"It also takes {', '.join(shared)}." if shared else None
    purpose = parser.description and _sentence(parser.description)
    yield f"{level} {parser.prog}"
    yield " ".join(filter(None, (purpose, parser.epilog, also)))
    yield "\n".join(line for _, line in lines if line not in shown)
    shown.update(line for _, line in lines)
    for child in children:
        yield from _command(child, "###", shown)


def _metrics(registry: CollectorRegistry) -> Iterator[str]:
    rows = []
    for collector in registry._collector_to_names:
        for family in collector.describe() if hasattr(collector, "describe") else ():
            name = family.name + "_total" * (family.type == "counter")
            labels = ", ".join(collector._labelnames)
            rows.append((f"`{name}`", family.type, labels, family.documentation))
    yield _table(("metric", "type", "labels", "meaning"), rows)


def integrations() -> Iterator[str]:
    rows = [
        (each.name, "`>={},<{}`".format(*each.versions) if each.versions else "any", each.tells)
        for each in all_integrations()
    ]
    yield _table(("library", "versions", "what it tells"), rows)


PARTS = {
    "rules": rules,
    "settings": settings,
    "commands": commands,
    "worker metrics": lambda: _metrics(Metrics().registry),
    "relay metrics": lambda: _metrics(RELAY_METRICS),
    "integrations": integrations,
}


def up_to_date(text: str) -> str:
    def part(match: re.Match[str]) -> str:
        return "\n\n".join([match[1].strip(), *filter(None, PARTS[match[2]]()), match[3]])

    return _PART.sub(part, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(up_to_date(page.read_text("utf-8")), "utf-8")
