# Each target first sets up its own virtual environment, in VENV.
PYTHON ?= python3
VENV ?= .venv
# The torch to install, for example TORCH='torch==2.13.0'.
TORCH ?= torch
JOBS ?= auto

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

.PHONY: demo test test-dgl test-pyg test-memory-limit lint sanitize sanitize-cpu sanitize-address sanitize-thread fuzz clean

demo: $(VENV)/.featstore
	$(BIN)/featstore demo $(ARGS)

# Hypothesis's profile makes the property tests try the same cases each time. `make fuzz` tries others.
test: $(VENV)/.tools
	$(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 --hypothesis-profile ci $(ARGS)

# One wheel, under the current torch and under torch 2.3, which GraphBolt needs.
OLD := $(VENV)/graphbolt
FROM_WHEEL = cd build/wheel && $(abspath $(1))/bin/python -m pytest -q -p no:cacheprovider

test-dgl: $(VENV)/.tools $(OLD)/.made
	rm -rf build/wheel
	$(PIP) wheel --no-deps --no-build-isolation -w build/wheel .
	$(PIP) install --no-deps --target build/wheel build/wheel/*.whl
	cp -r tests pyproject.toml build/wheel
	$(call FROM_WHEEL,$(VENV)) tests/integrations/test_dgl.py
	$(OLD)/bin/python -c 'import dgl.graphbolt'
	$(call FROM_WHEEL,$(OLD)) tests/integrations/test_dgl.py tests/integrations/test_graphbolt.py

# PyG's own tests of its two loaders, from a checkout of its repository, with our stand-ins in place.
test-pyg: $(VENV)/.tools
	$(if $(PYG),,$(error give the folder of PyG's source: make test-pyg PYG=FOLDER))
	$(BIN)/python -m pytest -q -rsxf --noconftest -c /dev/null -p no:cacheprovider \
		-p tests.integrations.pyg_suite $(ARGS) \
		$(PYG)/test/loader/test_neighbor_loader.py $(PYG)/test/loader/test_link_neighbor_loader.py

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Needs a GPU and the CUDA toolkit. Without torch's caching, every tensor has bounds of its own.
# API errors are left out: on import, cuda-bindings probes for functions that a driver may lack.
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no
SANITIZED = paths_agree or bad_id_on or bit_exact or any_alignment or any_size or same_bits \
	or last_of_repeated or writes_reach
SAMPLING = tests/graph tests/loading tests/kernels/test_passes.py
SAMPLED = follow_the_edge or typed or left_out or at_extremes or every_type or tiles or test_a_window \
	or crosses_once or node_batches or link_batches or planted_hub or by_time or follow_the_past \
	or large_fanouts or test_temporal or staged

sanitize: $(VENV)/.tools
	$(SANITIZE) --tool memcheck $(BIN)/python -m pytest -q -n 4 -m gpu tests/tensor -k '$(SANITIZED)'
	$(SANITIZE) --tool memcheck $(BIN)/python -m pytest -q -n 4 -m gpu $(SAMPLING) -k '$(SAMPLED)'
	$(SANITIZE) --tool memcheck $(BIN)/python -m pytest -q -n 4 -m gpu tests/loading/test_padding.py \
		tests/graph/test_sampler.py -k 'test_padding and batches or large_fanouts'
	$(SANITIZE) --tool memcheck $(BIN)/python -m pytest -q -n 4 -m gpu tests/optim -k 'same_bits or 100_steps'
	$(SANITIZE) --tool memcheck $(BIN)/python -m pytest -q -n 4 -m gpu tests/nn/test_aggregation.py
	$(SANITIZE) --tool racecheck $(BIN)/python -m pytest -q -m gpu $(SAMPLING) -k tiles
	$(SANITIZE) --tool racecheck $(BIN)/python -m pytest -q -m gpu tests/tensor -k 'paths_agree and ordered'

# A copy of the tree gets a library that is built with the sanitizer, whose runtime Python preloads.
# The C++ runtime must be loaded as early, or the sanitizer cannot follow exceptions.
FLAGS_address = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-wrapv
FLAGS_thread = -fsanitize=thread
RUNTIME_address = libasan.so
RUNTIME_thread = libtsan.so
NATIVE = tests/fuzz tests/graph tests/kernels/test_passes.py tests/tensor/test_read.py \
	tests/tensor/test_write.py tests/tensor/test_storage.py tests/loading/test_link_loader.py \
	tests/nn/test_aggregation.py tests/loading/test_disk.py tests/loading/test_padding.py
# These start workers, measure memory, spend their time in Arrow or torch, or load Polars, which TSan crashes.
NOT_NATIVE = workers or half_again or streams or beyond_four_gib or test_imports or data_frames \
	or do_not_notice or compile_sees or two_million

sanitize-cpu: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: $(VENV)/.tools
	rm -rf build/$*
	mkdir -p build/$*
	cp -r featstore csrc tests setup.py pyproject.toml README.md build/$*
	cd build/$* && CFLAGS='$(FLAGS_$*)' CXXFLAGS='$(FLAGS_$*)' LDFLAGS='$(FLAGS_$*)' \
		$(abspath $(BIN))/python setup.py -q build_ext --inplace --debug --force
	cd build/$* && PYTHONPATH=$$PWD OMP_NUM_THREADS=1 \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2 \
		UBSAN_OPTIONS=print_stacktrace=1 \
		TSAN_OPTIONS='halt_on_error=1 allocator_may_return_null=1 suppressions=tests/fuzz/races.txt' \
		LD_PRELOAD="$$($(CXX) -print-file-name=$(RUNTIME_$*)) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q --capture=sys -p tests.fuzz.sanitized -m 'not gpu' \
		-k 'not ($(NOT_NATIVE))' $(NATIVE) $(ARGS)

# Needs root, to make a cgroup.
test-memory-limit: $(VENV)/.tools
	$(BIN)/python -m tests.under_memory_limit

# ROUNDS times the cases that `make test` tries. Each SEED gives other cases.
ROUNDS ?= 100
SEED ?= 1

fuzz: $(VENV)/.tools
	FUZZ_ROUNDS=$(ROUNDS) FUZZ_SEED=$(SEED) $(BIN)/python -m pytest -n $(JOBS) --timeout 0 tests/fuzz $(ARGS)
	$(BIN)/python -m pytest -n $(JOBS) -m hypothesis --hypothesis-seed $(SEED) $(ARGS)

clean:
	rm -rf build dist *.egg-info featstore/kernels/*.so $(VENV)/.featstore

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install '$(TORCH)'
	touch $@

$(OLD)/.made: | $(VENV)/.torch
	rm -rf $(OLD)
	micromamba create -y -q -p $(abspath $(OLD)) -c conda-forge python=3.11 dgl=2.3.0=py311h1772aec_0 \
		'pytorch=2.3.1=cpu_generic*' torchdata=0.7.1 nomkl 'pandas<3' pydantic pyyaml pip
	$(OLD)/bin/python -m pip --quiet install pytest pytest-timeout cloudpickle 'numpy<2' 'pyarrow==18.*' \
		xxhash xopen safetensors
	touch $@

$(VENV)/.featstore: $(VENV)/.torch pyproject.toml setup.py $(wildcard csrc/*)
	$(PIP) install -e .
	touch $@

# The tests compile every kernel even without a GPU. A CUDA build of torch brings its own NVRTC.
$(VENV)/.tools: $(VENV)/.featstore
	$(PIP) install -e ".[test,lint,$$($(BIN)/python -c \
		'import torch; v = torch.version.cuda; print("cu" + v.split(".")[0] if v else "nvrtc")')]"
	touch $@
