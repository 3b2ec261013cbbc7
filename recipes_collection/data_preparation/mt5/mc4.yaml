# mC4 (Xue et al., 2021; published by AllenAI), with the tokenizer of mT5.
mc4:
  languages: [en, de, fr, es, zh]
  shards_per_language: 1
tokenizer:
  name_or_path: google/mt5-base
sequence_length: 1024
