# memtool train deltamem --recipe deltamem-paper-smollm3
# The paper's TSW run on SmolLM3-3B.
extends: deltamem-paper
backbone: HuggingFaceTB/SmolLM3-3B
