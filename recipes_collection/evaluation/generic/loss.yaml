# Loss and perplexity on the records that the model's training held out, or on data.val_dir.
compare_with_base: false
