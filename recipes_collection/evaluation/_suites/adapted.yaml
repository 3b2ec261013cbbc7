# What tuning gained: loss, exact match and ROUGE on held-out records, beside the base model.
compare_with_base: true
