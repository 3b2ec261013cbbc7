# The primary config. Every key that docs/keys.md lists can be set here or on the command line,
# and every stage has a group of its own: `evaluation=llama/tiny`.
defaults:
  - cluster: local
  - recipes: tiny/pretrain
  - _self_

base_results_dir: ./results
