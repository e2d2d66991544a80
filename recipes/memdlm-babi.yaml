# memtool train memdlm --recipe memdlm-babi --data qa1_single-supporting-fact_train.txt
# bAbI on a CPU. An answer is one word, so a reply needs few masks.
extends: memdlm-cpu
reply_length: 2
batch_size: 4
steps: 150
