# Python's language reference, offline. It is full of code, so fewer words than in prose need hold a letter.
data:
  fallback: builtin:python_reference
filters:
  gopher_quality:
    max_non_alpha_words_ratio: 0.6
