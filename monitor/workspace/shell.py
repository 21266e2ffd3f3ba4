"""Splits a shell command into its steps, as far as its text tells."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from monitor.workspace.git import checkout_of

_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!"}
_WRAPPERS = {"sudo", "command", "env", "time", "timeout", "nice", "nohup", "exec", "setsid"}
_SHELLS = {"sh", "bash", "zsh"}
_SEPARATORS = "();|&\n"
_CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_REDIRECTION = re.compile(r"\d?(<+|>>?)(.*)", re.DOTALL)
_TO_A_STREAM = re.compile(r"\d?>&[\d-]|&(?=>)")
_ASSIGNMENT = re.compile(r"\w+=")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"(<<-? ?['\"]?(\w+)['\"]?[^\n]*\n).*?^\t*\2$", re.M | re.DOTALL)
_FOLDER_QUERY = re.compile(r"(?:\$\(|`) *(?:(pwd)|git rev-parse --show-toplevel) *[)`]")
_TOP = "${git-top}"  # stands for the top of the checkout, until the step's folder is known
_LONGEST = 100_000
_UNREAD = "…"  # stands for the rest of a command, which may do anything


class Step(NamedTuple):
    folder: str
    program: str  # "git reset" for git
    words: list[str]
    written: list[str]  # the files after ">"
    appended: list[str]
    is_detached: bool  # by "&"

    def options(self, with_values: str = "") -> tuple[dict[str, list[str]], list[str], list[str]]:
        """Its options with their values, the other words before "--", and those after it."""
        options: dict[str, list[str]] = {}
        names, valued, words = [], with_values.split(), iter(self.words)
        for word in words:
            if word == "--":
                break
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                takes_next = name in valued and not equals
                options.setdefault(name, []).append(next(words, "") if takes_next else value)
            elif word.startswith("-") and word != "-":
                for number, letter in enumerate(word[1:], 2):
                    values = options.setdefault(f"-{letter}", [])
                    if f"-{letter}" in valued:
                        values.append(word[number:] or next(words, ""))
                        break
            else:
                names.append(word)
        return options, names, list(words)


def inside(root: str, folder: str, name: str) -> str | None:
    """A name given in `folder`, as a path in `root`. A link at its end is not followed."""
    parent, last = os.path.split(os.path.normpath(os.path.join(folder, name)))
    whole = os.path.join(os.path.realpath(parent), last, "")
    top = os.path.join(root, "")
    return whole[len(top) : -1].replace(os.sep, "/") if whole.startswith(top) else None


def spelt_out(names: list[str]) -> list[str]:
    """The names with `~`, `$HOME`, `$PWD` and braces expanded."""
    spelt = (re.sub(r"^\$(PWD\b|\{PWD\})", ".", name) for name in names if name)
    spelt = (re.sub(r"^\$(HOME|\{HOME\})(?=/|$)", "~", name) for name in spelt)
    return [os.path.expanduser(each) for name in spelt for each in _expand(name)]


def patterns(names: list[str], root: str, folder: str) -> list[str]:
    """Those of the names that are in `root`, as patterns for paths there."""
    folder = os.path.realpath(folder)
    paths = (inside(root, folder, name) for name in spelt_out(names))
    return [path for path in paths if path is not None]


def steps_of(command: str, folder: str) -> Iterator[Step]:
    """Each simple command, with the folder that it runs in."""
    outer: list[str] = []
    text = command[:_LONGEST].replace("\0", "").encode(errors="replace").decode()
    for words, separator in _simple_commands(text + f"\n{_UNREAD}" * (len(command) > _LONGEST)):
        step = _step(words, folder, "&" in separator.replace("&&", ""))
        if step.program in ("cd", "pushd") and step.words:
            folder = os.path.join(folder, *spelt_out(step.words[-1:])[:1])
        elif step.program in _SHELLS and len(step.words) > 1 and step.words[0] in ("-c", "-lc"):
            yield from steps_of(step.words[1], folder)
            yield step._replace(program="true", words=[])
        elif step.program == "eval":
            yield from steps_of(" ".join(step.words), folder)
        elif step.program or step.written or step.is_detached:
            yield step
        for character in separator:
            if character == "(":
                outer.append(folder)
            elif character == ")" and outer:
                folder = outer.pop()


def _step(given: list[str], folder: str, is_detached: bool) -> Step:
    words: list[str] = []
    outputs: dict[str, list[str]] = {">": [], ">>": []}
    if any(_TOP in word for word in given) and (top := checkout_of(os.path.realpath(folder))):
        given = [word.replace(_TOP, top) for word in given]
    rest = iter(given)
    for word in rest:
        if redirection := _REDIRECTION.match(word):
            outputs.get(redirection[1], []).append(redirection[2] or next(rest, ""))
        else:
            words.append(word)
    while words and (words[0] in _KEYWORDS | _WRAPPERS or _ASSIGNMENT.match(words[0])):
        is_wrapper = words.pop(0) in _WRAPPERS
        while is_wrapper and words and re.match(r"-|\d", words[0]):
            del words[0]
    program = os.path.basename(words.pop(0)) if words else ""
    files = ([os.path.join(folder, e) for e in spelt_out(each)] for each in outputs.values())
    if program == "git":
        while words and words[0].startswith("-"):
            option = words.pop(0)
            value = words.pop(0) if words and option in ("-C", "-c") else ""
            folder = os.path.join(folder, *spelt_out([value])) if option == "-C" else folder
        program = f"git {words.pop(0)}" if words else program
    return Step(folder, program, words, next(files), next(files), is_detached)


def _simple_commands(command: str) -> Iterator[tuple[list[str], str]]:
    command = _COMMENT_LINE.sub("", _HERE_DOCUMENT.sub(r"\1", command)).replace("\\\n", "")
    command = _FOLDER_QUERY.sub(lambda query: "${PWD}" if query[1] else _TOP, command)
    tokens = shlex.shlex(_TO_A_STREAM.sub(" ", command), posix=True, punctuation_chars=_SEPARATORS)
    tokens.whitespace, tokens.whitespace_split, tokens.commenters = " \t\r", True, ""
    words: list[str] = []
    try:
        for token in tokens:
            if token.strip(_SEPARATORS):
                words.append(token)
            elif token:
                yield words, token
                words = []
    except ValueError:  # There is a lone quote, as in a comment.
        yield words, ";"
        words = [_UNREAD]
    yield words, ""


def _expand(name: str) -> list[str]:
    if (choices := _CHOICES.search(name)) is None:
        return [name]
    return [
        name[: choices.start()] + each + name[choices.end() :] for each in choices[1].split(",")
    ]
