# MindSpore has wheels up to Python 3.12, and stepmark needs 3.11.
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$python && break; done)
TOX := .venv/bin/tox

.PHONY: bench test lint type gate gpu onnxruntime-gpu
bench test lint type gate gpu onnxruntime-gpu: $(TOX)
	$(TOX) run -e $@ $(if $(ARGS),-- $(ARGS))

$(TOX):
	$(if $(PYTHON),,$(error Python 3.11 or 3.12 was not found; name one with `make PYTHON=...`))
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt tox
