# The primary config. Every key that docs/keys.md lists can be set here or on the command line,
# and every stage has a group of its own: `evaluation=llama/tiny`.
defaults:
  - _self_ # first, so that a cluster file with `# @package _global_` can set the keys below
  - cluster: local
  - recipes: tiny/pretrain

base_results_dir: ./results
