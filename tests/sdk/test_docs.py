import re
from pathlib import Path

import pytest

from monitor import RollbackContaminationError


def test_the_first_example_does_what_it_says():
    page = (Path(__file__).parents[2] / "docs/sdk.md").read_text()
    names = {}
    with pytest.raises(RollbackContaminationError):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert (names["quote"], names["prices"]["price"]) == (3, 100)
