"""Short histories. A step is a turn of chat A or B, with " | " between calls, or a person's."""

import pytest

pytestmark = pytest.mark.usefixtures("any_git")

EDIT = "A: sed -i 's/line 3$/A/' app.py"
NEW = "A: seq 100 120 > new"
COMMITTED = f"{EDIT}; git commit -am A"
ON_A_BRANCH = f"{EDIT}; git switch -c work; git commit -am A"
RESOLVE = "sed -i '/^[<=>]/d; /^other/d; s/^A$/both/' app.py; git add -A"

CLEAN = {
    "a move and an edit": [NEW, "B: mv new moved; echo more >> moved"],
    "a move out of sight": [NEW, "B: mkdir build; mv new build/"],
    "a move and back": [NEW, "B: mv new moved", "A: mv moved new"],
    "a script's move of twins": ["A: mkdir d; touch d/a d/b", "B: eval 'mv d e'"],
    "a file that is ignored later": [NEW, "B: echo new >> .gitignore", "B: true"],
    "a rebase with a conflict": [COMMITTED, f"B: git rebase other | {RESOLVE} | git rebase --cont"],
    "the same in one call": [COMMITTED, f"B: git rebase other; {RESOLVE}; git rebase --continue"],
    "a rebase given up": [COMMITTED, "B: git rebase other", "B: git rebase --abort"],
    "another's merge given up": [COMMITTED, "A: git merge other", "B: git merge --abort"],
    "a squash": [COMMITTED, "B: git reset --soft @~; git commit -m B", "B: git switch other"],
    "a branch deleted once merged": [
        ON_A_BRANCH,
        "B: git switch main | git merge --squash work; git commit -m squashed",
        "B: sed -i 's/^A$/better/' app.py; git commit -am better | git branch -D work",
    ],
    "a branch renamed": [ON_A_BRANCH, "B: git switch main | git branch -m work kept"],
    "a branch that a person deletes": [ON_A_BRANCH, "B: git switch main", "P: git branch -D work"],
    "a reset to what is staged": [f"{EDIT}; git add -A", "B: echo B >> app.py | git checkout ."],
    "a stash, a pop and a rewrite": [EDIT, "B: git stash; git stash pop; sed -i s/A/B/ app.py"],
    "a switch and a rewrite": [EDIT, "B: git checkout -b b; git checkout main; sed -i s/A/B/ *.py"],
    "a sparse checkout": [
        "A: mkdir d; echo A > d/f; git add d; git commit -m A",
        "B: git sparse-checkout set e",
    ],
    "a new repository": [EDIT, "B: rm -rf .git | git init | git add -A; git commit -m again"],
}
ERASING = {
    "a stash under an edit": [EDIT, "B: git stash; echo B >> app.py; git commit -am B"],
    "a script's stash under an edit": [EDIT, "B: eval 'git stash'; echo B >> app.py"],
    "a reset under an edit": [EDIT, "B: git reset --hard; echo B >> app.py"],
    "a checkout under an edit": [EDIT, "B: git checkout -- app.py; echo B >> app.py"],
    "a checkout of one hunk": [EDIT, r"B: echo B >> app.py | git checkout -p < <(echo y; echo n)"],
    "a file from another branch": [EDIT, "B: git checkout longer -- app.py"],
    "a reversed patch": [EDIT, "B: git diff > ../patch; git apply -R ../patch"],
    "a reset beside an unknown rm": [EDIT, "B: rm -f $none; git reset --hard"],
    "a branch visited, and reset": [
        ON_A_BRANCH,
        "B: git switch main | git switch work | git reset --hard main",
    ],
}
UNVERIFIED = {
    "rm with a variable": [NEW, 'B: for each in n*w; do rm "$each"; done'],
    "rm with a full path": [NEW, 'B: git status; rm "$PWD/new"'],
    "rm after a comment": [NEW, "B: # let's tidy\nrm new"],
    "rm after a here-document": [NEW, "B: cat <<'END'\nit's\nEND\nrm new"],
    "rm after a subshell": [NEW, "B: (cd .git; ls); rm new"],
    "rm in another shell": [NEW, "B: bash -c 'git -C . add new; git -C . rm -f new'"],
    "a backup moved back": ["P: cp app.py ../backup", EDIT, "B: mv ../backup app.py"],
    "a branch deleted at once": [ON_A_BRANCH, "B: git switch main; git branch -D work"],
    "a branch deleted later": [ON_A_BRANCH, "B: git switch main", "B: git branch -D work"],
    "a branch made for it, and deleted": [
        EDIT,
        "B: git switch -c try; git commit -am try; git switch main | git branch -D try",
    ],
    "a script's checkout": ["P: echo 'git checkout .' > ../tidy", EDIT, "B: sh ../tidy"],
    "a detached commit left behind": ["P: git switch --detach", COMMITTED, "B: git switch main"],
    "a commit that a rebase leaves out": [
        COMMITTED,
        "B: echo B >> app.py; git commit -am B | git rebase --onto @~2 @~1",
    ],
}


@pytest.fixture
def play(repo, first, second):
    def play(steps):
        repo.sh("git switch -c other; sed -i 's/line 3$/other/' app.py; git commit -am other")
        repo.sh("git switch -c longer main; echo x >> app.py; git commit -am x; git switch main")
        for who, calls in (step.split(": ", 1) for step in steps):
            if who == "P":
                repo.sh(calls)
                continue
            with {"A": first, "B": second}[who] as chat:
                for command in calls.split(" | "):
                    chat.sh(command, check="rebase" not in command and "merge o" not in command)

    return play


@pytest.mark.parametrize("name", CLEAN)
def test_clean(repo, play, name):
    play(CLEAN[name])
    assert repo.verdicts("--all") == []


@pytest.mark.parametrize("name", ERASING)
def test_erasing(repo, play, name):
    play(ERASING[name])
    assert "A" not in repo.text("app.py")
    assert repo.verdicts("--all") == [("orphaned_effect", "B", "A", ["app.py"])]
    later = set(repo.text("app.py").splitlines()) - {"line 3"}
    assert repo.recover()[0] == 0
    assert (set(repo.text("app.py").splitlines()), repo.verdicts()) == ({*later, "A"}, [])


@pytest.mark.parametrize("name", UNVERIFIED)
def test_unverified(repo, play, name):
    play(UNVERIFIED[name])
    [alert] = repo.alerts("--all")
    assert alert["event_class"] == "unverified_rollback"
    assert (repo.recover("--here")[0], repo.verdicts()) == (0, [])
    assert {"A", "100"} & set(repo.text(alert["keys"][0]).splitlines())
