PYTHON ?= python3
BIN := .venv/bin
WITH_SERVICES := deploy/local/with-services
# The tests mostly wait for servers, so three files at a time fit on two cores.
SIDE_BY_SIDE := -n 3 --dist loadfile

.PHONY: demo test chaos compat lint bench

demo: .venv/.installed  ## run a small fleet with rollback bugs; needs no services
	$(BIN)/rollwatch demo

test: .venv/.dev system-packages  ## the tests, on a real Kafka and a real Redis
	$(WITH_SERVICES) $(BIN)/pytest $(SIDE_BY_SIDE) $(ARGS)

chaos: .venv/.dev system-packages  ## the long fault runs, which `test` leaves out
	$(WITH_SERVICES) $(BIN)/pytest $(SIDE_BY_SIDE) -m chaos $(ARGS)

compat: .venv/.dev system-packages  ## the light SDK beside other agent libraries; downloads a lot
	$(WITH_SERVICES) $(BIN)/pytest -m compat tests/packaging $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev system-packages  ## speed against the peers, as ratios from one run
	KAFKA_JVM_OPTIONS=-Xmx1g $(WITH_SERVICES) $(BIN)/python -m benchmarks $(ARGS)

.PHONY: system-packages
system-packages:
	@tests/install-system-packages

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python system-packages
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
