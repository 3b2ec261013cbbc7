# Loss, exact match and ROUGE on a few held-out records. Offline.
compare_with_base: true
limit: 16
