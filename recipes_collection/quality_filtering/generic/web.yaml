# For crawled English pages: the Gopher, C4 and FineWeb rules, then exact and MinHash de-duplication.
filters:
  c4_quality:
    enabled: true
    filter_no_terminal_punct: false
  fineweb_quality:
    enabled: true
