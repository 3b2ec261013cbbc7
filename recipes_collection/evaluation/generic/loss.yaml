# Loss and perplexity on the held-out part of an earlier stage's data, or on data.val_dir.
compare_with_base: false
