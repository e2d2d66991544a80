# memtool train memdlm --recipe memdlm-babi --data qa1_single-supporting-fact_train.txt
# bAbI on a CPU. An answer is a word of one or two tokens, and either of two gives the other away, so most are masked.
extends: memdlm-cpu
reply_length: 4
min_mask_ratio: 0.75
steps: 60
