# Python's language reference, with a new small tokenizer. Offline, and done in seconds.
data:
  fallback: builtin:python_reference
tokenizer:
  vocab_size: 1024
sequence_length: 64
