# memtool train deltamem --recipe deltamem-paper
# The paper's main run: TSW on Qwen3-4B, one epoch of QASPER in 70 steps. One GPU with 24 GB, or several.
method: deltamem
backbone: Qwen/Qwen3-4B-Instruct-2507
recall_head: false
data: allenai/qasper
max_episodes: 2219
epochs: 1
batch_size: 32
micro_batch_size: 1
learning_rate: 2.0e-4
warmup: 0.1
gradient_checkpointing: true
dtype: bfloat16
save_every: 10
validate_every: 10
