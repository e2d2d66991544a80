# memtool train memdlm --recipe memdlm-cpu
# Teaches ModernBERT-base to reply, on the built-in episodes, for longer than the default.
method: memdlm
backbone: answerdotai/ModernBERT-base
max_length: 512
steps: 400
