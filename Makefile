PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
DEMO ?= demo
OLDEST := .venv/oldest
QUESTIONS := -p "What is my cat called?" -p "Who looks after the greenhouse?" -p "What is the code for the bike lock?" \
	-p "When is the ferry?"

.PHONY: demo install test test-oldest lint

demo: .venv/.installed $(DEMO)/adapter/memtool.json
	rm -f $(DEMO)/state.pt
	@cat examples/notes.md
	$(BIN)/memtool write-memory examples/notes.md --adapter $(DEMO)/adapter --memory $(DEMO)/state.pt
	@echo "\nWithout memory:"
	@$(BIN)/memtool chat --adapter $(DEMO)/adapter --json --max-new-tokens 24 $(QUESTIONS)
	@echo "\nWith the memory, in a new process, and the note out of the prompt:"
	@$(BIN)/memtool chat --memory $(DEMO)/state.pt --json --max-new-tokens 24 $(QUESTIONS)

$(DEMO)/adapter/memtool.json: | .venv/.installed
	$(BIN)/memtool train deltamem --backbone HuggingFaceTB/SmolLM2-135M-Instruct -o $(DEMO)/adapter \
		$(if $(wildcard $(DEMO)/adapter/checkpoint-*),--resume)

install: .venv/.installed

test: .venv/.dev
	$(BIN)/python -m pytest -q $(ARGS)

# The same tests on the oldest releases that we support, laid over the same environment.
test-oldest: .venv/.dev $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -q $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[plot]"
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@

$(OLDEST)/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --target $(OLDEST) httpx==0.28.1
	$(BIN)/pip install --quiet --upgrade --target $(OLDEST) --no-deps transformers==5.17.0 huggingface-hub==1.33.0
	touch $@
