"""Seeded git work by chats, subagents and a person. The files and git say what is lost.

Every edit puts a word of its own on a line that nobody else touches, so nothing conflicts.
"""

import random
import re
from itertools import count

import pytest

from monitor import Watch
from tests.workspace.support import Checkout

FILES = ("app.py", "lib.py", "notes.md")
WORD = re.compile(r"by-(\w+)-\d+")
ERASERS = (
    "git stash",
    "git stash -u",
    "git reset --hard",
    "git checkout .",
    "git checkout app.py",
    "git clean -fd",
    "git reset --hard @{upstream}",
    "git stash && sed -i '$s/$/ and more/' app.py lib.py",
    "git checkout . && sed -i '$s/$/ and more/' app.py && git commit -am more",
    "git switch -c try && git add -A && git commit -m try && git switch - && git branch -D try",
)


class Person:
    name = "person"

    def __init__(self, checkout):
        self.sh, self.change = checkout.sh, checkout.change
        self.write = lambda name, text: (checkout / name).write_text(text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class Program:
    """A chat that reports through the SDK."""

    def __init__(self, checkout, name):
        watch = Watch(stream=False)
        self.checkout, self.name = checkout, name
        self.run, self.workspace = watch.run(name), watch.directory("repo", checkout.root)

    def __enter__(self):
        self.turn = self.run.branch()
        return self

    def __exit__(self, *_):
        self.turn.commit()

    def sh(self, command):
        with self.workspace.tool_call(self.turn, command=command):
            self.checkout.sh(command)

    def write(self, name, text):
        with self.workspace.tool_call(self.turn, edits=name):
            (self.checkout / name).write_text(text)

    def change(self, name, old, new):
        self.write(name, self.checkout.text(name).replace(old, new, 1))


def name_of(who):
    return getattr(who, "fields", {}).get("agent_id", who.name)


def is_own(who, writer):
    """Chat A's subagents have finished whenever it acts."""
    return writer == name_of(who) or (name_of(who) == "A" and writer in ("s1", "s2"))


class Team:
    def __init__(self, repo, seed):
        self.repo, self.chance, self.numbers = repo, random.Random(seed), count()
        for name in FILES:
            (repo / name).write_text("".join(f"slot {n}.\n{name} {n}\n{n}\n" for n in range(60)))
        repo.sh("git commit -am slots; git clone --bare . ../origin; git clone ../origin ../other")
        repo.sh("git remote add origin ../origin; git fetch; git branch -u origin/main")
        self.colleague = Checkout(repo.root.parent / "other")
        self.colleague.sh("git config user.email colleague@example.com")
        self.slots = [(name, f"slot {n}.") for name in FILES for n in range(60)]
        self.chance.shuffle(self.slots)
        self.chats = [repo.chat("A"), Program(repo, "B") if seed % 2 else repo.chat("B", "copilot")]
        self.chats += [self.chats[0].subagent(name) for name in ("s1", "s2")]
        self.chats[0].sh("true")
        self.log, self.needless, self.removed = [], [], set()
        self.wordless = {}  # who renamed, removed or formatted each file
        (repo.root.parent / "format").write_text(r"sed -i 's/,\(\S\)/, \1/' *.py notes.md")

    def work(self, turns):
        chores = [self.edit] * 5 + [self.add, self.commit, self.commit_one, self.stash_and_pop]
        chores += [self.side_branch, self.pull, self.push, self.revert, self.amend, self.rename]
        chores += [self.take_back_own, self.look_at_old_commit, self.remove, self.uncommit]
        chores += [self.debug, self.debug, self.format, self.format]
        for _ in range(turns):
            with self.chance.choice([*self.chats, Person(self.repo)]) as who:
                for chore in self.chance.choices(chores, k=self.chance.randint(1, 3)):
                    self.log.append(f"{name_of(who)}: {chore.__name__}")
                    chore(who)

    def run(self, who, *commands):
        """In one call or in several."""
        for command in [" && ".join(commands)] if self.chance.random() < 0.4 else commands:
            self.log.append(f"    {command}")
            asked, before = len(getattr(who, "questions", ())), self.in_files()
            changed = self.changed()
            who.sh(command)
            if len(getattr(who, "questions", ())) > asked and not self.has_cost_others(
                who, before, changed
            ):
                self.needless.append(f"{command}: {who.questions[-1]}")

    def changed(self):
        return set(self.repo.sh("git status --short --no-renames").splitlines())

    def has_cost_others(self, who, words, changed):
        writers = {WORD.match(e)[1] for e in words - self.in_files() - self.in_commits()}
        for line in changed - self.changed():
            writers |= self.wordless.get(line[3:], set())
        return any(not is_own(who, writer) for writer in writers)

    def word(self, who):
        return f"by-{name_of(who)}-{next(self.numbers)}"

    def edit(self, who):
        (name, slot), word = self.slots.pop(), f"{self.word(who)}(1,2)"
        self.log.append(f"    {word} in {name}")
        if self.chance.random() < 0.5:
            who.change(name, slot, word)
        else:
            who.sh(f"sed -i 's/^{re.escape(slot)}/{word}/' {name}")

    def debug(self, who):
        """A line comes and goes, around an edit that stays."""
        (name, slot), word = self.slots.pop(), self.word(who)
        who.change(name, slot, f"{word}\n{slot}")
        self.edit(who)
        who.change(name, f"{word}\n", "")
        self.removed.add(word)

    def format(self, who):
        before = {name: self.repo.text(name) for name in FILES}
        self.run(who, "sh ../format")
        self.note(who, *(name for name in FILES if self.repo.text(name) != before[name]))

    def note(self, who, *names):
        for name in names:
            self.wordless.setdefault(name, set()).add(name_of(who))

    def add(self, who):
        who.write(f"new-{next(self.numbers)}", f"{self.word(who)}\n")

    def added_file(self):
        names = sorted(path.name for path in self.repo.root.glob("new-*"))
        return self.chance.choice(names) if names else None

    def rename(self, who):
        if name := self.added_file():
            self.note(who, name, target := f"new-{next(self.numbers)}")
            self.wordless[target] |= self.wordless[name]
            self.run(who, f"mv {name} {target}")

    def remove(self, who):
        if name := self.added_file():
            self.run(who, f"rm {name}")
            self.note(who, name)

    def commit(self, who):
        self.run(who, "git add -A", "git commit --allow-empty -m work")

    def commit_one(self, who):
        self.run(who, f"git commit --allow-empty -m part {self.chance.choice(FILES)}")

    def amend(self, who):
        self.commit(who)
        self.edit(who)
        self.run(who, "git commit -a --amend --no-edit")

    def uncommit(self, who):
        self.commit(who)
        self.run(who, "git reset HEAD~1")

    def stash_and_pop(self, who):
        self.edit(who)
        if self.chance.random() < 0.5:
            return self.run(who, "git stash -u", "git status", "git stash pop")
        self.run(who, "git stash -u")
        self.edit(who)
        self.run(who, "git commit -am between", "git stash pop")

    def side_branch(self, who):
        branch = f"side-{next(self.numbers)}"
        self.run(who, f"git switch -c {branch}")
        self.edit(who)
        self.run(who, "git add -A", "git commit -m side", "git switch main")
        self.edit(who)
        self.commit(who)
        merge, delete = f"git merge {branch}", f"git branch -D {branch}"
        endings = [
            [merge, delete],
            [f"git rebase main {branch}", "git switch main", merge, delete],
            [f"git merge --squash {branch}", "git commit -m squashed", delete],
            [f"git cherry-pick {branch}"],
        ]
        self.run(who, *self.chance.choice(endings))

    def pull(self, who):
        name, slot = self.slots.pop()
        self.colleague.sh("git pull")
        self.colleague.change(name, slot, f"upstream {slot}")
        self.colleague.sh("git commit -am upstream; git push")
        if self.chance.random() < 0.5:
            return self.run(who, "git add -A", "git pull --rebase --autostash")
        self.commit(who)
        self.run(who, f"git pull {self.chance.choice(['--rebase', '--no-rebase'])}")

    def push(self, who):
        self.run(who, "git push")

    def revert(self, who):
        self.edit(who)
        self.run(who, "git add -A", "git commit -m doubtful", "git revert HEAD")

    def take_back_own(self, who):
        self.commit(who)
        self.edit(who)
        self.add(who)
        self.run(who, self.chance.choice(["git reset --hard", "git checkout ."]), "git clean -fd")

    def look_at_old_commit(self, who):
        self.commit(who)
        self.run(who, "git switch --detach HEAD~1", "git switch main")

    def in_files(self):
        text = "".join(path.read_text() for path in self.repo.root.iterdir() if path.is_file())
        return {found[0] for found in WORD.finditer(text)}

    def in_commits(self):
        text = self.repo.sh("git log -p --branches --remotes --tags")
        return {found[0] for found in WORD.finditer(text)}


def seeds(quick, long):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.chaos) for n in range(quick, long))]


