# memtool train deltamem --recipe deltamem-laptop
# The recall head on a backbone that a laptop trains, for longer than the default.
method: deltamem
backbone: HuggingFaceTB/SmolLM2-360M-Instruct
generated: 1000
steps: 1000
