# memtool train deltamem --recipe deltamem-recall --data train-v1.1.json
# The recall head at its best: generated episodes beside questions on real text, such as SQuAD's.
method: deltamem
backbone: HuggingFaceTB/SmolLM2-135M-Instruct
max_episodes: 700
generated: 1100
steps: 2000
