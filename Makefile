# make bench [SCENARIO=name] [DATA=path] [ARGS="--repeats 5"]
# Targets use the active Python if it has the dependencies, and otherwise build .venv.
PYTHON ?= $(shell command -v python || command -v python3)

export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
# Passed through the environment, so that spaces and quotes in a path stay text.
BASELINE ?= results/baseline.json
export SCENARIO DATA BASELINE

# Sets $$python for the rest of the line. $(1) names the extras that the target needs.
environment = python="$$("$(PYTHON)" scripts/environment.py $(1))"
selection = $${SCENARIO:+"$$SCENARIO"} $${DATA:+--data "$$DATA"}
measure = "$$python" -m trainsweep run $(selection) --repeats 8 $(ARGS)

.PHONY: help install bench hardware test test-slow test-cuda gpu-check lint plots baseline gate

help:
	@echo "make bench    measure this machine (SCENARIO=name DATA=path ARGS=flags)"
	@echo "make hardware score this machine on a fixed suite, within 15 minutes (ARGS=flags)"
	@echo "make baseline record BASELINE for the gate, with 8 repeats"
	@echo "make gate     measure again, and fail on a regression (GATE=flags)"
	@echo "make test     run the tests"
	@echo "make test-slow  run the rest: Slurm, several nodes, real scripts, compilation, whole tunings and the wheel"
	@echo "make test-cuda  run the tests that need a GPU: on the real one, or else on simulated ones"
	@echo "make gpu-check  check trainsweep on this GPU in ten minutes, into results/gpu-check/ (DATA=path ARGS=parts)"
	@echo "make lint     run ruff, mypy and the import rules"
	@echo "make plots    remake the docs' tables and plots from results/reference/"
	@echo "make install  only set up the environment, and print its Python"

install:
	@$(call environment) && echo "$$python"

bench:
	@$(call environment) && exec "$$python" -m trainsweep run $(selection) $(ARGS)

hardware:
	@$(call environment) && exec "$$python" -m trainsweep run hardware $(ARGS)

test:
	@$(call environment) && exec "$$python" -m pytest tests -m "not slow" $(ARGS)

test-slow:
	@$(call environment) && exec "$$python" -m pytest tests -m slow $(ARGS)

test-cuda:
	@$(call environment) && set -- "$$python" -m pytest tests -m cuda && \
	if ! "$$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
	    echo "There is no GPU, so two are simulated." >&2; \
	    set -- tests/simcard/simcard --cards 2 "$$@"; \
	fi && exec "$$@" $(ARGS)

# The set-up counts towards the ten minutes, so it does not wait for a network.
gpu-check: export PIP_NO_INDEX = 1
gpu-check:
	@began=$$(date +%s) && $(call environment,--essential) && \
	PYTHONPATH="$(CURDIR)/scripts:$$PYTHONPATH" \
	exec "$$python" -m gpu_check --began "$$began" $${DATA:+--data "$$DATA"} $(ARGS)

lint:
	@$(call environment,dev) && \
	"$$python" -m ruff check . && \
	"$$python" -m ruff format --check . && \
	"$$python" -m mypy && \
	"$$python" -c "from importlinter.cli import lint_imports_command as lint; lint()"

plots:
	@$(call environment) && "$$python" scripts/readme_table.py && "$$python" scripts/readme_plot.py

baseline:
	@$(call environment) && $(measure) --out "$$BASELINE"

# A crash (status 1) is for the gate to report, so the run's failure stops it only if it is worse.
gate:
	@test -e "$$BASELINE" || { echo "error: there is no $$BASELINE. Run: make baseline" >&2; exit 2; }
	@! test "$$BASELINE" -ef results/candidate.json || \
	{ echo "error: results/candidate.json is where the new run goes. Move the baseline." >&2; exit 2; }
	@rm -f results/candidate.json
	@$(call environment) && { $(measure) --out results/candidate.json >&2 || [ $$? = 1 ]; } && \
	exec "$$python" -m trainsweep gate "$$BASELINE" results/candidate.json $(GATE)
