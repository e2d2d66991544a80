# memtool train deltamem --recipe deltamem-paper-ssw
# The paper's run with one write per message.
extends: deltamem-paper
writes: ssw
