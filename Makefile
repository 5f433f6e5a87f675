PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
# The pins are complete, so pip resolves nothing and every machine gets the same versions.
INSTALL := install --quiet --disable-pip-version-check --no-deps
# `make pins UPGRADE=` keeps the versions that are pinned, and only adds and removes packages.
UPGRADE ?= --upgrade
COMPILE := $(BIN)/uv pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 $(UPGRADE)
FOR_TESTS := .venv/installed-dev .venv/emulators/installed .venv/transformers/installed

# What `make cluster-test` fetches and tests.
ENGINES ?= flink kafka spark prism
BEAM_GO := github.com/apache/beam/sdks/v2
BEAM_VERSION := v$(shell sed -n 's/^apache-beam==//p' requirements.txt)

.PHONY: install demo test cluster-test lowest-test quick lint docs reference bench pins

install: .venv/installed

demo: .venv/installed
	$(BIN)/python examples/reviews/make_data.py
	$(BIN)/shardmill build examples/reviews/recipe.yaml --overwrite
	$(BIN)/python examples/reviews/train.py

test: $(FOR_TESTS)
	$(BIN)/pytest --numprocesses auto --dist loadfile $(ARGS)

cluster-test: $(FOR_TESTS) .venv/cluster/container $(ENGINES:%=.venv/cluster/%)
	$(BIN)/pytest $(ENGINES:%=tests/cluster/test_%.py) $(ARGS)

# The oldest versions that setup.py allows go in front of the pinned ones.
lowest-test: $(FOR_TESTS)
	rm -rf .venv/lowest && mkdir .venv/lowest
	$(PIP) freeze | tr 'A-Z_' 'a-z-' > .venv/lowest/pinned.txt
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --resolution lowest-direct setup.py \
	    $(addprefix --extra ,avro delta excel iceberg kafka s3 sql) \
	    | grep -vxFf .venv/lowest/pinned.txt > .venv/lowest/lowest.txt
	$(PIP) $(INSTALL) --target .venv/lowest -r .venv/lowest/lowest.txt
	PYTHONPATH=$(CURDIR)/.venv/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(BIN)/pytest -p xdist --numprocesses auto --dist loadfile $(or $(ARGS),-m quick)

quick: $(FOR_TESTS)
	$(BIN)/pytest --numprocesses auto --dist loadfile -m quick $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site goes to out/site. A broken link, or a page that the navigation lacks, fails it.
docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

reference: .venv/installed-dev
	$(BIN)/shardmill schema > docs/recipe.schema.json
	$(BIN)/python -m docs.tools.reference

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.building $(ARGS)

pins: .venv/installed-dev
	$(COMPILE) setup.py -o requirements.txt
	$(COMPILE) setup.py --extra dev -c requirements.txt -o requirements-dev.txt
	$(COMPILE) requirements-emulators.in -o requirements-emulators.txt
	$(COMPILE) --no-deps requirements-transformers.in -o requirements-transformers.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt setup.py | $(BIN)/python
	$(PIP) $(INSTALL) -r requirements.txt
	$(PIP) $(INSTALL) --no-build-isolation -e .
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(PIP) $(INSTALL) -r $<
	touch $@

.venv/emulators/installed: requirements-emulators.txt | .venv/installed
	$(BIN)/python -m venv --without-pip .venv/emulators
	$(PIP) --python .venv/emulators/bin/python $(INSTALL) -r $<
	touch $@

.venv/cluster/%: tests/cluster/java/%.xml | .venv/installed
	rm -rf $@ $@.new
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies \
	    -DincludeScope=runtime -DoutputDirectory=$(CURDIR)/$@.new
	mv $@.new $@

# The program that starts a worker in Beam's own images.
.venv/cluster/container: | .venv/installed
	GOBIN=$(CURDIR)/$(@D) go install $(BEAM_GO)/python/container@$(BEAM_VERSION)

.venv/cluster/prism: | .venv/installed
	GOBIN=$(CURDIR)/$(@D) go install $(BEAM_GO)/go/cmd/prism@$(BEAM_VERSION)

.venv/transformers/installed: requirements-transformers.txt | .venv/installed
	rm -rf $(@D)
	$(PIP) $(INSTALL) --target $(@D) -r $<
	touch $@
