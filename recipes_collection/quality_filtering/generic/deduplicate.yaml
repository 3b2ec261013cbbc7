# No quality rules: only exact and MinHash de-duplication.
filters:
  gopher_repetition:
    enabled: false
  gopher_quality:
    enabled: false
