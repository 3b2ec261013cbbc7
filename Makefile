PYTHON ?= python3
BIN := .venv/bin
# CI=true adds the slow and cluster tests, and what they need.
IN_CI := $(filter true,$(CI))
# The cluster tests often wait, so CI has more workers than cores.
WORKERS ?= $(if $(IN_CI),3,2)
SITE_PACKAGES := import site; print(site.getsitepackages()[0])

.PHONY: demo test campaigns lint docs bench bench-training

demo: .venv/has-train
	$(BIN)/python main.py pipeline=tiny

test: $(if $(IN_CI),.venv/has-ci .venv/transformers4,.venv/has-train .venv/has-test)
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder \
		--max-worker-restart 0 $(PYTEST_ARGS)

campaigns:
	$(MAKE) test CI=true PYTEST_ARGS='-m campaign'

lint: .venv/has-ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: .venv/has-test
	$(BIN)/python scripts/key_page.py >docs/keys.md.new
	mv docs/keys.md.new docs/keys.md

bench: .venv/has-train .venv/torchx/bin/torchx
	$(BIN)/python benchmarks/launch.py --torchx .venv/torchx/bin/torchx
	$(MAKE) bench-training
	$(BIN)/python benchmarks/first_step.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/forecast.py

bench-training: .venv/has-train .venv/llamafactory/installed
	$(BIN)/python benchmarks/training.py $(RACE_ARGS)

# A peer to measure against, kept apart from our pinned packages.
.venv/torchx/bin/torchx: | $(BIN)/python
	$(PYTHON) -m venv .venv/torchx
	.venv/torchx/bin/python -m pip install --quiet torchx==0.7.0

# A peer that needs older Hugging Face libraries than ours. It finds torch and the rest in our environment, through
# the .pth file. Its web interface and its sound and image libraries are left out.
.venv/llamafactory/installed: benchmarks/llamafactory.txt | $(BIN)/python
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement $<
	$(BIN)/python -c '$(SITE_PACKAGES)' >"$$($(@D)/bin/python -c '$(SITE_PACKAGES)')/ours.pth"
	@touch $@

# The older release that exports must load in. It shares torch and the rest with our own.
.venv/transformers4: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		transformers==4.57.1 tokenizers==0.22.1 huggingface-hub==0.36.0

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# .venv/has-NAME stands for the extra NAME being installed. pip would compile on one core, and the packages' own
# tests too. A few of their files are for a newer Python and do not compile.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[$*]'
	@$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	@$(BIN)/python -m compileall -q launcher validations
	@touch $@
