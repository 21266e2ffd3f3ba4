"""An effect that a released worker was still watching is judged by this one."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from monitor.engine.partition import formats
from tests.engine.driving import Driver
from tests.engine.histories import brief, history

RELEASE, ITS_FORMAT = "0e2d02c", 2
SAVE = """
import pickle, sys
from tests.engine.driving import Driver
from tests.engine.histories import history

driver = Driver()
driver.judge(history("A write pay x irreversible; B write refunded x irreversible"))
driver.save()
pickle.dump((driver.now, driver.rows), sys.stdout.buffer)
"""


def test_a_loser_whose_effect_was_stored_by_the_last_release(tmp_path):
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "-xC", tmp_path], input=archive, check=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    driver = Driver()
    saved = subprocess.check_output([sys.executable, "-P", "-c", SAVE], env=env)
    driver.now, rows = pickle.loads(saved)
    rows = {table: rows.get(table, {}) for table in formats.TABLES}
    for number in range(ITS_FORMAT, formats.STATE_FORMAT):
        rows = formats.MIGRATIONS[number](rows)
    driver.rows = {table: dict(each) for table, each in rows.items()}
    driver.partition = driver.load()
    driver.judge(history("A abort; B undo refunded; B abort", first_seq=3))
    driver.wait(60)
    assert brief(driver.alerts) == ["irreversible_effect A"]
