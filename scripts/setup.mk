# Set-up. A target that must work on a bare machine depends on `prepared`, and runs $(PYTHON).

VENV        ?= .venv
PYTHON      ?= $(VENV)/bin/python
BASE_PYTHON ?= python3
PACKAGES = build-essential clang clang-format clang-tidy git libcriterion-dev libjansson-dev \
           libuv1-dev pkg-config python3 python3-venv
# A sub-make uses every core, unless the user chose a number.
JOBS = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) --no-print-directory

.PHONY: packages setup prepared
packages:
	@scripts/setup.sh $(PACKAGES)

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml python-shim/uopd.pth | packages
	@$(BASE_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "setup: tinygrad needs Python 3.11 or later; name one: make BASE_PYTHON=python3.11"; false; }
	test -x $(VENV)/bin/pip || $(BASE_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[demo,dev,llm]'
	ln -sf $(CURDIR)/build/uopd $(VENV)/bin/uopd
	touch $@

# A sub-make, so that even under -j nothing is compiled before its headers are installed.
prepared: setup
	@$(MAKE) $(JOBS) --silent all