@pytest.mark.parametrize("asks", ["true", "false"])
@pytest.mark.parametrize("seed", seeds(2, 12))
def test_ordinary_work_raises_no_damage_and_no_needless_question(repo, seed, asks, monkeypatch):
    monkeypatch.setenv("ROLLWATCH_WORKSPACE_ASK", asks)
    (team := Team(repo, seed)).work(turns=16)
    assert team.needless == [], "\n".join(team.log)
    damage = [a for a in repo.alerts("--all") if a["event_class"] == "byzantine_rollback"]
    assert [alert["summary"] for alert in damage] == [], "\n".join(team.log)


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_an_undo_amid_ordinary_work_is_damage_just_if_it_loses_others_words(repo, seed):
    (team := Team(repo, seed)).work(turns=4)
    for who in team.chance.choices([*team.chats, Person(repo)], k=3):
        with who:
            team.chance.choice([team.edit, team.debug, team.add])(who)
    before, earlier = team.in_files(), {alert["id"] for alert in repo.alerts("--all")}
    with team.chance.choice(team.chats) as eraser:
        team.run(eraser, *(command := team.chance.choice(ERASERS)).split(" && "))
        gone = before - team.in_files() - team.in_commits()
    lost = {word for word in gone if not is_own(eraser, WORD.match(word)[1])}
    alerts = [alert for alert in repo.alerts() if alert["id"] not in earlier]
    story = "\n".join([*team.log, f"{name_of(eraser)} lost {lost}"])
    run = "/".join(dict.fromkeys([eraser.name, name_of(eraser)]))
    blamed = {(alert["rule"], alert["culprit_run"]) for alert in alerts}
    if "branch -D" in command:  # which may have been merged in a way that does not show
        blamed = {("orphaned_effect", run) for _ in blamed}
    if lost or not any(not is_own(eraser, e) for each in team.wordless.values() for e in each):
        assert blamed == ({("orphaned_effect", run)} if lost else set()), story
    if alerts:
        repo.sh("git stash clear")
        standing = team.in_files()
        assert repo.run("recover", alerts[0]["id"])[0] == 0, story
        assert lost <= team.in_files() >= standing, story
        assert not team.in_files() & (team.removed | (gone - lost)), story
