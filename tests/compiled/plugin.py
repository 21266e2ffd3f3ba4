"""`pytest -p tests.compiled.plugin` runs any tests on the compiled engine."""

from importlib import import_module

from monitor import compiled

compiled.prefer()
for _name in compiled.MODULES:
    import_module(_name)
assert compiled.in_use() == len(compiled.MODULES), "`make test` builds what is out of date"
