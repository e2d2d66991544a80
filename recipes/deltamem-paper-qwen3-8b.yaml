# memtool train deltamem --recipe deltamem-paper-qwen3-8b
# The paper's TSW run on Qwen3-8B.
extends: deltamem-paper
backbone: Qwen/Qwen3-8B
