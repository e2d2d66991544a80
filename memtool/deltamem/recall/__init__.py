"""The recall head: an associative memory that holds facts, and answers from them. It is our addition to the paper."""
