# Your own files (data.train_dir) or an earlier stage's corpus.
# The tokenizer is tokenizer.name_or_path, or an earlier stage's model's, or a new one.
sequence_length: 2048
