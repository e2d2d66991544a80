# memtool train deltamem --recipe deltamem-gpu
# The recall head on the paper's backbone, with wider keys, for one GPU.
method: deltamem
backbone: Qwen/Qwen3-4B-Instruct-2507
recall_width: 2048
calibration_tokens: 48000
steps: 1000
