"""Made format-1.tar.gz, on the code of commit 0e2d02c. It is never run again.

git archive 0e2d02c | tar -x -C OLD; cd OLD; PYTHONPATH=. python THIS_FILE OUTPUT
"""

import json
import os
import shutil
import socket
import sys
import tarfile
from pathlib import Path

from monitor.workspace.journal import folder_for
from tests.workspace.support import LINES, Checkout

socket.gethostname = lambda: "laptop"
home = Path("/tmp/rollwatch-golden")
(root := home / "project").mkdir(parents=True)
os.environ |= {"HOME": str(home), "XDG_STATE_HOME": str(home / "state")}
(home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
for name in ("app.py", "lib.py", "notes.md"):
    (root / name).write_text(f"# {name}\n{LINES}")
repo = Checkout(root)
repo.sh("git init -b main --template=; git add -A; git commit -m first")
with repo.chat("A") as first:
    first.change("app.py", "line 3\n", "A's lost work\n")
    first.change("lib.py", "line 3\n", "A's standing work\n")
    first.change("notes.md", "line 3\n", "A's dismissed work\n")
    first.write(".env.local", "TOKEN=hunter\n")
repo.change("lib.py", "line 20\n", "typed\n")
with repo.chat("C") as third:
    third.sh("git checkout notes.md")
repo.run("dismiss", repo.alerts()[0]["id"])
second = repo.chat("B", "gemini")
second.sh("git checkout app.py")
second.change("lib.py", "line 10\n", "B's standing work\n")
second.begin(command="sleep 600")
(home / "alerts.json").write_text(json.dumps(repo.alerts("--all")))
with tarfile.open(sys.argv[1], "w:gz") as archive:
    archive.add(root, "project")
    archive.add(folder_for(str(root)), "journal")
    archive.add(home / "alerts.json", "alerts.json")
shutil.rmtree(home)
