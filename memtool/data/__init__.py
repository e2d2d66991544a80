"""Files and datasets to documents and episodes; the only caller of the chat template."""
