# memtool train memdlm --recipe memdlm-paper-llada2
# The paper's run on LLaDA2.1-mini. Attention is causal between blocks in training too, as it is in decoding.
extends: memdlm-paper
backbone: inclusionAI/LLaDA2.1-mini
