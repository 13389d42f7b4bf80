# Every target sets up what it needs. Requires Python 3.11 or later; the real CLIs need npm.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
CLIENTS := .cache/clients
TOOLS := .cache/tools
WINE := .cache/windows
WINE_PYTHON := ci/wine.sh python
FREEZE := -m PyInstaller --noconfirm --clean --log-level WARN
SOURCES := ai_memory.py build.spec $(wildcard ci/freeze/*.py)

.PHONY: build demo test test-frozen test-clients lint bench score search-score recall-score torture fuzz clean
.PHONY: manual rule-score build-windows test-windows test-system bench-windows lint-ci dist

build: dist/ai-memory

$(READY): ci/requirements.txt ci/requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r ci/requirements-dev.txt
	touch $@

dist/ai-memory: $(SOURCES) $(READY)
	$(BIN)/python $(FREEZE) --workpath build/native build.spec

demo: build
	$(BIN)/python -m ci.release.demo dist/ai-memory

test: build
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not real_cli and not system"

test-frozen: export AI_MEMORY_TEST_BINARY = dist/ai-memory
test-frozen: test

$(CLIENTS)/ready: tests/rig/clients.txt
	npm install --no-audit --no-fund --prefix $(CLIENTS) $$(cat $<)
	ci/install-conda.sh $(CLIENTS)/node nodejs=22 # for Qwen Code and Kimi Code
	touch $@

test-clients: build $(CLIENTS)/ready
	$(BIN)/python -m pytest -q -n auto -m real_cli

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/mypy --strict --platform win32
	$(BIN)/python ci/complexity.py

manual: $(READY)
	$(BIN)/python -m ci.manual

bench: build
	$(BIN)/python -m ci.bench.hooks
	$(BIN)/python -m ci.bench.search

QUESTIONS ?= ../shared/search/locomo-half.json
search-score: build
	$(BIN)/python -m ci.score.search $(QUESTIONS)

rule-score: build
	$(BIN)/python -m ci.score.rules

recall-score: build
	$(BIN)/python -m ci.score.recall

torture: build
	$(BIN)/python -m ci.torture.run $(TORTURE_FLAGS)

fuzz: build
	$(BIN)/python -m ci.torture.fuzz --seconds 300

# SHARED is a folder with sessions/ and histories/ (see docs/figures.md).
SHARED ?= ../shared
score: build
	$(BIN)/python -m ci.score.handoffs $(SHARED) $(SCORE_FLAGS)

$(WINE)/ready: ci/install-windows-python.sh $(READY)
	ci/install-windows-python.sh </dev/null
	touch $@

build-windows: dist/ai-memory.exe

dist/ai-memory.exe: $(SOURCES) $(WINE)/ready
	$(WINE_PYTHON) $(FREEZE) --workpath build/windows build.spec </dev/null

# pytest itself runs under Wine, so this is the suite that a real Windows machine runs.
# To save time it takes CASES rows from each table of cases (0 takes all), and one test in EVERY.
CASES ?= 1
EVERY ?= 1
test-windows: build-windows test-system
	$(WINE_PYTHON) -m pytest -q -n auto -m "not real_cli and not system" \
		--dist worksteal -p tests.support.sample_cases --cases $(CASES) --every $(EVERY) </dev/null

$(TOOLS)/ready:
	ci/install-conda.sh $(TOOLS) powershell actionlint shellcheck
	touch $@

# What needs PowerShell, both executables at once, or root (for exFAT).
test-system: build build-windows $(TOOLS)/ready
	$(BIN)/python -m pytest -q -n auto -m system

bench-windows: build-windows
	$(WINE_PYTHON) -m ci.bench.windows dist/ai-memory.exe </dev/null

lint-ci: $(TOOLS)/ready
	$(TOOLS)/bin/actionlint -shellcheck $(TOOLS)/bin/shellcheck
	$(TOOLS)/bin/shellcheck .ci/run ci/*.sh ci/release/*.sh ci/release/templates/*.sh

# The .exe is included once it has been built, and is then kept as fresh as the other.
dist: build $(wildcard dist/ai-memory.exe)
	$(BIN)/python -m ci.release.dist

clean:
	rm -rf build dist
