# What tuning gained: loss, exact match and ROUGE on data.val_dir, beside the base model.
compare_with_base: true
max_new_tokens: 128
