# Each target sets up what it needs, in virtual environments inside this folder.

# The tests need h5py, plyvel and simplejpeg, which have no wheels beyond Python 3.14.
PYTHON ?= $(shell for p in python3 python python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null \
	&& echo $$p && break; done)
SEED ?= 1
BUILT := pyproject.toml setup.py $(wildcard dataserver/native/src/* client/dataserver_client/device/kernels/*.h)
OWN_TARGETS := torch faults container cluster cloud
PYTEST := -m pytest -q -n 2 --dist loadfile $(addprefix --ignore=tests/,$(OWN_TARGETS))

# $(call environment,FOLDER,EXTRAS,MORE ARGUMENTS FOR PIP)
# Where Python may not write bytecode, each daemon and worker would compile the source anew.
define environment
	@test -n "$(PYTHON)" || { echo "Python 3.11 to 3.14 is needed; name it with PYTHON=" >&2; exit 1; }
	test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(2)]' $(3)
	$(1)/bin/python -m compileall -q dataserver client tests/support
	@touch $@
endef

# $(call from_conda_forge,FOLDER,PACKAGE)
define from_conda_forge
	@command -v micromamba >/dev/null || { echo "micromamba is needed to install $(2)" >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/$(1) --channel conda-forge $(2)
endef

.PHONY: demo test test-slow lint test-faults test-torch test-gpu test-container test-cluster
.PHONY: test-cloud test-newest docs fuzz soak bench bench-peers clean

demo: .venv/ready
	.venv/bin/python examples/demo.py $(if $(DATA),"$(DATA)")

test: .venv/ready
	.venv/bin/python $(PYTEST) -m 'not slow'

test-slow: .venv/ready
	.venv/bin/python $(PYTEST) -m slow

test-newest: .venv-newest/ready
	.venv-newest/bin/python $(PYTEST)

lint: .venv/lint-ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The pages keep their places in the tree, so each link works both there and on the site.
docs: .venv/docs-ready
	rm -rf build/manual && mkdir -p build/manual
	cp -r README.md CONTRIBUTING.md docs configs deploy examples build/manual
	.venv/bin/typer dataserver.cli utils docs --name dataserver --output build/manual/docs/reference/commands.md
	.venv/bin/zensical build --clean --strict
	@echo "Open build/site/index.html"

test-faults: .venv/ready
	.venv/bin/python -m pytest -q tests/faults

test-torch: .venv-torch/ready
	.venv-torch/bin/python -m pytest -q tests/torch tests/device

test-gpu: .venv-torch/ready
	.venv-torch/bin/dataserver check-gpu $(if $(DATA),"$(DATA)")
	DATASERVER_TEST_GPU=1 .venv-torch/bin/python -m pytest -q tests/device tests/integration/clustered \
		tests/torch/test_gpu_decoding.py
	.venv-torch/bin/python benchmarks/device.py
	.venv-torch/bin/python benchmarks/stripes.py --device cuda

test-container: .venv/deploy-ready
	PYTHON=.venv/bin/python tests/container/run.sh -q

test-cluster: .venv/deploy-ready
	tests/support/isolated.sh .venv/bin/python -m pytest -q tests/cluster

test-cloud: .venv/ready .venv-minio/bin/minio
	DATASERVER_TEST_MINIO=$(CURDIR)/.venv-minio/bin/minio .venv/bin/python -m pytest -q tests/cloud

fuzz: .venv/ready
	.venv/bin/python tests/fuzz/run.py --seconds $(or $(DURATION),60) --seed $(SEED)

soak: .venv/ready
	.venv/bin/python tests/soak/run.py --seconds $(or $(DURATION),1200) --seed $(SEED)

# The peers are installed apart, by `make bench-peers`. One that is missing is reported as not run.
bench: .venv/ready
	.venv/bin/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(ROWS)

bench-peers:
	benchmarks/install_peers.sh

clean:
	rm -rf .venv* build dist *.egg-info dataserver/native/*.so

.venv/ready: $(BUILT)
	$(call environment,.venv,test)

.venv-minio/bin/minio:
	$(call from_conda_forge,.venv-minio,minio-server)

.venv-python/bin/python:
	$(call from_conda_forge,.venv-python,python=3.14)

.venv-newest/ready: override PYTHON = .venv-python/bin/python
.venv-newest/ready: $(BUILT) | .venv-python/bin/python
	$(call environment,.venv-newest,test)

.venv/lint-ready: .venv/ready
	$(call environment,.venv,lint)

.venv/docs-ready: .venv/ready
	$(call environment,.venv,docs)

.venv/deploy-ready: .venv/ready tests/container/requirements.txt
	$(call environment,.venv,ray,-r tests/container/requirements.txt)

.venv-torch/ready: $(BUILT) tests/torch/requirements.txt
	$(call environment,.venv-torch,test,-r tests/torch/requirements.txt)
