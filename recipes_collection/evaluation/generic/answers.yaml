# Has any model answer the held-out prompts, and scores the answers by exact match and ROUGE, beside its base model's.
family: answers
compare_with_base: true
