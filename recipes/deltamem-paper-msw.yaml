# memtool train deltamem --recipe deltamem-paper-msw
# The paper's run with four states in each layer.
extends: deltamem-paper
writes: msw
