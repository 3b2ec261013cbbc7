# Held-out loss and perplexity, beside the model before training.
compare_with_base: true
batch_size: 32
