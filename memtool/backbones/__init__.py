"""Loading Hugging Face models and tokenizers, and what differs between their families."""
