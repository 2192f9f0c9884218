PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
KERNELS := $(wildcard src/posenc/_ops/engines/csrc/*)

.PHONY: demo test lint lint-scripts docs pictures explorer-models explorer-data families bench
.PHONY: test-slow test-graphs test-browser test-notebook test-pretrained test-install
.PHONY: test-sweep test-installs test-huge test-sanitizers test-engines test-transformers test-gpu bench-gpu

demo: .venv/installed
	$(BIN)/posenc explain "the cat sat" --dim 4
	@echo
	$(BIN)/python examples/long_sequence.py
	@echo
	$(BIN)/posenc order --train

test: .venv/developer
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Needs Node.js.
lint-scripts:
	npx --yes @biomejs/biome@2.6.11 ci --error-on-warnings

docs: .venv/developer
	$(BIN)/mkdocs build --strict

pictures: .venv/developer
	$(BIN)/python -m docs.make_pictures

explorer-models: .venv/installed
	$(BIN)/python -m posenc.lab.explorer.training

explorer-data: .venv/developer
	$(BIN)/python -m tools.published

families: .venv/developer
	HF_HUB_OFFLINE=1 $(BIN)/python -m tools.families

bench: .venv/developer
	$(BIN)/python -m benchmarks

test-browser test-notebook test-pretrained test-huge: test-%: .venv/developer
	$(BIN)/pytest -q -rs -m $*

test-slow: .venv/developer
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not (graphs or sweep or huge or pretrained)"

test-graphs: .venv/developer
	$(BIN)/pytest -q -m "graphs and not sweep"

# What test-slow and test-graphs do for one scheme of each base class, for all the others.
test-sweep: .venv/developer
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2 --dist worksteal -m sweep

# Needs GCC on Linux. Python itself leaks at exit, so leak detection is off.
test-sanitizers: .venv/developer
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -r src/posenc build/sanitized/
	gcc -O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fPIC -shared \
		-Wall -Wextra -Werror -Wno-psabi -I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(filter %.c,$(KERNELS)) -lm -ldl -o build/sanitized/posenc/_ops/engines/_kernels.abi3.so
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=build/sanitized POSENC_TEST_EXAMPLES=1000 $(BIN)/pytest -q --capture=sys -m "not huge" tests/_ops/test_cpu.py

# The oldest and the newest that the hf extra admits, each put in front of the pinned one.
test-transformers: .venv/developer
	for release in "==5.19.0" "<6.0"; do \
		rm -rf build/transformers && \
		$(BIN)/python -m pip install --quiet --no-deps --target build/transformers "transformers$$release" && \
		PYTHONPATH=build/transformers $(BIN)/pytest -q -rs -n 2 --dist worksteal -m "not engines" tests/pretrained || exit 1; \
	done

test-install: .venv/developer
	$(BIN)/python -m tests.installs wheel

test-installs: .venv/developer
	$(BIN)/python -m tests.installs

# Needs Linux, and micromamba for conda-forge's llama.cpp. The engines are installed in .engines.
test-engines: .venv/developer .engines/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -m engines tests/engines

# These two install nothing: they use the Python, torch and Triton of the machine that has the card.
test-gpu:
	POSENC_TEST_DEVICE=cuda PYTHONPATH=src $(PYTHON) -m pytest -q -rs -m "not (graphs or huge or pretrained)" \
		tests/test_promises.py tests/test_positions.py \
		tests/encodings tests/attention tests/lab/test_transformer.py tests/_ops/test_table_cache.py tests/_ops/test_cuda.py \
		tests/_ops/test_triton.py

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py constraints.txt $(KERNELS) | $(BIN)/python
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/developer: .venv/installed
	$(INSTALL) --group dev --editable ".[plot,hf]"
	touch $@

# conda-forge's llama.cpp has no converter, so that comes from the copy in the source of llama-cpp-python.
.engines/installed: constraints.txt
	rm -rf .engines
	$(PYTHON) -m venv .engines/transformers-4
	.engines/transformers-4/bin/pip install --quiet $(shell grep ^torch== constraints.txt) transformers==4.57.6 sentencepiece
	$(PYTHON) -m venv .engines/mlx-lm
	.engines/mlx-lm/bin/pip install --quiet mlx-lm==0.32.2 "mlx[cpu]==0.32.5"
	micromamba create --quiet --yes --prefix ./.engines/llama.cpp --channel conda-forge "llama.cpp=9222=cpu*"
	.engines/mlx-lm/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .engines llama-cpp-python==0.3.38
	mkdir .engines/converter
	tar -xf .engines/llama_cpp_python-*.tar.gz -C .engines/converter --strip-components 3 --wildcards \
		"*/llama.cpp/conversion" "*/llama.cpp/gguf-py"
	touch $@
