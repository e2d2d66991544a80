# memtool train deltamem --recipe deltamem-gpu
# The recall head on the paper's backbone, for one GPU.
method: deltamem
backbone: Qwen/Qwen3-4B-Instruct-2507
generated: 3000
steps: 3000
